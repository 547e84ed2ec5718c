//! A map from ids to slots that never stops for long to grow.
//!
//! One hash table would move all of its entries each time that it doubled. So there are many *parts*,
//! and one that is full splits in two, as in extendible hashing. With equal shares of the ids they
//! would all split in the same push. The largest share is therefore twice the smallest, which spreads
//! their turns evenly.

use super::part::Part;
use crate::{Error, Result, kv::buckets::mix, per_process::random_id};

/// In place of the slot of an id that has no row.
pub(in crate::kv::server) const ABSENT: usize = usize::MAX;

/// The memory that an id takes, on average over the parts. An entry has 12 bytes, and a part is from
/// 3/8 to 3/4 full.
pub(super) const BYTES_FOR_AN_ID: usize = 24;

/// In a list of ids, an entry is fetched this many ids before it is needed.
pub(super) const IDS_AHEAD: usize = 16;

/// It is ample for as many ids as there are slots.
const LONGEST_DIRECTORY: usize = 1 << 20;

pub(super) struct Index {
    /// Keeps those who choose the ids from making them collide.
    secret: u64,
    /// Which part each of some equal ranges of positions belongs to. A part's ranges are adjacent.
    directory: Vec<usize>,
    parts: Vec<Part>,
}

impl Index {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { secret: random_id(), directory: vec![0], parts: vec![Part::small()?] })
    }

    /// The slot of each of `ids`, or [`ABSENT`].
    pub(super) fn find(&self, ids: &[i64]) -> Vec<usize> {
        let slot_of = |(place, &id)| {
            self.fetch(ids.get(place + IDS_AHEAD));
            let key = self.key(id);
            self.parts[self.part_of(key)].get(key).map_or(ABSENT, |slot| slot as usize)
        };
        ids.iter().enumerate().map(slot_of).collect()
    }

    /// Starts to bring the entry of an id that is coming into the cache.
    #[inline]
    pub(super) fn fetch(&self, id: Option<&i64>) {
        if let Some(key) = id.map(|&id| self.key(id)) {
            self.parts[self.part_of(key)].fetch(key);
        }
    }

    /// Makes room for `ids`, as must be done before they are inserted.
    pub(super) fn reserve(&mut self, ids: &[i64]) -> Result<()> {
        loop {
            let mut counts = vec![0; self.parts.len()];
            for &id in ids {
                counts[self.part_of(self.key(id))] += 1;
            }
            let crowded =
                (0..counts.len()).filter(|&part| !self.parts[part].has_room_for(counts[part]));
            let crowded = Vec::from_iter(crowded);
            if crowded.is_empty() {
                return Ok(());
            }
            crowded.into_iter().try_for_each(|part| self.grow(part))?;
        }
    }

    /// `slot` is below `u32::MAX`. Returns false if it had the id already.
    pub(super) fn insert(&mut self, id: i64, slot: usize) -> bool {
        self.insert_key(self.key(id), slot as u32)
    }

    /// Removes an id that it has.
    pub(super) fn remove(&mut self, id: i64) {
        let key = self.key(id);
        let part = self.part_of(key);
        self.parts[part].remove(key);
    }

    /// Doubles a part, or splits one that is as large as they get.
    fn grow(&mut self, part: usize) -> Result<()> {
        let empty = match self.parts[part].doubled() {
            Some(doubled) => doubled?,
            None => {
                let (lower, upper) = (Part::largest()?, Part::largest()?);
                self.give_upper_half(part, self.parts.len())?;
                self.parts.push(upper);
                lower
            }
        };
        std::mem::replace(&mut self.parts[part], empty).drain(|key, slot| {
            self.insert_key(key, slot);
        });
        Ok(())
    }

    /// Gives the upper half of `part`'s ranges to the part `new`.
    fn give_upper_half(&mut self, part: usize, new: usize) -> Result<()> {
        let ranges = self.directory.iter().filter(|&&owner| owner == part).count();
        if ranges == 1 {
            if self.directory.len() == LONGEST_DIRECTORY {
                return Err(Error::invalid("one id is there many times"));
            }
            self.directory = self.directory.iter().flat_map(|&owner| [owner; 2]).collect();
        }
        let owned = self.directory.iter_mut().filter(|owner| **owner == part);
        owned.skip(ranges.div_ceil(2)).for_each(|owner| *owner = new);
        Ok(())
    }

    #[inline]
    fn insert_key(&mut self, key: u64, slot: u32) -> bool {
        let part = self.part_of(key);
        self.parts[part].insert(key, slot)
    }

    #[inline]
    fn key(&self, id: i64) -> u64 {
        mix(id as u64 ^ self.secret)
    }

    /// It follows from the key's high half.
    #[inline]
    fn part_of(&self, key: u64) -> usize {
        // For x in [0, 1), x (4 - x) / 3 rises from 0 to 1, at first twice as fast as at last.
        let x = key >> 34;
        let position = (x * ((4 << 30) - x) / 3) >> 28;
        self.directory[((position * self.directory.len() as u64) >> 32) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_split_at_different_times_and_keep_every_id() {
        let mut index = Index { secret: 1, ..Index::new().unwrap() };
        for batch in 0..100 {
            let before = index.parts.len();
            let ids = Vec::from_iter(batch * 20_000..(batch + 1) * 20_000);
            index.reserve(&ids).unwrap();
            assert!(ids.iter().all(|&id| index.insert(id, id as usize)));
            assert!(index.parts.len() <= before + 2, "batch {batch}");
        }
        let bytes: usize = index.parts.iter().map(Part::bytes).sum();
        assert!(bytes <= 2_000_000 * (BYTES_FOR_AN_ID + 1), "{bytes}");
        index.remove(7);
        let slots = index.find(&Vec::from_iter(0..2_000_000));
        assert!(
            slots.iter().enumerate().all(|(id, &slot)| slot == if id == 7 { ABSENT } else { id })
        );
    }

    #[test]
    fn room_for_one_id_many_times_is_refused() {
        assert!(Index::new().unwrap().reserve(&vec![5; 200_000]).is_err());
    }
}
