//! Fetches a table's coming rows while the work on earlier ones goes on.
//!
//! Rows lie scattered in memory, so each would otherwise wait for its own cache misses.

const CACHE_LINE: usize = 64;

/// Past this much of a row, the processor's own prefetcher has caught on.
const MOST_OF_A_ROW: usize = 1024;

/// About as many cache lines as a core can wait for at once.
const LINES_AHEAD: usize = 64;

pub(super) struct Lookahead<I> {
    rows: I,
    width: usize,
    /// How many rows the next step fetches: several at first, and then one.
    due: usize,
}

impl<I: Iterator<Item = usize>> Lookahead<I> {
    pub(super) fn new(rows: I, width: usize) -> Self {
        let lines = width.clamp(1, MOST_OF_A_ROW).div_ceil(CACHE_LINE);
        Self { rows, width, due: LINES_AHEAD / lines }
    }

    /// Called before the work on each row.
    #[inline]
    pub(super) fn step(&mut self, table: &[u8]) {
        for row in self.rows.by_ref().take(std::mem::replace(&mut self.due, 1)) {
            let row = &table[row * self.width..][..self.width.min(MOST_OF_A_ROW)];
            row.iter().step_by(CACHE_LINE).for_each(fetch);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline]
fn fetch(byte: &u8) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: Every x86-64 processor has this instruction, and it changes nothing that a program sees.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast()) }
}

/// A plain read, whose miss the processor overlaps with what follows as far as it can.
#[cfg(not(target_arch = "x86_64"))]
#[inline]
fn fetch(byte: &u8) {
    std::hint::black_box(*byte);
}
