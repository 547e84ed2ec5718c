//! A map from ids to slots that never stops for long to grow.
//!
//! One hash table would move all of its entries each time that it doubled. So there are many, and
//! each holds a small share of the ids. With equal shares they would all double in the same push. The
//! largest share is therefore twice the smallest, which spreads their turns evenly.

use rustc_hash::FxHashMap;

use crate::{Error, ErrorKind, Result, kv::buckets::mix, per_process::random_id};

/// The most memory that an id takes, on average over the parts. An entry has 13 bytes, and a part
/// is from 7/16 to 7/8 full.
pub(super) const BYTES_FOR_AN_ID: usize = 24;

/// With a billion ids in all, a part then takes some tens of milliseconds to double.
const PARTS: usize = 512;

pub(super) struct Index {
    /// Keeps those who choose the ids from making them collide.
    secret: u64,
    parts: Vec<FxHashMap<Key, u32>>,
}

/// A mixed id. It is packed so that an entry has no padding.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, packed(4))]
struct Key(u64);

impl Index {
    pub(super) fn new() -> Self {
        Self { secret: random_id(), parts: vec![FxHashMap::default(); PARTS] }
    }

    #[inline]
    pub(super) fn get(&self, id: i64) -> Option<usize> {
        let (part, key) = self.place(id);
        self.parts[part].get(&key).map(|&slot| slot as usize)
    }

    /// Makes sure that `ids` can be inserted.
    pub(super) fn reserve(&mut self, ids: &[i64]) -> Result<()> {
        let mut counts = [0; PARTS];
        for &id in ids {
            counts[self.place(id).0] += 1;
        }
        let no_room = |_| Error::new(ErrorKind::OutOfMemory, "there is no memory for more ids");
        let mut parts = self.parts.iter_mut().zip(counts);
        parts.try_for_each(|(part, count)| part.try_reserve(count)).map_err(no_room)
    }

    /// Returns false if it had the id already.
    pub(super) fn insert(&mut self, id: i64, slot: usize) -> bool {
        let (part, key) = self.place(id);
        self.parts[part].insert(key, slot as u32).is_none()
    }

    pub(super) fn remove(&mut self, id: i64) {
        let (part, key) = self.place(id);
        self.parts[part].remove(&key);
    }

    #[inline]
    fn place(&self, id: i64) -> (usize, Key) {
        let key = mix(id as u64 ^ self.secret);
        // For x in [0, 1), x (4 - x) / 3 rises from 0 to 1, at first twice as fast as at last.
        let x = key >> 48;
        let curved = x * ((4 << 16) - x) / 3;
        (((curved * PARTS as u64) >> 32) as usize, Key(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_double_at_different_times_and_stay_within_their_bytes() {
        let mut index = Index { secret: 1, ..Index::new() };
        let capacities =
            |index: &Index| Vec::from_iter(index.parts.iter().map(FxHashMap::capacity));
        for batch in 0..200 {
            let before = capacities(&index);
            for id in batch * 5000..(batch + 1) * 5000 {
                assert!(index.insert(id, id as usize));
            }
            if batch >= 100 {
                let after = capacities(&index);
                let doubled = before.iter().zip(&after).filter(|(old, new)| old != new).count();
                assert!(doubled < PARTS / 16, "{doubled} parts in batch {batch}");
                let bytes = after.iter().sum::<usize>() * 8 / 7 * (size_of::<(Key, u32)>() + 1);
                assert!(bytes <= (batch as usize + 1) * 5000 * BYTES_FOR_AN_ID);
            }
        }
        assert_eq!([7, 999_999, -1].map(|id| index.get(id)), [Some(7), Some(999_999), None]);
    }
}
