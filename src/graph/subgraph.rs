//! A sampled mini-batch, and the rules that make one valid.

use std::{collections::BTreeMap, fmt};

use super::{Block, ids::Ids};
use crate::{Error, ErrorKind, Message, Result, Tensor, text::list};

/// What comes before a feature's name in a message.
const FEATURE: &str = "feature/";

/// Layers of nodes, with edges from each layer to the next, in the layout of DGL's `NodeFlow`.
///
/// Layer 0 holds the inputs, and the last layer the seeds. Nodes and edges are numbered from 0,
/// layer by layer, and the mappings give their ids in the parent graph. Clones share the arrays.
///
/// ```
/// use tensorduct::Tensor;
/// use tensorduct::graph::{Graph, Sampler};
///
/// let graph = Graph::from_edges(4, &[0, 0, 1, 2], &[1, 2, 3, 3])?;
/// let subgraph = Sampler::new(&graph, &[Sampler::ALL; 2], 0).sample(&[3])?;
/// assert_eq!(subgraph.node_mapping(), [0, 1, 2, 3]);
/// assert_eq!(subgraph.layer_offsets(), [0, 1, 3, 4]);
///
/// let subgraph = subgraph.with_feature("label", Tensor::from(vec![5_i64]));
/// assert_eq!(subgraph.feature("label")?.as_slice::<i64>()?, [5]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Subgraph {
    pub(super) indptr: Ids,
    pub(super) indices: Ids,
    pub(super) edge_ids: Ids,
    pub(super) node_mapping: Ids,
    pub(super) edge_mapping: Ids,
    pub(super) layer_offsets: Ids,
    pub(super) flow_offsets: Ids,
    pub(super) features: BTreeMap<String, Tensor>,
}

impl Subgraph {
    /// Takes the tensors of a message, without copying them, if they keep every rule.
    ///
    /// It must have the seven `i64` arrays, named as their methods here are, and may have features,
    /// each named `feature/NAME`. This is also the way to wrap the output of another sampler.
    pub fn from_message(message: &Message) -> Result<Self> {
        Self::decode(message, [i64::MAX; 2])
    }

    /// `parent` is the number of nodes and of edges that the mappings must stay below.
    pub(super) fn decode(message: &Message, parent: [i64; 2]) -> Result<Self> {
        let decode = || {
            let ids = |name| {
                let missing = |_| Error::invalid(format!("{name} is missing"));
                Ids::new(name, message.tensor(name).map_err(missing)?.clone())
            };
            let mut subgraph = Self {
                indptr: ids("indptr")?,
                indices: ids("indices")?,
                edge_ids: ids("edge_ids")?,
                node_mapping: ids("node_mapping")?,
                edge_mapping: ids("edge_mapping")?,
                layer_offsets: ids("layer_offsets")?,
                flow_offsets: ids("flow_offsets")?,
                features: BTreeMap::new(),
            };
            for (name, tensor) in message.tensors() {
                let known = match name.strip_prefix(FEATURE) {
                    Some(name) => subgraph.features.insert(name.into(), tensor.clone()).is_none(),
                    None => subgraph.arrays().iter().any(|ids| ids.name() == name),
                };
                if !known {
                    return Err(Error::invalid(format!(
                        "the tensor {name:?} is neither an array nor a new {FEATURE}NAME"
                    )));
                }
            }
            subgraph.check(parent).map(|()| subgraph)
        };
        decode().map_err(|error| error.context("invalid subgraph"))
    }

    /// A message that shares this subgraph's arrays and features, for any pipe.
    pub fn to_message(&self) -> Message {
        let arrays = self.arrays().into_iter();
        let message = arrays.fold(Message::new(), |message, ids| {
            message.with_tensor(ids.name(), ids.tensor().clone())
        });
        self.features().fold(message, |message, (name, tensor)| {
            message.with_tensor(format!("{FEATURE}{name}"), tensor.clone())
        })
    }

    /// Adds a tensor of any shape, in place of any of the same name.
    #[must_use]
    pub fn with_feature(mut self, name: impl Into<String>, tensor: Tensor) -> Self {
        self.features.insert(name.into(), tensor);
        self
    }

    /// The feature called `name`.
    pub fn feature(&self, name: &str) -> Result<&Tensor> {
        self.features.get(name).ok_or_else(|| {
            let names = list(self.features.keys().map(|name| format!("{name:?}")));
            Error::new(
                ErrorKind::NotFound,
                format!("the subgraph has no feature {name:?}, only [{names}]"),
            )
        })
    }

    /// Every feature, in the order of their names.
    pub fn features(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.features.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of nodes in all layers. A node of the parent counts once for each place it has.
    pub fn num_nodes(&self) -> usize {
        self.node_mapping.len()
    }

    /// The number of edges in all hops.
    pub fn num_edges(&self) -> usize {
        self.indices.len()
    }

    /// The parent's ids of each layer's nodes, from the inputs to the seeds.
    pub fn layers(&self) -> impl DoubleEndedIterator<Item = &[i64]> + ExactSizeIterator {
        (0..self.flow_offsets.len()).map(|layer| self.layer(layer))
    }

    /// The parent's ids of the first layer: the nodes whose features a model reads.
    pub fn inputs(&self) -> &[i64] {
        self.layer(0)
    }

    /// The parent's ids of the last layer, in the order in which they were asked for.
    pub fn seeds(&self) -> &[i64] {
        self.layer(self.flow_offsets.len() - 1)
    }

    /// Each hop, from the inputs to the seeds.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = Block<'_>> + ExactSizeIterator {
        (0..self.flow_offsets.len() - 1).map(|hop| Block::new(self, hop))
    }

    /// Where each node's in-edges start, and then where the last end.
    pub fn indptr(&self) -> &[i64] {
        &self.indptr
    }

    /// The source of each edge, row by row, as a node of this subgraph.
    pub fn indices(&self) -> &[i64] {
        &self.indices
    }

    /// The id of each edge in this subgraph, row by row.
    pub fn edge_ids(&self) -> &[i64] {
        &self.edge_ids
    }

    /// The parent's id of each node.
    pub fn node_mapping(&self) -> &[i64] {
        &self.node_mapping
    }

    /// The parent's id of each edge, by its id in this subgraph. An added self-loop has -1.
    pub fn edge_mapping(&self) -> &[i64] {
        &self.edge_mapping
    }

    /// Where each layer's nodes start, and then where the last end.
    pub fn layer_offsets(&self) -> &[i64] {
        &self.layer_offsets
    }

    /// Where each hop's edges start, and then where the last end.
    pub fn flow_offsets(&self) -> &[i64] {
        &self.flow_offsets
    }

    pub(super) fn layer(&self, layer: usize) -> &[i64] {
        &self.node_mapping[self.layer_offsets.span(layer)]
    }

    fn arrays(&self) -> [&Ids; 7] {
        let Self {
            indptr,
            indices,
            edge_ids,
            node_mapping,
            edge_mapping,
            layer_offsets,
            flow_offsets,
            ..
        } = self;
        [indptr, indices, edge_ids, node_mapping, edge_mapping, layer_offsets, flow_offsets]
    }

    fn check(&self, [parent_nodes, parent_edges]: [i64; 2]) -> Result<()> {
        let (nodes, edges) = (self.num_nodes(), self.num_edges());
        self.layer_offsets.check_offsets(nodes, "nodes")?;
        let layers = self.layer_offsets.len() - 1;
        if layers == 0 {
            return Err(Error::invalid("layer_offsets must describe at least one layer"));
        }
        self.indptr.check_len(nodes + 1, "one more than node_mapping")?;
        self.indptr.check_offsets(edges, "edges")?;
        self.edge_ids.check_len(edges, "one for each edge")?;
        self.edge_mapping.check_len(edges, "one for each edge")?;
        self.flow_offsets.check_len(layers, "one for each layer")?;
        for (layer, &found) in self.flow_offsets.iter().enumerate() {
            let expected = self.indptr[self.layer_offsets.span(layer).end];
            if found != expected {
                return Err(Error::invalid(format!(
                    "flow_offsets[{layer}] must be indptr[layer_offsets[{}]], {expected}, not {found}",
                    layer + 1
                )));
            }
        }
        if self.flow_offsets[0] != 0 {
            return Err(Error::invalid("no edge may lead into layer 0"));
        }
        for hop in 0..layers - 1 {
            let sources = self.layer_offsets[hop]..self.layer_offsets[hop + 1];
            self.indices.check_within(
                self.flow_offsets.span(hop),
                sources,
                "in the layer before its destination",
            )?;
            self.edge_ids.check_permutation(self.flow_offsets.span(hop), "an edge of its hop")?;
        }
        self.node_mapping.check_within(0..nodes, 0..parent_nodes, "a node of the parent")?;
        self.edge_mapping.check_within(
            0..edges,
            -1..parent_edges,
            "-1 or an edge of the parent",
        )?;
        self.check_added_loops()
    }

    fn check_added_loops(&self) -> Result<()> {
        if self.edge_mapping.iter().fold(0, |signs, id| signs | id) >= 0 {
            return Ok(());
        }
        for block in self.blocks() {
            for (source, destination, _) in block.edges().filter(|&(.., id)| id == -1) {
                let (from, to) = (block.sources()[source], block.destinations()[destination]);
                if from != to {
                    return Err(Error::invalid(format!(
                        "-1 in edge_mapping must mark a self-loop, not an edge from {from} to {to}"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Subgraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subgraph")
            .field("layer_offsets", &self.layer_offsets())
            .field("flow_offsets", &self.flow_offsets())
            .field("features", &self.features)
            .finish_non_exhaustive()
    }
}
