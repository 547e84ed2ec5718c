//! Neighbour sampling, from nodes or from edges.
//!
//! The cost is cache misses in the parent graph. So a hop is several short loops, each making one
//! kind of access that depends on no other, and the processor overlaps their misses.

use std::{collections::BTreeMap, fmt, iter::once, ops::Range, sync::Arc};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rustc_hash::FxHashMap;

use super::{
    Graph, Subgraph, WeightedGraph,
    draw::Drawer,
    ids::{Ids, check_within},
    pairs::{Ends, LeftOut, NEGATIVE, POSITIVE},
};
use crate::{Error, ErrorKind, Result, prefetch::prefetch, sync::blocking};

/// A table with a slot for every node beats hashing until it has this many slots for each lookup.
/// It also keeps the sampler's memory in proportion to its batches, and not to the graph.
const SLOTS_PER_LOOKUP: usize = 32;

/// A row's weights are fetched this many rows before they are needed.
const ROWS_AHEAD: usize = 8;

/// The most negative pairs in one subgraph. Their lists then take 8 GiB.
const MAX_NEGATIVES: usize = 1 << 28;

/// Cuts [`Subgraph`]s from a graph, drawing in-neighbours without replacement.
///
/// The same graph, settings, seed and calls give the same subgraphs. One sampler uses one thread
/// at a time, so give each thread a sampler of its own.
///
/// ```
/// use tensorduct::graph::{Graph, Sampler};
///
/// let graph = Graph::from_edges(4, &[0, 1, 2], &[3, 3, 3])?;
/// let subgraph = Sampler::new(&graph, &[2], 7).keep_nodes(true).sample(&[3])?;
/// assert_eq!((subgraph.num_edges(), subgraph.inputs()[0]), (2, 3));
/// # Ok::<(), tensorduct::Error>(())
/// ```
pub struct Sampler {
    graph: Graph,
    options: Options,
    drawer: Drawer,
    /// From the inputs to the seeds. These and the rest are kept only for their memory.
    hops: Vec<Hop>,
    rows: Vec<Range<usize>>,
    slots: Vec<u32>,
    /// 0, 1, 2, ..., of which every subgraph's `edge_ids` is a prefix.
    counting: Option<Ids>,
}

#[derive(Clone)]
struct Options {
    self_loops: bool,
    keep_nodes: bool,
    /// Row by row.
    weights: Option<Arc<[f32]>>,
    negatives: usize,
    negatives_from: Range<i64>,
}

#[derive(Default)]
struct Hop {
    fanout: usize,
    /// Where each destination's picks end.
    ends: Vec<usize>,
    /// Positions in the parent's CSR. A loop added to node `v` is the number of edges plus `v`.
    picks: Vec<usize>,
    /// The position in `nodes` of each pick's source.
    sources: Vec<i64>,
    nodes: Vec<i64>,
}

impl Sampler {
    /// The fan-out that takes every neighbour.
    pub const ALL: usize = usize::MAX;

    /// A sampler with one hop for each of `fanouts`, the most in-edges that a node keeps. It
    /// draws them uniformly.
    ///
    /// As in DGL, the input layer comes first: with `[15, 10, 5]`, each seed draws 5.
    pub fn new(graph: &Graph, fanouts: &[usize], seed: u64) -> Self {
        Self {
            graph: graph.clone(),
            options: Options {
                self_loops: false,
                keep_nodes: false,
                weights: None,
                negatives: 1,
                negatives_from: 0..graph.num_nodes() as i64,
            },
            drawer: Drawer::new(Xoshiro256PlusPlus::seed_from_u64(seed)),
            hops: fanouts.iter().map(|&fanout| Hop { fanout, ..Hop::default() }).collect(),
            rows: Vec::new(),
            slots: Vec::new(),
            counting: None,
        }
    }

    /// As [`new`](Self::new), but a node draws each edge in proportion to its weight among those that
    /// are left, as with DGL's `prob`. An edge of weight 0 is never drawn, whatever the fan-out.
    pub fn weighted(graph: &WeightedGraph, fanouts: &[usize], seed: u64) -> Self {
        let mut sampler = Self::new(&graph.graph, fanouts, seed);
        sampler.options.weights = Some(graph.weights.clone());
        sampler
    }

    /// Adds a self-loop, beyond the fan-out, to each destination that drew none. Its id in the
    /// parent is -1.
    #[must_use]
    pub fn self_loops(mut self, add: bool) -> Self {
        self.options.self_loops = add;
        self
    }

    /// Starts each layer with the whole of the next, in its order, as DGL's blocks do. Row `i` of
    /// a block's source features then belongs to its destination `i`.
    #[must_use]
    pub fn keep_nodes(mut self, keep: bool) -> Self {
        self.options.keep_nodes = keep;
        self
    }

    /// Sets how many negative pairs [`sample_edges`](Self::sample_edges) draws for each edge. The
    /// default is 1.
    #[must_use]
    pub fn negatives(mut self, for_each_edge: usize) -> Self {
        self.options.negatives = for_each_edge;
        self
    }

    /// Draws the destinations of negative pairs from `nodes` alone, such as the items in a graph of
    /// users and items. By default they are drawn from all nodes.
    #[must_use]
    pub fn negatives_from(mut self, nodes: Range<i64>) -> Self {
        self.options.negatives_from = nodes;
        self
    }

    /// Samples the neighbourhood of `seeds`. A repeated seed keeps each place, and draws for each.
    pub fn sample(&mut self, seeds: &[i64]) -> Result<Subgraph> {
        self.check_nodes("seeds", seeds)?;
        self.sample_without(seeds, &LeftOut::default())
    }

    /// Samples what a model needs to predict the edges from each of `sources` to the destination in
    /// the same place. They need not be in the graph.
    ///
    /// Every edge between the two nodes of such a pair is left out, in both directions, as if the
    /// graph lacked it. Each pair also gets [`negatives`](Self::negatives): its source, with a
    /// destination that is drawn uniformly. As in DGL, one of those may happen to be an edge.
    ///
    /// The subgraph's seeds are the ends of all these pairs, each once.
    /// [`positive_pairs`](Subgraph::positive_pairs) and [`negative_pairs`](Subgraph::negative_pairs)
    /// give the pairs by their places among the seeds.
    ///
    /// ```
    /// use tensorduct::graph::{Graph, Sampler};
    ///
    /// let graph = Graph::from_edges(3, &[0, 1, 2], &[1, 0, 1])?;
    /// let subgraph = Sampler::new(&graph, &[10], 7).negatives(0).sample_edges(&[0], &[1])?;
    /// assert_eq!(subgraph.seeds(), [0, 1]);
    /// assert_eq!(subgraph.positive_pairs()?, (&[0][..], &[1][..]));
    /// assert_eq!(subgraph.edge_mapping(), [2]);
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn sample_edges(&mut self, sources: &[i64], destinations: &[i64]) -> Result<Subgraph> {
        let (count, given) = (sources.len(), destinations.len());
        if count != given {
            return Err(Error::invalid(format!(
                "there are {count} sources but {given} destinations"
            )));
        }
        self.check_nodes("sources", sources)?;
        self.check_nodes("destinations", destinations)?;
        let (negative_sources, negative_destinations) = self.draw_negatives(sources)?;
        let mut ends = Ends::default();
        let positive = ends.add(sources, destinations)?;
        let negative = ends.add(&negative_sources, &negative_destinations)?;
        let subgraph = self.sample_without(&ends.nodes, &LeftOut::new(sources, destinations))?;
        Ok(subgraph.with_feature(POSITIVE, positive).with_feature(NEGATIVE, negative))
    }

    /// As [`sample`](Self::sample), but on one of tokio's threads for blocking. The runtime meanwhile
    /// sends the subgraphs that came before, so use this in a loop that samples and sends.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the sampler goes on as if this had not been called.
    pub async fn sample_in_background(&mut self, seeds: &[i64]) -> Result<Subgraph> {
        let seeds = seeds.to_vec();
        self.in_background(move |sampler| sampler.sample(&seeds)).await
    }

    /// The same for [`sample_edges`](Self::sample_edges).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the sampler goes on as if this had not been called.
    pub async fn sample_edges_in_background(
        &mut self,
        sources: &[i64],
        destinations: &[i64],
    ) -> Result<Subgraph> {
        let (sources, destinations) = (sources.to_vec(), destinations.to_vec());
        self.in_background(move |sampler| sampler.sample_edges(&sources, &destinations)).await
    }

    async fn in_background(
        &mut self,
        sample: impl FnOnce(&mut Self) -> Result<Subgraph> + Send + 'static,
    ) -> Result<Subgraph> {
        let fanouts: Vec<_> = self.hops.iter().map(|hop| hop.fanout).collect();
        let stand_in = Self {
            options: self.options.clone(),
            drawer: Drawer::new(self.drawer.rng.clone()),
            ..Self::new(&self.graph, &fanouts, 0)
        };
        let mut sampler = std::mem::replace(self, stand_in);
        let (subgraph, sampler) = blocking(move || Ok((sample(&mut sampler), sampler))).await?;
        *self = sampler;
        subgraph
    }

    fn check_nodes(&self, name: &str, nodes: &[i64]) -> Result<()> {
        check_within(name, nodes, 0, 0..self.graph.num_nodes() as i64, "a node")
    }

    /// The sources and the destinations of the negative pairs for edges from `sources`.
    fn draw_negatives(&mut self, sources: &[i64]) -> Result<(Vec<i64>, Vec<i64>)> {
        let Options { negatives: each, negatives_from: from, .. } = &self.options;
        let (count, nodes) = (sources.len().saturating_mul(*each), self.graph.num_nodes());
        if count > MAX_NEGATIVES {
            let edges = sources.len();
            let text =
                format!("{each} negatives for each of {edges} edges are over {MAX_NEGATIVES}");
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        if count > 0 && (from.is_empty() || from.start < 0 || from.end > nodes as i64) {
            let text = format!("negatives cannot be drawn from {from:?}; the nodes are 0..{nodes}");
            return Err(Error::invalid(text));
        }
        let sources = sources.iter().flat_map(|&source| std::iter::repeat_n(source, *each));
        let destinations = (0..count).map(|_| self.drawer.rng.random_range(from.clone()));
        Ok((sources.collect(), destinations.collect()))
    }

    fn sample_without(&mut self, seeds: &[i64], left_out: &LeftOut) -> Result<Subgraph> {
        let mut hops = std::mem::take(&mut self.hops);
        let mut destinations = seeds;
        for hop in hops.iter_mut().rev() {
            self.pick(destinations, left_out, hop);
            self.number(destinations, hop);
            destinations = &hop.nodes;
        }
        self.hops = hops;
        self.assemble(seeds)
    }

    /// Fills `ends` and `picks`.
    fn pick(&mut self, destinations: &[i64], left_out: &LeftOut, hop: &mut Hop) {
        let Hop { fanout, ends, picks, .. } = hop;
        let (indptr, indices) = (self.graph.indptr(), self.graph.indices());
        let row = |&node: &i64| indptr[node as usize] as usize..indptr[node as usize + 1] as usize;
        refill(&mut self.rows, destinations.iter().map(row));
        ends.clear();
        picks.clear();
        for (place, &node) in destinations.iter().enumerate() {
            let (row, start) = (self.rows[place].clone(), picks.len());
            let allowed = |edge: usize| !left_out.has(indices[edge], node);
            match (self.options.weights.as_deref(), left_out.touches(node)) {
                (None, false) => self.drawer.uniform(row, *fanout, picks),
                (None, true) => self.drawer.uniform_among(row, *fanout, allowed, picks),
                (Some(weights), is_touched) => {
                    if let Some(coming) = self.rows.get(place + ROWS_AHEAD) {
                        prefetch(bytemuck::cast_slice(&weights[coming.clone()]));
                    }
                    let allowed = |edge| !is_touched || allowed(edge);
                    self.drawer.weighted(row, weights, *fanout, allowed, picks);
                }
            }
            if self.options.self_loops && picks[start..].iter().all(|&pick| indices[pick] != node) {
                picks.push(indices.len() + node as usize);
            }
            ends.push(picks.len());
        }
    }

    /// Fills `nodes`, in the order in which they are first seen, and `sources`.
    fn number(&mut self, destinations: &[i64], Hop { picks, sources, nodes, .. }: &mut Hop) {
        let indices = self.graph.indices();
        let source = |&pick: &usize| {
            indices.get(pick).copied().unwrap_or_else(|| (pick - indices.len()) as i64)
        };
        refill(sources, picks.iter().map(source));
        let kept = if self.options.keep_nodes { destinations } else { &[] };
        refill(nodes, kept.iter().copied());
        // Backwards, so that the first place of a repeated seed is the one that stays.
        let kept = kept.iter().enumerate().rev();

        let most = nodes.len() + sources.len();
        if self.graph.num_nodes() / SLOTS_PER_LOOKUP > most || most >= u32::MAX as usize {
            let mut places = FxHashMap::with_capacity_and_hasher(most, <_>::default());
            places.extend(kept.map(|(place, &node)| (node, place)));
            for source in sources {
                *source = *places.entry(*source).or_insert_with(|| {
                    nodes.push(*source);
                    nodes.len() - 1
                }) as i64;
            }
            return;
        }
        self.slots.clear();
        self.slots.resize(self.graph.num_nodes(), u32::MAX);
        let slots = &mut self.slots[..];
        kept.for_each(|(place, &node)| slots[node as usize] = place as u32);
        let mut count = nodes.len() as u32;
        nodes.resize(most, 0);
        // No branch: whether a node is new is a coin toss.
        for source in sources {
            let slot = &mut slots[*source as usize];
            nodes[count as usize] = *source;
            *slot = count.min(*slot);
            count += u32::from(*slot == count);
            *source = (*slot).into();
        }
        nodes.truncate(count as usize);
    }

    fn assemble(&mut self, seeds: &[i64]) -> Result<Subgraph> {
        let hops = &self.hops;
        let layers = || hops.iter().map(|hop| &hop.nodes[..]).chain([seeds]);
        let layer_offsets = offsets("layer_offsets", layers().map(<[i64]>::len))?;
        let flow_offsets = offsets("flow_offsets", hops.iter().map(|hop| hop.picks.len()))?;
        let (nodes, edges) =
            (layer_offsets[hops.len() + 1] as usize, flow_offsets[hops.len()] as usize);

        let node_mapping = Ids::build("node_mapping", nodes, |out| {
            layers()
                .enumerate()
                .for_each(|(at, layer)| out[layer_offsets.span(at)].copy_from_slice(layer));
        })?;
        let indptr = Ids::build("indptr", nodes + 1, |out| {
            out[..=layer_offsets[1] as usize].fill(0);
            for (at, (hop, first)) in hops.iter().zip(&*flow_offsets).enumerate() {
                write(
                    &mut out[1..][layer_offsets.span(at + 1)],
                    hop.ends.iter().map(|&end| first + end as i64),
                );
            }
        })?;
        let indices = Ids::build("indices", edges, |out| {
            for (at, (hop, first)) in hops.iter().zip(&*layer_offsets).enumerate() {
                write(
                    &mut out[flow_offsets.span(at)],
                    hop.sources.iter().map(|place| first + place),
                );
            }
        })?;
        let parents = self.graph.edge_ids();
        let edge_mapping = Ids::build("edge_mapping", edges, |out| {
            for (at, hop) in hops.iter().enumerate() {
                write(
                    &mut out[flow_offsets.span(at)],
                    hop.picks.iter().map(|&pick| parents.get(pick).map_or(-1, |&id| id)),
                );
            }
        })?;
        let counting = match &mut self.counting {
            Some(counting) if counting.len() >= edges => counting,
            short => {
                short.insert(Ids::build("edge_ids", edges + edges / 4, |out| write(out, 0..))?)
            }
        };
        let edge_ids = Ids::new("edge_ids", counting.tensor().rows(0..edges)?)?;
        let features = BTreeMap::new();
        Ok(Subgraph {
            indptr,
            indices,
            edge_ids,
            node_mapping,
            edge_mapping,
            layer_offsets,
            flow_offsets,
            features,
        })
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fanouts: Vec<_> = self.hops.iter().map(|hop| hop.fanout).collect();
        f.debug_struct("Sampler")
            .field("graph", &self.graph)
            .field("fanouts", &fanouts)
            .finish_non_exhaustive()
    }
}

/// 0, and then the running sum of `sizes`.
fn offsets(name: &'static str, sizes: impl Iterator<Item = usize>) -> Result<Ids> {
    let sums = once(0).chain(sizes).scan(0, |sum, size| {
        *sum += size as i64;
        Some(*sum)
    });
    Ids::new(name, sums.collect::<Vec<_>>().into())
}

fn refill<T>(list: &mut Vec<T>, items: impl Iterator<Item = T>) {
    list.clear();
    list.extend(items);
}

fn write(out: &mut [i64], values: impl Iterator<Item = i64>) {
    out.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
}
