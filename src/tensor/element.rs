//! The Rust types of elements, and the checked casts from bytes to them.

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable, checked};

use super::DType;
use crate::{Error, Result};

/// A Rust type that a tensor can hold. There is one for each [`DType`] but those that are
/// [only carried](DType::is_only_carried), and the trait is sealed.
///
/// ```
/// use tensorduct::{DType, Element, half::bf16};
///
/// assert_eq!(bf16::DTYPE, DType::BF16);
/// ```
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: super::NoUninit + super::CheckedBitPattern {}
}

/// The bits of a [`DType::F8E4M3`] float. It has no arithmetic, and compares by bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(u8);

/// The bits of a [`DType::F8E5M2`] float. It has no arithmetic, and compares by bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E5M2(u8);

impl F8E4M3 {
    /// The float with these bits.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The bits of this float.
    pub const fn to_bits(self) -> u8 {
        self.0
    }
}

impl F8E5M2 {
    /// The float with these bits.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The bits of this float.
    pub const fn to_bits(self) -> u8 {
        self.0
    }
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        const _: () = assert!(size_of::<$rust>() == DType::$dtype.size());
    )*};
}

elements! {
    bool => Bool, u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64,
    i64 => I64, half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3,
    F8E5M2 => F8E5M2
}

/// Views the bytes of a tensor of `dtype` as elements.
pub(super) fn cast<T: Element>(dtype: DType, bytes: &[u8]) -> Result<&[T]> {
    check::<T>(dtype, bytes)?;
    // Empty storage may point anywhere.
    if bytes.is_empty() {
        return Ok(&[]);
    }
    checked::try_cast_slice(bytes).map_err(cast_failed::<T>)
}

/// Views the bytes of a tensor of `dtype` as writable elements.
pub(super) fn cast_mut<T: Element>(dtype: DType, bytes: &mut [u8]) -> Result<&mut [T]> {
    check::<T>(dtype, bytes)?;
    if bytes.is_empty() {
        return Ok(&mut []);
    }
    checked::try_cast_slice_mut(bytes).map_err(cast_failed::<T>)
}

fn check<T: Element>(dtype: DType, bytes: &[u8]) -> Result<()> {
    if dtype.is_only_carried() {
        return Err(Error::invalid(format!("the tensor holds {dtype}; read it as bytes")));
    }
    if dtype != T::DTYPE {
        return Err(Error::invalid(format!(
            "the tensor holds {dtype}, not {}; ask for {dtype} elements",
            T::DTYPE
        )));
    }
    // The cast would refuse these too, but cannot say which byte is at fault.
    if dtype == DType::Bool
        && let Some((index, byte)) = bytes.iter().enumerate().find(|(_, byte)| **byte > 1)
    {
        return Err(Error::invalid(format!(
            "element {index} of the bool tensor is the byte {byte:#04x}, not 0 or 1; read it as bytes"
        )));
    }
    Ok(())
}

fn cast_failed<T: Element>(error: checked::CheckedCastError) -> Error {
    Error::invalid(format!("cannot view the tensor's bytes as {}: {error}", T::DTYPE))
}

/// Whether `bytes` start where an element of `dtype` may.
pub(super) fn is_aligned(bytes: &[u8], dtype: DType) -> bool {
    bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size())
}
