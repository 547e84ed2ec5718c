//! A graph whose edges have weights.

use std::{fmt, sync::Arc};

use super::Graph;
use crate::{Error, Result};

/// A graph with a weight for each edge, for [`Sampler::weighted`](super::Sampler::weighted). Clones
/// share the weights, which take 4 bytes an edge.
///
/// ```
/// use tensorduct::graph::{Graph, Sampler, WeightedGraph};
///
/// let graph = Graph::from_edges(3, &[0, 1], &[2, 2])?;
/// let weighted = WeightedGraph::new(&graph, &[0.0, 2.5])?;
/// assert_eq!(Sampler::weighted(&weighted, &[1], 7).sample(&[2])?.inputs(), [1]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct WeightedGraph {
    pub(super) graph: Graph,
    /// Row by row, as the graph's own arrays are.
    pub(super) weights: Arc<[f32]>,
}

impl WeightedGraph {
    /// Copies `weights`, which has one for each edge, by its id. Each must be finite, and 0 or more.
    pub fn new(graph: &Graph, weights: &[f32]) -> Result<Self> {
        let (edges, given) = (graph.num_edges(), weights.len());
        if given != edges {
            return Err(Error::invalid(format!("there are {edges} edges but {given} weights")));
        }
        if let Some(id) = weights.iter().position(|weight| !(weight.is_finite() && *weight >= 0.0))
        {
            let weight = weights[id];
            let text = format!("weights[{id}] is {weight}, but must be finite, and 0 or more");
            return Err(Error::invalid(text));
        }
        let weights = graph.edge_ids().iter().map(|&id| weights[id as usize]).collect();
        Ok(Self { graph: graph.clone(), weights })
    }

    /// A copy of the weights, by the edges' ids.
    pub fn weights(&self) -> Vec<f32> {
        let mut by_id = vec![0.0; self.weights.len()];
        for (&id, &weight) in self.graph.edge_ids().iter().zip(&*self.weights) {
            by_id[id as usize] = weight;
        }
        by_id
    }
}

impl fmt::Debug for WeightedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WeightedGraph").field(&self.graph).finish()
    }
}
