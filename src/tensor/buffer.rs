//! Writable, aligned memory.

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytes::BytesMut;

use super::{Element, foreign::Foreign, spare::Reusable};
use crate::{Error, ErrorKind, Result, cuda::DeviceBytes};

/// Less than this is zeroed in a microsecond, which is not worth a lock that all threads share.
const LEAST_REUSED: usize = 64 << 10;

/// Memory that is aligned for the elements it was made for, and in which any bytes are valid.
///
/// A caller's vector is kept as unsigned integers of the same width. That frees it with the layout
/// it was allocated with, and leaves no `bool` for a stray byte to make invalid.
pub(super) enum Buffer {
    U8(Vec<u8>),
    U16(Vec<u16>),
    U32(Vec<u32>),
    U64(Vec<u64>),
    Bytes(BytesMut),
    Reusable(Reusable),
    Foreign(Foreign),
    /// Exactly one tensor's bytes, which the host cannot reach.
    Device(DeviceBytes),
}

impl Buffer {
    /// At least `len` bytes, aligned for every dtype: zeros, or if `reuse`, anything.
    pub(super) fn new(len: usize, reuse: bool) -> Result<Self> {
        if len < LEAST_REUSED {
            let words = try_zeroed_vec(len.div_ceil(size_of::<u64>()));
            return words.map(Self::U64).map_err(|()| out_of_memory(len));
        }
        let memory = Reusable::new(len, reuse);
        memory.map(Self::Reusable).map_err(|error| out_of_memory(len).with_source(error))
    }

    /// Takes over the allocation of `elements`.
    pub(super) fn from_vec<T: Element>(elements: Vec<T>) -> Self {
        match size_of::<T>() {
            1 => Self::U8(cast_vec(elements)),
            2 => Self::U16(cast_vec(elements)),
            4 => Self::U32(cast_vec(elements)),
            _ => Self::U64(cast_vec(elements)),
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::U8(words) => words,
            Self::U16(words) => bytemuck::cast_slice(words),
            Self::U32(words) => bytemuck::cast_slice(words),
            Self::U64(words) => bytemuck::cast_slice(words),
            Self::Bytes(bytes) => bytes,
            Self::Reusable(memory) => memory.bytes(),
            Self::Foreign(foreign) => foreign.bytes(),
            Self::Device(_) => unreachable!("the caller has seen that it is on the host"),
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::U8(words) => words,
            Self::U16(words) => bytemuck::cast_slice_mut(words),
            Self::U32(words) => bytemuck::cast_slice_mut(words),
            Self::U64(words) => bytemuck::cast_slice_mut(words),
            Self::Bytes(bytes) => bytes,
            Self::Reusable(memory) => memory.bytes_mut(),
            Self::Foreign(foreign) => foreign.bytes_mut(),
            Self::Device(_) => unreachable!("the caller has seen that it is on the host"),
        }
    }
}

/// Copies `elements`, with an error where `to_vec` would abort.
pub(super) fn try_to_vec<T: Element>(elements: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(elements.len())
        .map_err(|error| out_of_memory(size_of_val(elements)).with_source(error))?;
    copy.extend_from_slice(elements);
    Ok(copy)
}

fn out_of_memory(len: usize) -> Error {
    let message = format!("cannot allocate {len} bytes for a tensor; free memory or split it");
    Error::new(ErrorKind::OutOfMemory, message)
}
