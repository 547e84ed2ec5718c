//! The pairs of nodes that a model scores to predict links.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Subgraph, ids::check_within};
use crate::{Error, Result, Tensor};

/// The names of the features that hold them.
pub(super) const POSITIVE: &str = "positive_pairs";
pub(super) const NEGATIVE: &str = "negative_pairs";

impl Subgraph {
    /// The edges that [`Sampler::sample_edges`](super::Sampler::sample_edges) was given: the places of
    /// their sources in [`seeds`](Self::seeds), and those of their destinations.
    ///
    /// They are the two rows of the feature `positive_pairs`. It is an error if there is none.
    pub fn positive_pairs(&self) -> Result<(&[i64], &[i64])> {
        self.pairs(POSITIVE)
    }

    /// The same for the negative pairs that it drew, in the feature `negative_pairs`. Those of the
    /// first edge come first.
    pub fn negative_pairs(&self) -> Result<(&[i64], &[i64])> {
        self.pairs(NEGATIVE)
    }

    fn pairs(&self, name: &str) -> Result<(&[i64], &[i64])> {
        let feature = self.feature(name)?;
        let (Ok(places), &[2, count]) = (feature.as_slice::<i64>(), feature.shape()) else {
            let spec = feature.spec();
            return Err(Error::invalid(format!("{name} must be two rows of i64, not {spec}")));
        };
        check_within(name, places, 0, 0..self.seeds().len() as i64, "a place among the seeds")?;
        Ok(places.split_at(count))
    }
}

/// The ends of pairs, each once, in the order in which they are first seen.
#[derive(Default)]
pub(super) struct Ends {
    pub(super) nodes: Vec<i64>,
    places: FxHashMap<i64, i64>,
}

impl Ends {
    /// Adds the ends of some pairs. Returns the pairs as two rows of places in `nodes`.
    pub(super) fn add(&mut self, sources: &[i64], destinations: &[i64]) -> Result<Tensor> {
        let place = |&node: &i64| {
            *self.places.entry(node).or_insert_with(|| {
                self.nodes.push(node);
                self.nodes.len() as i64 - 1
            })
        };
        let places = sources.iter().chain(destinations).map(place).collect();
        Tensor::from_vec(&[2, sources.len()], places)
    }
}

/// Pairs of nodes between which no edge may be drawn, in either direction.
#[derive(Default)]
pub(super) struct LeftOut {
    ends: FxHashSet<i64>,
    pairs: FxHashSet<(i64, i64)>,
}

impl LeftOut {
    pub(super) fn new(sources: &[i64], destinations: &[i64]) -> Self {
        let pairs = sources.iter().zip(destinations);
        Self {
            ends: sources.iter().chain(destinations).copied().collect(),
            pairs: pairs.map(|(&a, &b)| (a.min(b), a.max(b))).collect(),
        }
    }

    /// Whether any edge of `node` may be among them.
    #[inline]
    pub(super) fn touches(&self, node: i64) -> bool {
        self.ends.contains(&node)
    }

    #[inline]
    pub(super) fn has(&self, a: i64, b: i64) -> bool {
        self.pairs.contains(&(a.min(b), a.max(b)))
    }
}
