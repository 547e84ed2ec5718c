//! Segments mapped into this process. All the `unsafe` of shared memory is here.

#![allow(unsafe_code)]

use std::{
    slice,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use bytemuck::Pod;
use memmap2::{Mmap, MmapOptions, MmapRaw};

use super::{
    SharedTensor,
    segment::{Segment, refused},
};
use crate::{Element, Error, Result, TensorSpec};

/// A mapping that any process may write at any time.
pub(super) struct Writable(MmapRaw);

impl Writable {
    pub(super) fn new(segment: &Segment, spec: &TensorSpec) -> Result<Self> {
        if segment.is_immutable() {
            return Err(refused(spec, "is sealed against writing"));
        }
        let map = MmapOptions::new().len(segment.len()).map_raw(&segment.fd());
        map.map(Self).map_err(|error| cannot_map(spec, error))
    }

    /// The elements. Atomics of different sizes must not race, so `W` is always the word of the
    /// tensor's dtype.
    pub(super) fn cells<W: Word>(&self) -> &[W::Cell] {
        // SAFETY: The mapping is page-aligned and non-null even when empty, and lives as long as
        // `self`. The segment cannot shrink, so all of it stays accessible. `W::Cell` is an atomic
        // integer of `W`'s size: another process may write anything or punch a hole, which reads
        // as zeros, but every bit pattern is valid and the compiler assumes no value to be stable.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<W>()) }
    }
}

/// Maps a segment that can never change, and refuses any other.
pub(super) fn immutable(segment: &Segment, spec: &TensorSpec) -> Result<Mmap> {
    if !segment.is_immutable() {
        return Err(refused(spec, "is not sealed against writing"));
    }
    // The mapping is private because Linux before 6.7 refuses a shared one of a write-sealed
    // file. It is never written, so it copies no page.
    // SAFETY: The kernel grants the write seal only while no writable shared mapping exists, and
    // then refuses every write, hole and such mapping. The segment cannot shrink either, and seals
    // cannot be removed, so another process can only read the bytes or close its descriptor.
    unsafe { MmapOptions::new().len(segment.len()).map_copy_read_only(&segment.fd()) }
        .map_err(|error| cannot_map(spec, error))
}

fn cannot_map(spec: &TensorSpec, error: std::io::Error) -> Error {
    Error::io(format!("cannot map {} bytes of shared memory for {spec}", spec.byte_len()), error)
}

impl SharedTensor {
    /// Borrows the elements without copying them. Fails if `T` is not the tensor's dtype, or if a
    /// bool is neither 0 nor 1.
    ///
    /// # Safety
    ///
    /// From this call until the slice's last use, nothing may write to the tensor: no thread
    /// through any handle, and no other process, including a server that applies a push.
    ///
    /// ```
    /// # fn total(table: &tensorduct::SharedTensor) -> tensorduct::Result<f32> {
    /// // SAFETY: Training is over, and every writer has passed the last barrier.
    /// let values = unsafe { table.as_slice::<f32>() }?;
    /// # Ok(values.iter().sum())
    /// # }
    /// ```
    pub unsafe fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let (spec, asked) = (self.spec(), T::DTYPE);
        if spec.dtype() != asked {
            let dtype = spec.dtype();
            let message =
                format!("the tensor holds {dtype}, not {asked}; ask for {dtype} elements");
            return Err(Error::invalid(message));
        }
        let map = &self.mapping().0;
        // SAFETY: The bytes are accessible for as long as `self` lives, as in `cells`. Another
        // process is able to write them, but the caller promises that none does. What it wrote
        // earlier is checked by the cast.
        let bytes = unsafe { slice::from_raw_parts(map.as_ptr(), map.len()) };
        bytemuck::checked::try_cast_slice(bytes).map_err(|_| {
            Error::invalid(format!("{spec} holds an invalid {asked}; copy it and read it as bytes"))
        })
    }
}

/// The bits of one element, with their atomic form. Access is relaxed: processes order their
/// work through messages, not through this memory.
///
/// # Safety
///
/// `Cell` must be the atomic integer of the same size as `Self`.
pub(super) unsafe trait Word: Pod {
    type Cell;

    fn load(cell: &Self::Cell) -> Self;
    fn store(cell: &Self::Cell, value: Self);
    fn add_wrapping(cell: &Self::Cell, value: Self);
    fn update(cell: &Self::Cell, change: impl Fn(Self) -> Self);
}

macro_rules! words {
    ($($word:ty => $cell:ty),*) => {$(
        // SAFETY: The list below pairs each integer with its own atomic.
        unsafe impl Word for $word {
            type Cell = $cell;

            #[inline]
            fn load(cell: &$cell) -> Self {
                cell.load(Relaxed)
            }

            #[inline]
            fn store(cell: &$cell, value: Self) {
                cell.store(value, Relaxed);
            }

            #[inline]
            fn add_wrapping(cell: &$cell, value: Self) {
                cell.fetch_add(value, Relaxed);
            }

            #[inline]
            fn update(cell: &$cell, change: impl Fn(Self) -> Self) {
                let mut old = cell.load(Relaxed);
                while let Err(now) = cell.compare_exchange_weak(old, change(old), Relaxed, Relaxed) {
                    old = now;
                }
            }
        }
    )*};
}

words!(u8 => AtomicU8, u16 => AtomicU16, u32 => AtomicU32, u64 => AtomicU64);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;

    #[test]
    fn a_borrowed_view_checks_the_dtype_and_the_bools() {
        let flags = SharedTensor::from_tensor(&Tensor::from(vec![true, false])).unwrap();
        let empty = SharedTensor::from_tensor(&Tensor::from(Vec::<f64>::new())).unwrap();
        // SAFETY: No other handle exists, and no slice is in use during the store.
        unsafe {
            assert!(empty.as_slice::<f64>().unwrap().is_empty());
            assert_eq!(flags.as_slice::<bool>().unwrap(), [true, false]);
            assert!(flags.as_slice::<u8>().is_err());
            flags.store(1, &[2]);
            assert!(flags.as_slice::<bool>().is_err());
        }
    }
}
