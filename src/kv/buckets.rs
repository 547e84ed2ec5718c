//! Which server holds an id of a keyed table.
//!
//! An id hashes to a *bucket*, and each server holds a range of buckets, as it would hold a range
//! of a dense table's rows. The hash is part of the protocol and of the snapshot format.

pub(super) const BUCKETS: usize = 1 << 16;

#[inline]
pub(super) fn bucket(id: i64) -> usize {
    (mix(id as u64) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

/// Spreads each bit of `value` over the whole result, by SplitMix64's last step. No two values give
/// the same result.
#[inline]
pub(super) fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_pinned() {
        assert_eq!([0, 1, 2, -1, i64::MIN].map(bucket), [0, 22162, 56274, 46288, 9666]);
    }
}
