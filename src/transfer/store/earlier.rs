//! An earlier version, seen through the blocks of a new one.
//!
//! The sender sees its base so, and a receiver what it holds. They pair entries by the same rule, so
//! where they hold the same version, they find the same bytes for each block.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::{Block, Contents};
use crate::transfer::format::{Entry, Manifest, Piece, SMALL_BYTES};

pub(in crate::transfer) struct Earlier {
    pub(in crate::transfer) contents: Arc<Contents>,
    /// For each entry of the new version, the earlier one that it most likely came from.
    counterparts: Vec<Option<usize>>,
}

impl Earlier {
    /// An entry is paired with the one of its name. Large ones that are left over are paired in
    /// order, by the size of their data, which finds a shard that has been renamed.
    pub(in crate::transfer) fn new(contents: Arc<Contents>, manifest: &Manifest) -> Self {
        let old = contents.entries();
        let mut by_name: HashMap<_, _> = old.iter().map(|entry| &entry.name).zip(0..).collect();
        let new = manifest.entries();
        let mut counterparts = Vec::from_iter(new.iter().map(|entry| by_name.remove(&entry.name)));

        let data_len = |entry: &Entry| entry.len() - entry.head();
        let mut by_size = HashMap::<_, VecDeque<_>>::new();
        for (index, entry) in old.iter().enumerate() {
            if entry.len() >= SMALL_BYTES && by_name.contains_key(&entry.name) {
                by_size.entry(data_len(entry)).or_default().push_back(index);
            }
        }
        for (entry, counterpart) in new.iter().zip(&mut counterparts) {
            if counterpart.is_none() && entry.len() >= SMALL_BYTES {
                *counterpart = by_size.get_mut(&data_len(entry)).and_then(VecDeque::pop_front);
            }
        }
        Self { contents, counterparts }
    }

    /// What was in the place of `block`, if all of that exists and can be read.
    pub(in crate::transfer) fn read(&self, manifest: &Manifest, block: u32) -> Option<Block> {
        if manifest.pieces(block).any(|piece| self.locate(manifest, &piece).is_none()) {
            return None;
        }
        let read = Block::read(manifest, block, |piece, out| {
            let (entry, offset) = self.locate(manifest, piece).expect("each piece was found");
            self.contents.read(entry, offset, out)
        });
        read.ok()
    }

    /// The earlier entry that is `entry` itself, should their bytes be the same.
    pub(in crate::transfer) fn twin(&self, manifest: &Manifest, entry: usize) -> Option<usize> {
        let new = &manifest.entries()[entry];
        self.counterparts[entry].filter(|&old| {
            let old = &self.contents.entries()[old];
            (&old.name, old.len(), old.head()) == (&new.name, new.len(), new.head())
        })
    }

    fn locate(&self, manifest: &Manifest, piece: &Piece) -> Option<(usize, u64)> {
        let index = self.counterparts[piece.entry]?;
        let old = &self.contents.entries()[index];
        let offset = match piece.offset.checked_sub(manifest.entries()[piece.entry].head()) {
            Some(in_data) => old.head() + in_data,
            None => piece.offset,
        };
        (offset + piece.within.len() as u64 <= old.len()).then_some((index, offset))
    }
}
