//! Large buffers, mapped from the system and briefly kept for reuse.
//!
//! The kernel zeroes each new page, which takes a fifth of the time of a fast transfer. A freed
//! map therefore waits a moment for a message of about its size. Keeping it never raises the peak
//! of mapped memory, because a request that none fits first frees as much as it needs.

use std::{
    io,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use memmap2::MmapMut;

use crate::{per_process::PerProcess, sync::lock};

/// How long a freed map is kept: past this, zeroing is a trifle beside the pause.
const KEEP: Duration = Duration::from_secs(1);

/// Bounds the search for a fit.
const MOST_KEPT: usize = 64;

static SPARE: PerProcess<Mutex<Spare>> = PerProcess::new();

#[derive(Default)]
struct Spare {
    /// Oldest first, each with the time at which it was freed.
    maps: Vec<(MmapMut, Instant)>,
    sweeping: bool,
}

/// Anonymous memory. It is `None` only while it is dropped.
pub(super) struct Map(Option<MmapMut>);

impl Map {
    /// At least `len` bytes: zeros, or if `reuse`, perhaps what an earlier tensor held.
    pub(super) fn new(len: usize, reuse: bool) -> io::Result<Self> {
        let mut spare = lock(SPARE.get());
        let fits = |(map, _): &(MmapMut, _)| (len..=len + len / 4).contains(&map.len());
        if reuse && let Some(index) = spare.maps.iter().rposition(fits) {
            return Ok(Self(Some(spare.maps.remove(index).0)));
        }
        let mut freed = 0;
        let count = spare.maps.iter().take_while(|(map, _)| {
            let short = freed < len;
            freed += map.len();
            short
        });
        let count = count.count();
        let evicted: Vec<_> = spare.maps.drain(..count).collect();
        drop(spare);
        drop(evicted);

        let map = MmapMut::map_anon(len)?;
        // Huge pages save 511 of every 512 page faults. A kernel without them refuses the advice,
        // and the map works all the same.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Some(map)))
    }

    /// Unmapping gigabytes at once would keep every thread that maps memory waiting.
    #[cfg(feature = "kv")]
    #[allow(unsafe_code)]
    pub(super) fn free_gradually(mut self) {
        const PIECE: usize = 16 << 20;
        let Some(map) = self.0.take() else { return };
        for offset in (0..map.len()).step_by(PIECE) {
            let len = PIECE.min(map.len() - offset);
            // SAFETY: this discards the contents of a private map. It is owned here, so nothing
            // borrows it, and it is never read again.
            let _ = unsafe {
                map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len)
            };
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        let mut spare = lock(SPARE.get());
        if spare.maps.len() >= MOST_KEPT {
            return;
        }
        spare.maps.extend(self.0.take().map(|map| (map, Instant::now())));
        let was_sweeping = std::mem::replace(&mut spare.sweeping, true);
        drop(spare);
        if was_sweeping {
            return;
        }
        let sweeper = thread::Builder::new().name("tensorduct-free".into()).stack_size(64 << 10);
        if sweeper.spawn(sweep).is_err() {
            // Nothing would ever free the maps, so they go now, once the lock is released.
            let kept = std::mem::take(&mut *lock(SPARE.get()));
            drop(kept);
        }
    }
}

/// The size of all the maps that are kept.
pub(super) fn spare_bytes() -> u64 {
    lock(SPARE.get()).maps.iter().map(|(map, _)| map.len() as u64).sum()
}

/// Frees maps as they expire, and ends when none is left.
fn sweep() {
    loop {
        thread::sleep(KEEP / 2);
        let mut spare = lock(SPARE.get());
        let expired: Vec<_> =
            spare.maps.extract_if(.., |(_, freed)| freed.elapsed() >= KEEP).collect();
        spare.sweeping = !spare.maps.is_empty();
        let done = !spare.sweeping;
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
    fn a_map_that_must_be_zeros_is_never_a_used_one() {
        for _ in 0..3 {
            let mut map = Map::new(3 << 20, false).unwrap();
            assert!(map.bytes().iter().all(|&byte| byte == 0));
            map.bytes_mut().fill(7);
        }
    }
}
