//! Drawing some of one node's in-edges. An edge is its position in the parent's CSR.

use std::ops::Range;

use rand::{RngExt, rngs::Xoshiro256PlusPlus, seq::index};
use rand_distr::Exp1;

/// The generator, and lists that are kept only for their memory.
pub(super) struct Drawer {
    pub(super) rng: Xoshiro256PlusPlus,
    allowed: Vec<usize>,
    /// The bits of a finishing time, which is positive and so sorts as they do, and an edge.
    race: Vec<(u64, usize)>,
}

impl Drawer {
    pub(super) fn new(rng: Xoshiro256PlusPlus) -> Self {
        Self { rng, allowed: Vec::new(), race: Vec::new() }
    }

    /// Appends `count` of `row` in rising order, every such set being as likely, or all of a short row.
    #[inline]
    pub(super) fn uniform(&mut self, row: Range<usize>, count: usize, picks: &mut Vec<usize>) {
        choose(&mut self.rng, row, count, picks);
    }

    /// The same, as if `row` had only the edges that are `allowed`.
    pub(super) fn uniform_among(
        &mut self,
        row: Range<usize>,
        count: usize,
        allowed: impl Fn(usize) -> bool,
        picks: &mut Vec<usize>,
    ) {
        // A draw that happens to be allowed is as good as any, and spares reading all of a long row.
        let start = picks.len();
        self.uniform(row.clone(), count, picks);
        if picks[start..].iter().all(|&edge| allowed(edge)) {
            return;
        }
        picks.truncate(start);
        self.allowed.clear();
        self.allowed.extend(row.filter(|&edge| allowed(edge)));
        choose(&mut self.rng, 0..self.allowed.len(), count, picks);
        for pick in &mut picks[start..] {
            *pick = self.allowed[*pick];
        }
    }

    /// Appends `count` of the edges of `row` that are `allowed`, in rising order. They are as if drawn
    /// one by one, each in proportion to its weight among those left. An edge of weight 0 is never drawn.
    #[inline]
    pub(super) fn weighted(
        &mut self,
        row: Range<usize>,
        weights: &[f32],
        count: usize,
        allowed: impl Fn(usize) -> bool,
        picks: &mut Vec<usize>,
    ) {
        let edges = row.clone().zip(&weights[row.clone()]);
        let edges = edges.filter(|&(edge, &weight)| weight > 0.0 && allowed(edge));
        if row.len() <= count {
            return picks.extend(edges.map(|(edge, _)| edge));
        }
        // Each edge finishes after an exponential time whose rate is its weight, and the first to
        // finish are taken (Efraimidis and Spirakis, 2006).
        self.race.clear();
        self.race.extend(edges.map(|(edge, &weight)| {
            ((self.rng.sample::<f64, _>(Exp1) / f64::from(weight)).to_bits(), edge)
        }));
        if self.race.len() > count {
            self.race.select_nth_unstable_by_key(count, |&(time, _)| time);
            self.race.truncate(count);
        }
        let start = picks.len();
        picks.extend(self.race.iter().map(|&(_, edge)| edge));
        picks[start..].sort_unstable();
    }
}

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
