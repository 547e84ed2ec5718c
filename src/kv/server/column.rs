//! The memory of a shard's values, or of one kind of optimizer state.

use bytemuck::{Pod, bytes_of, cast_slice_mut, pod_read_unaligned};

use super::lookahead::Lookahead;
use crate::{
    Result, SharedTensor, TensorMut, TensorSpec,
    kv::{columns::ROUNDING, rounding::dithers},
};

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

    pub(super) fn private_bytes(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Private(tensor) => Some(tensor.bytes_mut()),
            Self::Shared(_) => None,
        }
    }

    /// Changes the 16-bit element at `offset`, as one step even for other processes.
    #[inline]
    pub(super) fn update_half<T: Pod>(&mut self, offset: usize, change: impl Fn(T) -> T) {
        match self {
            Self::Private(tensor) => {
                let element = &mut tensor.bytes_mut()[offset..][..size_of::<T>()];
                element.copy_from_slice(bytes_of(&change(pod_read_unaligned(element))));
            }
            Self::Shared(tensor) => tensor.update_u16(offset, |bits| {
                pod_read_unaligned(bytes_of(&change(pod_read_unaligned(bytes_of(&bits)))))
            }),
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
            if let Self::Private(tensor) = self {
                ahead.step(tensor.bytes());
            }
            self.load(row * width, slot);
        }
    }

    /// Writes the rows in `bytes` to `rows`, in order.
    pub(super) fn scatter(&mut self, rows: impl Iterator<Item = usize> + Clone, bytes: &[u8]) {
        let width = self.spec().row_bytes();
        let mut ahead = Lookahead::new(rows.clone(), width);
        for (row, bytes) in rows.zip(bytes.chunks_exact(width)) {
            if let Self::Private(tensor) = self {
                ahead.step(tensor.bytes());
            }
            self.store(row * width, bytes);
        }
    }
}

/// How often each of a shard's rows has been updated, if its table is of half precision.
pub(super) struct Rounding<'a> {
    updates: Option<&'a mut [u16]>,
    first_row: usize,
}

impl<'a> Rounding<'a> {
    /// Takes that column off the end of `columns`, if it is there, and returns the others too.
    pub(super) fn split_from(
        columns: &'a mut [(&'static str, Column)],
        first_row: usize,
    ) -> (&'a mut [(&'static str, Column)], Self) {
        let has_it = columns.last().is_some_and(|(name, _)| *name == ROUNDING);
        let (others, last) = columns.split_at_mut(columns.len() - usize::from(has_it));
        let updates =
            last.first_mut().and_then(|(_, column)| column.private_bytes()).map(cast_slice_mut);
        (others, Self { updates, first_row })
    }

    pub(super) fn is_needed(&self) -> bool {
        self.updates.is_some()
    }

    /// Counts an update of the shard's `row`, and returns the dithers for its elements.
    #[inline]
    pub(super) fn next_update(&mut self, row: usize) -> impl Iterator<Item = u16> + use<> {
        let count = self.updates.as_mut().map_or(0, |updates| {
            updates[row] = updates[row].wrapping_add(1);
            updates[row]
        });
        dithers(self.first_row + row, count)
    }
}
