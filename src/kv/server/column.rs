//! The memory of a shard's values, or of one kind of optimizer state.

use bytemuck::{Pod, cast_slice_mut};

use super::{lookahead::Lookahead, pages::Pages};
use crate::{Result, SharedTensor, TensorMut, TensorSpec};

/// Rows of bytes. Another process may be writing a shared one, so access to that is by copying.
#[derive(Debug)]
pub(super) enum Column {
    Private(TensorMut),
    Shared(SharedTensor),
    /// A keyed table's.
    Paged(Pages),
}

/// The values and then the optimizer's state, each with its name in a snapshot.
pub(super) type Columns = [(&'static str, Column)];

impl Column {
    pub(super) fn zeros(spec: TensorSpec, shared: bool) -> Result<Self> {
        if shared {
            SharedTensor::zeros(spec).map(Self::Shared)
        } else {
            TensorMut::zeroed(spec).map(Self::Private)
        }
    }

    /// A paged column's has no rows.
    pub(super) fn spec(&self) -> &TensorSpec {
        match self {
            Self::Private(tensor) => tensor.spec(),
            Self::Shared(tensor) => tensor.spec(),
            Self::Paged(pages) => pages.spec(),
        }
    }

    /// One row, which has `width` bytes, unless the column is shared.
    #[inline]
    pub(super) fn row(&self, row: usize, width: usize) -> Option<&[u8]> {
        match self {
            Self::Private(tensor) => Some(&tensor.bytes()[row * width..][..width]),
            Self::Shared(_) => None,
            Self::Paged(pages) => Some(pages.row(row)),
        }
    }

    /// One row, which has `len` elements, of a column that is not shared.
    #[inline]
    pub(super) fn row_mut<T: Pod>(&mut self, row: usize, len: usize) -> &mut [T] {
        let width = len * size_of::<T>();
        cast_slice_mut(match self {
            Self::Private(tensor) => &mut tensor.bytes_mut()[row * width..][..width],
            Self::Shared(_) => unreachable!("a shared column is only copied to and from"),
            Self::Paged(pages) => pages.row_mut(row),
        })
    }

    /// Copies one row to `out`, which is as long.
    #[inline]
    pub(super) fn load_row(&self, row: usize, out: &mut [u8]) {
        match self {
            Self::Private(tensor) => {
                out.copy_from_slice(&tensor.bytes()[row * out.len()..][..out.len()]);
            }
            Self::Shared(tensor) => tensor.load(row * out.len(), out),
            Self::Paged(pages) => out.copy_from_slice(pages.row(row)),
        }
    }

    #[inline]
    pub(super) fn store_row(&mut self, row: usize, bytes: &[u8]) {
        match self {
            Self::Shared(tensor) => tensor.store(row * bytes.len(), bytes),
            _ => self.row_mut(row, bytes.len()).copy_from_slice(bytes),
        }
    }

    /// Copies any span of bytes out of a dense table's column.
    pub(super) fn load(&self, offset: usize, out: &mut [u8]) {
        match self {
            Self::Private(tensor) => out.copy_from_slice(&tensor.bytes()[offset..][..out.len()]),
            Self::Shared(tensor) => tensor.load(offset, out),
            Self::Paged(_) => unreachable!("a keyed table is read by rows"),
        }
    }

    /// Copies any span of bytes into a dense table's column.
    #[inline]
    pub(super) fn store(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Private(tensor) => {
                tensor.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes)
            }
            Self::Shared(tensor) => tensor.store(offset, bytes),
            Self::Paged(_) => unreachable!("a keyed table is written by rows"),
        }
    }

    /// All of its bytes, if they are in one piece that no other process has.
    pub(super) fn private_bytes(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Private(tensor) => Some(tensor.bytes_mut()),
            Self::Shared(_) | Self::Paged(_) => None,
        }
    }

    /// A copy of `rows`, which are in range.
    pub(super) fn gather(
        &self,
        rows: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Result<TensorMut> {
        let mut out = TensorMut::to_overwrite(self.spec().with_rows(rows.len())?)?;
        self.gather_into(rows, out.bytes_mut());
        Ok(out)
    }

    /// The same into `out`, which has room for exactly those.
    pub(super) fn gather_into(&self, rows: impl Iterator<Item = usize> + Clone, out: &mut [u8]) {
        let width = self.spec().row_bytes();
        let mut ahead = Lookahead::new(rows.clone(), width);
        for (row, slot) in rows.zip(out.chunks_exact_mut(width)) {
            ahead.step(|row| self.row(row, width));
            self.load_row(row, slot);
        }
    }

    /// Writes the rows in `bytes` to `rows`, in order.
    pub(super) fn scatter(&mut self, rows: impl Iterator<Item = usize> + Clone, bytes: &[u8]) {
        let width = self.spec().row_bytes();
        let mut ahead = Lookahead::new(rows.clone(), width);
        for (row, bytes) in rows.zip(bytes.chunks_exact(width)) {
            ahead.step(|row| self.row(row, width));
            self.store_row(row, bytes);
        }
    }
}
