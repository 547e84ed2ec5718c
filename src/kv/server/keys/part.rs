//! One hash table of an index, which fits in one huge page.
//!
//! It is our own because a library's table can neither be asked to fetch an entry ahead of its use, nor
//! be put in huge pages. Without those, lookups take a third of the time of a pull.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut};

use crate::{DType, Result, TensorMut, prefetch::prefetch};

/// The size of a huge page. No part is larger.
const MAX_BYTES: usize = 2 << 20;

/// It has linear probing: an entry lies at its key's *home*, or after it with no empty entry between.
/// At least a quarter of the entries are empty.
pub(super) struct Part {
    memory: TensorMut,
    /// How many entries there are, and how many of them are in use.
    size: usize,
    len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Entry {
    key: u64,
    /// One more than the value, or 0 if the entry is empty.
    value: u32,
}

impl Part {
    pub(super) fn small() -> Result<Self> {
        Self::of_bytes(256)
    }

    pub(super) fn largest() -> Result<Self> {
        Self::of_bytes(MAX_BYTES)
    }

    /// An empty part of twice its size, unless it is of the largest.
    pub(super) fn doubled(&self) -> Option<Result<Self>> {
        (self.bytes() < MAX_BYTES).then(|| Self::of_bytes(2 * self.bytes()))
    }

    fn of_bytes(bytes: usize) -> Result<Self> {
        let memory = TensorMut::zeros(DType::U8, &[bytes])?;
        Ok(Self { memory, size: bytes / size_of::<Entry>(), len: 0 })
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.bytes().len()
    }

    pub(super) fn has_room_for(&self, more: usize) -> bool {
        self.len + more <= self.size / 4 * 3
    }

    /// Starts to bring the entry of `key` into the cache.
    #[inline]
    pub(super) fn fetch(&self, key: u64) {
        // A probe often goes on into the next cache line.
        for entry in self.entries()[self.home(key)..].iter().step_by(3).take(2) {
            prefetch(bytes_of(entry));
        }
    }

    #[inline]
    pub(super) fn get(&self, key: u64) -> Option<u32> {
        self.entries()[self.probe(key)].value.checked_sub(1)
    }

    /// It must have room, and `value` be below `u32::MAX`. Returns false if it had the key already.
    #[inline]
    pub(super) fn insert(&mut self, key: u64, value: u32) -> bool {
        let at = self.probe(key);
        let old = std::mem::replace(&mut self.entries_mut()[at], Entry { key, value: value + 1 });
        self.len += usize::from(old.value == 0);
        old.value == 0
    }

    /// Removes a key that it has.
    pub(super) fn remove(&mut self, key: u64) {
        let size = self.size;
        let mut gap = self.probe(key);
        let mut at = self.after(gap);
        // Each later entry whose way from its home crosses the gap moves back into it.
        while let entry = self.entries()[at]
            && entry.value != 0
        {
            if (at + size - self.home(entry.key)) % size >= (at + size - gap) % size {
                self.entries_mut()[gap] = entry;
                gap = at;
            }
            at = self.after(at);
        }
        self.entries_mut()[gap] = Entry::zeroed();
        self.len -= 1;
    }

    /// Gives each key and its value to `take`, and then its memory to the system.
    pub(super) fn drain(self, mut take: impl FnMut(u64, u32)) {
        for entry in self.entries().iter().filter(|entry| entry.value != 0) {
            take(entry.key, entry.value - 1);
        }
        self.memory.free_gradually();
    }

    /// It follows from the key's low half.
    #[inline]
    fn home(&self, key: u64) -> usize {
        ((u64::from(key as u32) * self.size as u64) >> 32) as usize
    }

    #[inline]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.size { 0 } else { at + 1 }
    }

    /// The position of the entry of `key`, or else of the empty one where it would go.
    #[inline]
    fn probe(&self, key: u64) -> usize {
        let entries = self.entries();
        let mut at = self.home(key);
        while entries[at].value != 0 && { entries[at].key } != key {
            at = self.after(at);
        }
        at
    }

    #[inline]
    fn entries(&self) -> &[Entry] {
        cast_slice(&self.memory.bytes()[..self.size * size_of::<Entry>()])
    }

    #[inline]
    fn entries_mut(&mut self) -> &mut [Entry] {
        cast_slice_mut(&mut self.memory.bytes_mut()[..self.size * size_of::<Entry>()])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn it_holds_what_a_plain_map_would_while_keys_come_and_go() {
        let rng = &mut StdRng::seed_from_u64(1);
        for _ in 0..100 {
            let keys: [u64; 30] = rng.random();
            let (mut part, mut model) = (Part::small().unwrap(), BTreeMap::new());
            for value in u32::MAX - 300..u32::MAX {
                let key = keys[rng.random_range(0..30)];
                if model.remove(&key).is_some() {
                    part.remove(key);
                } else if part.has_room_for(1) {
                    assert!(part.insert(key, value) && !part.insert(key, value));
                    model.insert(key, value);
                }
                assert_eq!(keys.map(|key| part.get(key)), keys.map(|key| model.get(&key).copied()));
            }
        }
    }
}
