//! Asking the processor for memory that will soon be read.

const CACHE_LINE: usize = 64;

/// Past this much of a row, the processor's own prefetcher has caught on.
const MOST_OF_A_ROW: usize = 1024;

/// Starts to bring the beginning of `row` into the cache.
#[inline]
pub(crate) fn prefetch(row: &[u8]) {
    row[..row.len().min(MOST_OF_A_ROW)].iter().step_by(CACHE_LINE).for_each(fetch);
}

/// How many cache lines that is, for a row of `width` bytes.
#[cfg(feature = "kv")]
pub(crate) fn lines_fetched(width: usize) -> usize {
    width.clamp(1, MOST_OF_A_ROW).div_ceil(CACHE_LINE)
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
