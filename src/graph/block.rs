//! One hop of a subgraph.

use std::fmt;

use super::Subgraph;

/// One hop of a [`Subgraph`], as a bipartite graph that borrows its arrays.
///
/// Its edges join positions in [`sources`](Self::sources) to positions in
/// [`destinations`](Self::destinations), so they index the rows of each layer's features.
///
/// ```
/// use tensorduct::graph::{Graph, Sampler};
///
/// let graph = Graph::from_edges(3, &[0, 1], &[2, 2])?;
/// let subgraph = Sampler::new(&graph, &[Sampler::ALL], 0).sample(&[2])?;
/// let mut values = vec![10.0, 20.0]; // one for each input
/// for block in subgraph.blocks() {
///     values = block.neighbors().map(|row| row.map(|source| values[source]).sum()).collect();
/// }
/// assert_eq!(values, [30.0]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Block<'a> {
    subgraph: &'a Subgraph,
    hop: usize,
}

impl<'a> Block<'a> {
    pub(super) fn new(subgraph: &'a Subgraph, hop: usize) -> Self {
        Self { subgraph, hop }
    }

    /// The parent's ids of the nodes that messages come from.
    pub fn sources(self) -> &'a [i64] {
        self.subgraph.layer(self.hop)
    }

    /// The parent's ids of the nodes that messages go to.
    pub fn destinations(self) -> &'a [i64] {
        self.subgraph.layer(self.hop + 1)
    }

    /// The number of edges.
    pub fn num_edges(self) -> usize {
        self.subgraph.flow_offsets.span(self.hop).len()
    }

    /// For each destination in turn, the positions of its sources.
    pub fn neighbors(
        self,
    ) -> impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = usize> + Clone> {
        let Subgraph { indptr, indices, layer_offsets, .. } = self.subgraph;
        let first = layer_offsets[self.hop];
        let rows = layer_offsets.span(self.hop + 1);
        rows.map(move |row| {
            indices[indptr.span(row)].iter().map(move |node| (node - first) as usize)
        })
    }

    /// Each edge's source position, destination position, and id in the parent or -1.
    pub fn edges(self) -> impl Iterator<Item = (usize, usize, i64)> {
        let Subgraph { edge_ids, edge_mapping, flow_offsets, .. } = self.subgraph;
        let (ids, parents) = (&edge_ids[flow_offsets.span(self.hop)], &**edge_mapping);
        let ends =
            self.neighbors().enumerate().flat_map(|(to, row)| row.map(move |from| (from, to)));
        ends.zip(ids).map(move |((from, to), &id)| (from, to, parents[id as usize]))
    }
}

impl fmt::Debug for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = (self.sources().len(), self.destinations().len());
        write!(f, "Block({from} sources, {to} destinations, {} edges)", self.num_edges())
    }
}
