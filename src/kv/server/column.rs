//! The memory of a shard's values, or of one kind of optimizer state.

use crate::{Result, SharedTensor, TensorMut, TensorSpec};

/// Rows of bytes. Another process may be writing a shared one, so access is by copying.
#[derive(Debug)]
pub(super) enum Column {
    Private(TensorMut),
    Shared(SharedTensor),
}

impl Column {
    pub(super) fn zeros(spec: TensorSpec, shared: bool) -> Result<Self> {
        if shared {
            SharedTensor::zeros(spec).map(Self::Shared)
        } else {
            TensorMut::zeroed(spec).map(Self::Private)
        }
    }

    pub(super) fn spec(&self) -> &TensorSpec {
        match self {
            Self::Private(tensor) => tensor.spec(),
            Self::Shared(tensor) => tensor.spec(),
        }
    }

    #[inline]
    pub(super) fn load(&self, offset: usize, out: &mut [u8]) {
        match self {
            Self::Private(tensor) => out.copy_from_slice(&tensor.bytes()[offset..][..out.len()]),
            Self::Shared(tensor) => tensor.load(offset, out),
        }
    }

    #[inline]
    pub(super) fn store(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Private(tensor) => {
                tensor.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes)
            }
            Self::Shared(tensor) => tensor.store(offset, bytes),
        }
    }

    /// A copy of `rows`, which are in range.
    pub(super) fn gather(
        &self,
        rows: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Result<TensorMut> {
        let width = self.spec().row_bytes();
        let mut out = TensorMut::to_overwrite(self.spec().with_rows(rows.len())?)?;
        let mut ahead = Lookahead::new(rows.clone(), width);
        for (row, slot) in rows.zip(out.bytes_mut().chunks_exact_mut(width)) {
            if let Self::Private(tensor) = self {
                ahead.step(tensor.bytes());
            }
            self.load(row * width, slot);
        }
        Ok(out)
    }

    /// Writes the rows in `bytes` to `rows`, in order.
    pub(super) fn scatter(&mut self, rows: impl Iterator<Item = usize>, bytes: &[u8]) {
        let width = self.spec().row_bytes();
        rows.zip(bytes.chunks_exact(width)).for_each(|(row, bytes)| self.store(row * width, bytes));
    }
}

/// Reads the coming rows a group at a time, so that their cache misses overlap instead of each
/// waiting for the work on the row before.
pub(super) struct Lookahead<I> {
    rows: I,
    width: usize,
    warm: usize,
}

impl<I: Iterator<Item = usize>> Lookahead<I> {
    const GROUP: usize = 32;

    pub(super) fn new(rows: I, width: usize) -> Self {
        Self { rows, width, warm: 0 }
    }

    /// Called before the work on each row.
    #[inline]
    pub(super) fn step(&mut self, table: &[u8]) {
        if self.warm == 0 {
            // Past a few lines, the processor's own prefetcher has caught on.
            let lines =
                |row: usize| table[row * self.width..][..self.width.min(1024)].iter().step_by(64);
            let touched = self
                .rows
                .by_ref()
                .take(Self::GROUP)
                .flat_map(lines)
                .fold(0, |all, byte| all ^ byte);
            std::hint::black_box(touched);
            self.warm = Self::GROUP;
        }
        self.warm -= 1;
    }
}
