//! The parent graph.

use std::fmt;

use super::ids::{Ids, check_within};
use crate::{Error, ErrorKind, Result, Tensor, tensor::available_memory};

/// An immutable directed graph, as a CSR of in-edges. Clones share its arrays.
///
/// Row `v` lists the edges into node `v`: their sources in [`indices`](Self::indices) and their ids
/// in [`edge_ids`](Self::edge_ids). Self-loops and repeated edges are kept.
///
/// ```
/// use tensorduct::graph::Graph;
///
/// let graph = Graph::from_edges(3, &[0, 2, 1], &[2, 0, 2])?;
/// assert_eq!(graph.in_edges(2)?.collect::<Vec<_>>(), [(0, 0), (1, 2)]);
/// assert_eq!(graph.edges(), (vec![0, 2, 1], vec![2, 0, 2]));
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Graph {
    indptr: Ids,
    indices: Ids,
    edge_ids: Ids,
}

impl Graph {
    /// Takes three `i64` arrays, without copying them.
    ///
    /// `indptr` must rise from 0 to the number of edges, `indices` must be nodes, and `edge_ids`
    /// must hold each id from 0 once.
    pub fn from_csr(
        indptr: impl Into<Tensor>,
        indices: impl Into<Tensor>,
        edge_ids: impl Into<Tensor>,
    ) -> Result<Self> {
        let graph = Self::unchecked([indptr.into(), indices.into(), edge_ids.into()])?;
        let edges = graph.num_edges();
        graph.indptr.check_offsets(edges, "edges")?;
        graph.indices.check_within(0..edges, 0..graph.num_nodes() as i64, "a node")?;
        graph.edge_ids.check_len(edges, "one for each edge")?;
        graph.edge_ids.check_permutation(0..edges, "an edge")?;
        Ok(graph)
    }

    /// Checks only the arrays' types. For copies of a valid graph's arrays.
    pub(super) fn unchecked([indptr, indices, edge_ids]: [Tensor; 3]) -> Result<Self> {
        Ok(Self {
            indptr: Ids::new("indptr", indptr)?,
            indices: Ids::new("indices", indices)?,
            edge_ids: Ids::new("edge_ids", edge_ids)?,
        })
    }

    /// Makes a graph of `nodes` nodes, in which edge `i` runs from `sources[i]` to
    /// `destinations[i]`. Each row lists its edges in id order.
    pub fn from_edges(nodes: usize, sources: &[i64], destinations: &[i64]) -> Result<Self> {
        let edges = sources.len();
        if destinations.len() != edges {
            let count = destinations.len();
            return Err(Error::invalid(format!(
                "there are {edges} sources but {count} destinations"
            )));
        }
        check_memory(nodes, edges)?;
        for (name, ids) in [("sources", sources), ("destinations", destinations)] {
            check_within(name, ids, 0, 0..nodes as i64, "a node")?;
        }
        // A counting sort. Each row's offset starts at its end, and moves back as the row fills.
        let mut edge_ids = None;
        let indptr = Ids::build("indptr", nodes + 1, |offsets| {
            offsets.fill(0);
            destinations.iter().for_each(|&node| offsets[node as usize] += 1);
            (1..offsets.len()).for_each(|node| offsets[node] += offsets[node - 1]);
            edge_ids = Some(Ids::build("edge_ids", edges, |ids| {
                for (id, &node) in destinations.iter().enumerate().rev() {
                    offsets[node as usize] -= 1;
                    ids[offsets[node as usize] as usize] = id as i64;
                }
            }));
        })?;
        let edge_ids = edge_ids.expect("the offsets were filled")?;
        let indices = Ids::build("indices", edges, |indices| {
            indices
                .iter_mut()
                .zip(&*edge_ids)
                .for_each(|(source, &id)| *source = sources[id as usize]);
        })?;
        Ok(Self { indptr, indices, edge_ids })
    }

    /// The number of nodes. Their ids count from 0.
    pub fn num_nodes(&self) -> usize {
        self.indptr.len() - 1
    }

    /// The number of edges. Their ids count from 0.
    pub fn num_edges(&self) -> usize {
        self.indices.len()
    }

    /// Where each node's row starts, and then where the last ends.
    pub fn indptr(&self) -> &[i64] {
        &self.indptr
    }

    /// The source of each edge, row by row.
    pub fn indices(&self) -> &[i64] {
        &self.indices
    }

    /// The id of each edge, row by row.
    pub fn edge_ids(&self) -> &[i64] {
        &self.edge_ids
    }

    /// The source and the id of each edge into `node`.
    pub fn in_edges(&self, node: i64) -> Result<impl ExactSizeIterator<Item = (i64, i64)>> {
        let nodes = self.num_nodes();
        let row = usize::try_from(node).ok().filter(|&row| row < nodes);
        let row =
            row.ok_or_else(|| Error::invalid(format!("{node} is not a node, in 0..{nodes}")))?;
        let span = self.indptr.span(row);
        Ok(self.indices[span.clone()].iter().copied().zip(self.edge_ids[span].iter().copied()))
    }

    /// The sources and the destinations of all edges, in id order.
    pub fn edges(&self) -> (Vec<i64>, Vec<i64>) {
        let (indices, ids) = (self.indices(), self.edge_ids());
        let (mut sources, mut destinations) = (vec![0; ids.len()], vec![0; ids.len()]);
        for node in 0..self.num_nodes() {
            for place in self.indptr.span(node) {
                sources[ids[place] as usize] = indices[place];
                destinations[ids[place] as usize] = node as i64;
            }
        }
        (sources, destinations)
    }

    /// The arguments of `from_csr`.
    pub(super) fn arrays(&self) -> [&Tensor; 3] {
        [&self.indptr, &self.indices, &self.edge_ids].map(Ids::tensor)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes, {} edges)", self.num_nodes(), self.num_edges())
    }
}

/// One mistyped id can ask for terabytes, which the kernel would promise and then kill us for.
fn check_memory(nodes: usize, edges: usize) -> Result<()> {
    /// Asking the system takes longer than building a graph of this size.
    const TRIFLE: u128 = 1 << 20;
    let bytes = (nodes as u128 + 1 + 2 * edges as u128) * 8;
    if bytes > TRIFLE && bytes > available_memory().unwrap_or(isize::MAX as u64).into() {
        let text = format!(
            "{nodes} nodes and {edges} edges need {bytes} bytes, more than is available; if the ids are sparse, number the nodes from 0"
        );
        return Err(Error::new(ErrorKind::OutOfMemory, text));
    }
    Ok(())
}
