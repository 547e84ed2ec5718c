//! Uniform neighbour sampling.
//!
//! The cost is cache misses in the parent graph. So a hop is several short loops, each making one
//! kind of access that depends on no other, and the processor overlaps their misses.

use std::{collections::BTreeMap, fmt, iter::once, ops::Range};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::index};
use rustc_hash::FxHashMap;

use super::{
    Graph, Subgraph,
    ids::{Ids, check_within},
};
use crate::{Result, sync::blocking};

/// A table with a slot for every node beats hashing until it has this many slots for each lookup.
/// It also keeps the sampler's memory in proportion to its batches, and not to the graph.
const SLOTS_PER_LOOKUP: usize = 32;

/// Cuts [`Subgraph`]s from a graph, drawing in-neighbours uniformly and without replacement.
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
    self_loops: bool,
    keep_nodes: bool,
    rng: Xoshiro256PlusPlus,
    /// From the inputs to the seeds. These and the rest are kept only for their memory.
    hops: Vec<Hop>,
    rows: Vec<Range<usize>>,
    slots: Vec<u32>,
    /// 0, 1, 2, ..., of which every subgraph's `edge_ids` is a prefix.
    counting: Option<Ids>,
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

    /// A sampler with one hop for each of `fanouts`, the most in-edges that a node keeps.
    ///
    /// As in DGL, the input layer comes first: with `[15, 10, 5]`, each seed draws 5.
    pub fn new(graph: &Graph, fanouts: &[usize], seed: u64) -> Self {
        Self {
            graph: graph.clone(),
            self_loops: false,
            keep_nodes: false,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            hops: fanouts.iter().map(|&fanout| Hop { fanout, ..Hop::default() }).collect(),
            rows: Vec::new(),
            slots: Vec::new(),
            counting: None,
        }
    }

    /// Adds a self-loop, beyond the fan-out, to each destination that drew none. Its id in the
    /// parent is -1.
    #[must_use]
    pub fn self_loops(mut self, add: bool) -> Self {
        self.self_loops = add;
        self
    }

    /// Starts each layer with the whole of the next, in its order, as DGL's blocks do. Row `i` of
    /// a block's source features then belongs to its destination `i`.
    #[must_use]
    pub fn keep_nodes(mut self, keep: bool) -> Self {
        self.keep_nodes = keep;
        self
    }

    /// Samples the neighbourhood of `seeds`. A repeated seed keeps each place, and draws for each.
    pub fn sample(&mut self, seeds: &[i64]) -> Result<Subgraph> {
        check_within("seeds", seeds, 0, 0..self.graph.num_nodes() as i64, "a node")?;
        let mut hops = std::mem::take(&mut self.hops);
        let mut destinations = seeds;
        for hop in hops.iter_mut().rev() {
            self.pick(destinations, hop);
            self.number(destinations, hop);
            destinations = &hop.nodes;
        }
        self.hops = hops;
        self.assemble(seeds)
    }

    /// As [`sample`](Self::sample), but on one of tokio's threads for blocking. The runtime meanwhile
    /// sends the subgraphs that came before, so use this in a loop that samples and sends.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the sampler goes on as if this had not been called.
    pub async fn sample_in_background(&mut self, seeds: &[i64]) -> Result<Subgraph> {
        let fanouts: Vec<_> = self.hops.iter().map(|hop| hop.fanout).collect();
        let stand_in = Self { rng: self.rng.clone(), ..Self::new(&self.graph, &fanouts, 0) };
        let stand_in = stand_in.self_loops(self.self_loops).keep_nodes(self.keep_nodes);
        let (mut sampler, seeds) = (std::mem::replace(self, stand_in), seeds.to_vec());
        let (subgraph, sampler) = blocking(move || Ok((sampler.sample(&seeds), sampler))).await?;
        *self = sampler;
        subgraph
    }

    /// Fills `ends` and `picks`.
    fn pick(&mut self, destinations: &[i64], Hop { fanout, ends, picks, .. }: &mut Hop) {
        let (indptr, indices) = (self.graph.indptr(), self.graph.indices());
        let row = |&node: &i64| indptr[node as usize] as usize..indptr[node as usize + 1] as usize;
        refill(&mut self.rows, destinations.iter().map(row));
        ends.clear();
        picks.clear();
        for (row, &node) in self.rows.iter().zip(destinations) {
            let start = picks.len();
            choose(&mut self.rng, row.clone(), *fanout, picks);
            if self.self_loops && picks[start..].iter().all(|&pick| indices[pick] != node) {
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
        let kept = if self.keep_nodes { destinations } else { &[] };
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

/// Appends `count` of `row` in rising order, every such set being as likely, or all of a short row.
#[inline]
fn choose(rng: &mut Xoshiro256PlusPlus, row: Range<usize>, count: usize, picks: &mut Vec<usize>) {
    let len = row.len();
    if len <= count {
        return picks.extend(row);
    }
    if len > 64 {
        let start = picks.len();
        picks.extend(index::sample(rng, len, count).into_iter().map(|at| row.start + at));
        return picks[start..].sort_unstable();
    }
    // Floyd's algorithm on a mask, for those to take or those to leave, whichever are fewer.
    let draws = count.min(len - count);
    let mut mask = 0_u64;
    for last in (len - draws) as u32..len as u32 {
        let bit = 1 << rng.random_range(0..=last);
        mask |= if mask & bit == 0 { bit } else { 1 << last };
    }
    if draws != count {
        mask = !mask;
    }
    picks.extend((0..count).map(|_| {
        let at = mask.trailing_zeros();
        mask &= mask - 1;
        row.start + at as usize
    }));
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
