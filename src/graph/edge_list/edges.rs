//! The edges that have been read so far.

use super::options::EdgeListOptions;
use crate::{Error, ErrorKind, Result, tensor::available_memory};

/// Below this many bytes, asking the system for its free memory costs more than the allocation.
const SMALL_BYTES: usize = 16 << 20;

pub(super) struct Edges {
    stated_nodes: Option<usize>,
    stated_undirected: Option<bool>,
    /// The largest id plus 1, or what the file states if that is more.
    nodes: usize,
    sources: Vec<i64>,
    destinations: Vec<i64>,
    /// Each undirected edge as its lesser end, its greater end and its position.
    undirected: Vec<(i64, i64, usize)>,
}

impl Edges {
    pub(super) fn new(options: &EdgeListOptions) -> Self {
        Self {
            stated_nodes: options.nodes,
            stated_undirected: options.undirected,
            nodes: 0,
            sources: Vec::new(),
            destinations: Vec::new(),
            undirected: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.sources.len()
    }

    pub(super) fn sources(&self) -> &[i64] {
        &self.sources
    }

    pub(super) fn destinations(&self) -> &[i64] {
        &self.destinations
    }

    /// Takes the file's word for how many nodes there are.
    pub(super) fn declare_nodes(&mut self, count: usize) {
        self.nodes = count;
    }

    /// Adds an edge between two ids in `0..i64::MAX`. `undirected` is what the file says of it.
    pub(super) fn push(&mut self, [source, destination]: [i64; 2], undirected: bool) -> Result<()> {
        let greater = source.max(destination);
        if let Some(nodes) = self.stated_nodes.filter(|&nodes| greater as usize >= nodes) {
            return Err(Error::invalid(format!(
                "{greater} is not a node, in 0..{nodes}; ids count from 0"
            )));
        }
        self.nodes = self.nodes.max(greater as usize + 1);
        if self.stated_undirected.unwrap_or(undirected) && source != destination {
            let position = self.len();
            push(&mut self.undirected, (source.min(destination), greater, position))?;
        }
        push(&mut self.sources, source)?;
        push(&mut self.destinations, destination)
    }

    /// Appends the reverse of each undirected edge that the file does not list both ways, in the
    /// order of those edges. Returns how many that is.
    pub(super) fn add_reverses(&mut self) -> Result<usize> {
        let mut undirected = std::mem::take(&mut self.undirected);
        undirected.sort_unstable();
        let mut unmatched = Vec::new();
        for between_two_nodes in undirected.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let positions = between_two_nodes.iter().map(|&(_, _, position)| position);
            let rises = |&position: &usize| self.sources[position] < self.destinations[position];
            let rising = positions.clone().filter(rises).count();
            let falling = between_two_nodes.len() - rising;
            // The edges of the rarer direction are the reverses of as many of the other.
            let commoner = positions.filter(|position| rises(position) == (rising > falling));
            for position in commoner.skip(rising.min(falling)) {
                push(&mut unmatched, position)?;
            }
        }
        drop(undirected);
        unmatched.sort_unstable();
        for &position in &unmatched {
            let source = self.destinations[position];
            push(&mut self.destinations, self.sources[position])?;
            push(&mut self.sources, source)?;
        }
        Ok(unmatched.len())
    }

    /// The number of nodes, the sources and the destinations.
    pub(super) fn into_parts(self) -> (usize, Vec<i64>, Vec<i64>) {
        (self.stated_nodes.unwrap_or(self.nodes), self.sources, self.destinations)
    }
}

/// As `Vec::push`, but a lack of memory is an error, and does not end the process.
#[inline]
pub(super) fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    reserve(list, 1)?;
    list.push(item);
    Ok(())
}

/// As `Vec::reserve`, but a lack of memory is an error, and does not end the process.
#[inline]
pub(super) fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    if list.capacity() - list.len() >= more { Ok(()) } else { grow(list, more) }
}

#[cold]
fn grow<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    // By a quarter and not by doubling, so that little is asked for that will not be used.
    let more = more.max(list.len() / 4).max(64);
    let bytes = more.saturating_mul(size_of::<T>());
    // The kernel promises memory that it does not have, and kills whoever then uses it. Several
    // lists grow side by side, so each leaves room for the others.
    let is_short =
        bytes > SMALL_BYTES && available_memory().is_some_and(|free| free / 4 < bytes as u64);
    if is_short || list.try_reserve_exact(more).is_err() {
        return Err(Error::new(ErrorKind::OutOfMemory, "there is not enough memory to hold it"));
    }
    Ok(())
}
