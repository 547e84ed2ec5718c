//! What a transfer tells of itself, while it runs and afterwards.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::format::{Counts, Manifest};

/// How one receiver came by a version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    items: u64,
    bytes: u64,
    counts: Counts,
}

impl Summary {
    pub(super) fn new(manifest: &Manifest, counts: Counts) -> Self {
        Self::of(manifest.items(), manifest.byte_len(), counts)
    }

    pub(super) fn of(items: u64, bytes: u64, counts: Counts) -> Self {
        Self { items, bytes, counts }
    }

    /// How many files or tensors the version has.
    pub fn items(&self) -> u64 {
        self.items
    }

    /// The size of all of them.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The bytes of blocks and of changed values that crossed to the receiver, from anyone.
    pub fn bytes_sent(&self) -> u64 {
        self.counts.sent
    }

    /// The part of [`bytes_sent`](Self::bytes_sent) that came from other receivers.
    pub fn bytes_relayed(&self) -> u64 {
        self.counts.relayed
    }

    /// The bytes that did not have to cross, since the receiver held them.
    pub fn bytes_reused(&self) -> u64 {
        self.counts.reused
    }
}

/// How far a transfer has got. Clones show the same, and may be read from any thread.
#[derive(Debug, Clone)]
pub struct Progress {
    done: Arc<AtomicU64>,
    total: u64,
}

impl Progress {
    pub(super) fn new(total: u64) -> Self {
        Self { done: Arc::default(), total }
    }

    /// The bytes that are at their receivers, whether sent or reused. For a sender, that includes all
    /// those of a receiver that has failed.
    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// The version's size. For a sender, that times the number of receivers.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn add(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}
