//! Arithmetic on every dtype that a table may have.

use bytemuck::Pod;
use half::{bf16, f16};

use super::rounding::{to_bf16, to_f16};
use crate::{DType, Element, Tensor};

pub(super) trait Number: Element + Pod {
    /// What an optimizer keeps for each element. Half precision would lose small updates.
    type State: Number;

    /// Integers wrap.
    fn plus(self, other: Self) -> Self;

    /// Integers round down and saturate.
    fn from_f64(value: f64) -> Self;

    fn to_f64(self) -> f64;

    /// As `from_f64`, but half precision is [rounded](super::rounding) by `dither`.
    #[inline]
    fn rounded(value: f64, dither: u16) -> Self {
        let bits = match Self::DTYPE {
            DType::F16 => to_f16(value as f32, dither).to_bits(),
            DType::BF16 => to_bf16(value as f32, dither).to_bits(),
            _ => return Self::from_f64(value),
        };
        bytemuck::pod_read_unaligned(&bits.to_le_bytes())
    }
}

macro_rules! numbers {
    ($($type:ty, $state:ty, $plus:expr, $from:expr, $to:expr;)*) => {$(
        impl Number for $type {
            type State = $state;

            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline]
            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                $to(self)
            }
        }
    )*};
    ($($int:ty)*) => {
        numbers! { $($int, f32, <$int>::wrapping_add, |v: f64| v.floor() as $int, |v: $int| v as f64;)* }
    };
}

numbers!(u8 i8 u16 i16 u32 i32 u64 i64);
numbers! {
    f16, f32, std::ops::Add::add, f16::from_f64, f16::to_f64;
    bf16, f32, std::ops::Add::add, bf16::from_f64, bf16::to_f64;
    f32, f32, std::ops::Add::add, |v: f64| v as f32, f64::from;
    f64, f64, std::ops::Add::add, f64::from, f64::from;
}

/// Evaluates `$body` with `$T` as the type of a table's dtype.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!($dtype, $T, $body, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64,
            I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })*
            other => unreachable!("a table's definition is checked, so it is not of {other}"),
        }
    };
}
pub(super) use with_number;

/// Whether a table of `dtype` can hold `value`: exactly for an integer, or else without overflow.
pub(super) fn holds(dtype: DType, value: f64) -> bool {
    let (stored, exact) =
        with_number!(dtype, T => (T::from_f64(value).to_f64(), T::from_f64(0.5).to_f64() == 0.0));
    if exact { stored == value } else { stored.is_finite() == value.is_finite() }
}

/// Whether `tensor` has no NaN and no infinity.
pub(super) fn is_finite(tensor: &Tensor) -> bool {
    /// It does not stop at the first, so that the compiler can test many at once.
    fn all<T: Element + Copy>(tensor: &Tensor, is_finite: impl Fn(T) -> bool) -> bool {
        let values = tensor.as_slice::<T>().unwrap_or_default();
        values.iter().fold(true, |all, &value| all & is_finite(value))
    }
    match tensor.dtype() {
        DType::F16 => all(tensor, f16::is_finite),
        DType::BF16 => all(tensor, bf16::is_finite),
        DType::F32 => all(tensor, f32::is_finite),
        DType::F64 => all(tensor, f64::is_finite),
        _ => true,
    }
}
