//! Buffers that are briefly kept for reuse.
//!
//! New memory must be zeroed, which takes a fifth of the time of a fast transfer. A freed block
//! therefore waits a moment for a message of about its size. Keeping it never raises the peak of
//! its kind of memory, because a request that none fits first frees as much as it needs.

use std::{
    io,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use bytemuck::{allocation::try_zeroed_vec, cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use crate::{per_process::PerProcess, sync::lock};

/// One huge page on x86-64 and on AArch64 with 4 KiB pages. A smaller map cannot use one.
const MAP_THRESHOLD: usize = 2 << 20;

/// How long a freed block is kept: past this, zeroing is a trifle beside the pause.
const KEEP: Duration = Duration::from_secs(1);

/// How many of each kind are kept. It bounds the search for a fit.
const MOST_KEPT: usize = 64;

static SPARE: PerProcess<Mutex<Spare>> = PerProcess::new();

/// Memory that becomes spare when it is dropped.
pub(super) struct Reusable(Block);

enum Block {
    Heap(Vec<u64>),
    Map(MmapMut),
}

/// Each list is oldest first, and has the time at which each block was freed.
#[derive(Default)]
struct Spare {
    heap: Vec<(Block, Instant)>,
    maps: Vec<(Block, Instant)>,
    sweeping: bool,
}

impl Reusable {
    /// At least `len` bytes: zeros, or if `reuse`, perhaps what an earlier tensor held.
    pub(super) fn new(len: usize, reuse: bool) -> io::Result<Self> {
        let is_map = len >= MAP_THRESHOLD;
        let mut spare = lock(SPARE.get());
        let kept = if is_map { &mut spare.maps } else { &mut spare.heap };
        let fits = |(block, _): &(Block, _)| (len..=len + len / 4).contains(&block.bytes().len());
        if reuse && let Some(index) = kept.iter().rposition(fits) {
            return Ok(Self(kept.remove(index).0));
        }
        let mut freed = 0;
        let count = kept.iter().take_while(|(block, _)| {
            let short = freed < len;
            freed += block.bytes().len();
            short
        });
        let count = count.count();
        let evicted: Vec<_> = kept.drain(..count).collect();
        drop(spare);
        drop(evicted);

        if !is_map {
            let words = try_zeroed_vec(len.div_ceil(size_of::<u64>()));
            return Ok(Self(Block::Heap(words.map_err(|()| io::ErrorKind::OutOfMemory)?)));
        }
        let map = MmapMut::map_anon(len)?;
        // Huge pages save 511 of every 512 page faults. A kernel without them refuses the advice,
        // and the map works all the same.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Block::Map(map)))
    }

    /// Unmapping gigabytes at once would keep every thread that maps memory waiting.
    #[cfg(feature = "kv")]
    #[allow(unsafe_code)]
    pub(super) fn free_gradually(mut self) {
        const PIECE: usize = 16 << 20;
        let Block::Map(map) = self.take() else { return };
        for offset in (0..map.len()).step_by(PIECE) {
            let len = PIECE.min(map.len() - offset);
            // SAFETY: this discards the contents of a private map. It is owned here, so nothing
            // borrows it, and it is never read again.
            let _ = unsafe {
                map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len)
            };
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Block::Heap(words) => cast_slice_mut(words),
            Block::Map(map) => map,
        }
    }

    fn take(&mut self) -> Block {
        std::mem::replace(&mut self.0, Block::Heap(Vec::new()))
    }
}

impl Block {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(words) => cast_slice(words),
            Self::Map(map) => map,
        }
    }
}

impl Drop for Reusable {
    fn drop(&mut self) {
        let mut spare = lock(SPARE.get());
        let kept = if matches!(self.0, Block::Map(_)) { &mut spare.maps } else { &mut spare.heap };
        if kept.len() >= MOST_KEPT || self.bytes().is_empty() {
            return;
        }
        kept.push((self.take(), Instant::now()));
        let was_sweeping = std::mem::replace(&mut spare.sweeping, true);
        drop(spare);
        if was_sweeping {
            return;
        }
        let sweeper = thread::Builder::new().name("tensorduct-free".into()).stack_size(64 << 10);
        if sweeper.spawn(sweep).is_err() {
            // Nothing would ever free the blocks, so they go now, once the lock is released.
            let kept = std::mem::take(&mut *lock(SPARE.get()));
            drop(kept);
        }
    }
}

/// The size of all the maps that are kept. Freeing the other blocks may give the system nothing.
pub(super) fn mapped_bytes() -> u64 {
    lock(SPARE.get()).maps.iter().map(|(map, _)| map.bytes().len() as u64).sum()
}

/// Frees blocks as they expire, and ends when none is left.
fn sweep() {
    loop {
        thread::sleep(KEEP / 2);
        let mut spare = lock(SPARE.get());
        let is_old = |(_, freed): &mut (Block, Instant)| freed.elapsed() >= KEEP;
        let mut expired: Vec<_> = spare.maps.extract_if(.., is_old).collect();
        expired.extend(spare.heap.extract_if(.., is_old));
        let done = spare.maps.is_empty() && spare.heap.is_empty();
        spare.sweeping = !done;
        drop(spare);
        drop(expired);
        if done {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_must_be_zeros_is_never_a_used_block() {
        for len in [100 << 10, 3 << 20].repeat(3) {
            let mut memory = Reusable::new(len, false).unwrap();
            assert!(memory.bytes().iter().all(|&byte| byte == 0));
            memory.bytes_mut().fill(7);
        }
    }
}
