//! Keeping long work off the runtime's threads, which have packets to move.

use crate::{Result, sync::blocking};

/// About a millisecond of copying.
pub(super) const HEAVY_BYTES: usize = 2 << 20;

/// Finding a row in a large table takes about as long as copying this many bytes.
const BYTES_FOR_A_ROW: usize = 256;

/// The cost of copying `bytes` to or from so many scattered `rows`, as a number of bytes.
pub(super) fn cost(rows: usize, bytes: usize) -> usize {
    rows.saturating_mul(BYTES_FOR_A_ROW).saturating_add(bytes)
}

/// Does `work` here if its `cost` is low, or else on a thread for blocking. Either way it runs to
/// its end once this is polled.
pub(super) async fn heavy<T: Send + 'static>(
    cost: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if cost <= HEAVY_BYTES { work() } else { blocking(work).await }
}
