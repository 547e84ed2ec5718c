//! What is asked of a GPU's driver.

use crate::Result;

/// The size of a pinned buffer, which holds the largest stripe.
pub(super) const BUFFER_BYTES: usize = 1 << 20;

/// One GPU. A stream is known by its handle.
pub(super) trait Driver: Send + Sync {
    /// The address of `len` bytes that are zero already.
    fn allocate(&self, len: usize) -> Result<u64>;

    /// Never waits for the GPU.
    fn free(&self, address: u64);

    fn new_stream(&self) -> Result<usize>;

    fn destroy_stream(&self, stream: usize);

    /// Marks all the work that `stream` has been given so far.
    fn mark(&self, stream: usize) -> Result<Box<dyn Mark>>;

    fn pinned_buffers(&self, count: usize) -> Result<Vec<Box<dyn PinnedBuffer>>>;
}

pub(super) trait Mark: Send + Sync {
    /// Whether the work is done. It never waits.
    fn is_reached(&self) -> Result<bool>;
}

/// [`BUFFER_BYTES`] of host memory, aligned for every dtype, that the GPU can copy to and from.
pub(super) trait PinnedBuffer: Send {
    /// Panics while a copy is in flight.
    fn bytes(&mut self) -> &mut [u8];

    /// Starts a copy between its first `len` bytes and those at `address`, which the caller keeps
    /// allocated until the copy is done.
    fn start(&mut self, direction: Direction, address: u64, len: usize) -> Result<()>;

    /// Whether the copy is done. It never waits. After an error, no copy is in flight.
    fn is_done(&mut self) -> Result<bool>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}
