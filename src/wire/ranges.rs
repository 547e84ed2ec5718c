//! Which bytes of a stripe have been seen.

use std::{collections::BTreeMap, ops::Range};

/// A set of offsets that is cheapest when it grows in order from 0.
#[derive(Debug, Default)]
pub(super) struct Ranges {
    /// Every offset before this one is in the set.
    front: u64,
    /// The start and the end of each later run. No two touch.
    runs: BTreeMap<u64, u64>,
}

impl Ranges {
    /// The first offset that is not in the set.
    pub(super) fn front(&self) -> u64 {
        self.front
    }

    /// How many gaps lie before the last offset.
    pub(super) fn gaps(&self) -> usize {
        self.runs.len()
    }

    /// The first stretch of `within` that is not in the set.
    pub(super) fn first_missing(&self, within: Range<u64>) -> Option<Range<u64>> {
        let mut start = within.start.max(self.front);
        if self.runs.is_empty() {
            return (start < within.end).then_some(start..within.end);
        }
        if let Some((_, &run_end)) = self.runs.range(..=start).next_back() {
            start = start.max(run_end);
        }
        let next_run =
            self.runs.range(start..).next().map_or(u64::MAX, |(&run_start, _)| run_start);
        let end = within.end.min(next_run);
        (start < end).then_some(start..end)
    }

    /// Adds `range`, which is not empty, and none of which is in the set.
    pub(super) fn insert(&mut self, range: Range<u64>) {
        let end = self.runs.remove(&range.end).unwrap_or(range.end);
        if range.start == self.front {
            self.front = end;
            return;
        }
        let start = match self.runs.range(..range.start).next_back() {
            Some((&run_start, &run_end)) if run_end == range.start => run_start,
            _ => range.start,
        };
        self.runs.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_each_missing_stretch_and_joins_runs_that_touch() {
        let mut seen = Ranges::default();
        for range in [0..2, 4..6, 8..9, 6..7] {
            seen.insert(range);
        }
        assert_eq!((seen.front(), seen.gaps()), (2, 2));
        assert_eq!(seen.first_missing(4..7), None);
        for missing in [2..4, 7..8, 9..12] {
            assert_eq!(seen.first_missing(1..12), Some(missing.clone()));
            seen.insert(missing);
        }
        assert_eq!((seen.front(), seen.gaps()), (12, 0));
    }
}
