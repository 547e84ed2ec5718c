//! How much of an all-reduce each member owns.
//!
//! Among N members, one that owns the share w of a tensor sends and receives 1 + (N - 2) × w times
//! its size. The shares are those with which the last member is done soonest. Every member computes
//! them from the same rates, with arithmetic that gives the same bits on every processor.

use std::ops::Range;

/// A rate counts as the usual one if it is within these factors of it, since a measured rate is
/// noisy. To mistake a rate for one that is a fifth lower costs 5% among four members. To mistake it
/// for a higher one costs more, so that margin is wider.
const SLOWER: f64 = 0.8;
const FASTER: f64 = 1.5;

/// Each member's weight, for `rates` in which 0 stands for a rate that is not known. There are at
/// least three members.
pub(super) fn weights(rates: &[u64]) -> Vec<f64> {
    if rates.contains(&0) {
        return vec![1.0; rates.len()];
    }
    let mut falling: Vec<_> = rates.iter().map(|&rate| rate as f64).collect();
    falling.sort_by(|a, b| b.total_cmp(a));
    // Not the highest, which may be a hub's that is unlike all others.
    let usual = falling[1];
    let settled = |rate: f64| if (SLOWER..FASTER).contains(&(rate / usual)) { usual } else { rate };

    // With the fastest k as owners, all of them are done after `time` for each byte. One more joins
    // them if it would be done sooner than that with no share.
    let mut sum = 0.0;
    let mut time = f64::INFINITY;
    for (faster, rate) in falling.into_iter().map(settled).enumerate() {
        if time * rate <= 1.0 {
            break;
        }
        sum += rate;
        time = (rates.len() - 1 + faster) as f64 / sum;
    }
    rates.iter().map(|&rate| (time * settled(rate as f64) - 1.0).max(0.0)).collect()
}

/// Cuts `0..len` into a range for each of `weights`, of which some is above zero.
pub(super) fn split(len: usize, weights: &[f64]) -> Vec<Range<usize>> {
    let total: f64 = weights.iter().sum();
    let mut so_far = 0.0;
    let mut start = 0;
    let ranges = weights.iter().map(|weight| {
        so_far += weight;
        // The last sum is the total bit for bit, so the last range ends at `len`.
        let end = (so_far / total * len as f64) as usize;
        std::mem::replace(&mut start, end)..end
    });
    ranges.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn percents(rates: &[u64]) -> Vec<usize> {
        split(100, &weights(rates)).iter().map(Range::len).collect()
    }

    #[test]
    fn rates_that_are_alike_or_unknown_give_even_shares() {
        assert_eq!(percents(&[400, 350, 420, 380]), [25; 4]);
        assert_eq!(percents(&[400, 0, 400, 10]), [25; 4]);
    }

    #[test]
    fn a_slower_member_owns_less_down_to_nothing() {
        assert_eq!(percents(&[400, 400, 400, 300]), [30, 30, 30, 10]);
        assert_eq!(percents(&[400, 100, 400, 400]), [33, 0, 33, 34]);
        assert_eq!(percents(&[100, 100, 1000, 100]), [0, 0, 100, 0]);
    }

    #[test]
    fn the_ranges_cover_any_length() {
        for len in [0, 1, 2, 7, 1 << 40] {
            let ranges = split(len, &[0.3, 0.0, 1.7, 0.1, 0.0]);
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!((ranges[0].start, ranges[4].end), (0, len));
        }
    }
}
