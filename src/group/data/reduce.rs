//! Combines the members' values of one chunk, element by element and in rank order.

use std::fmt;

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::floats::{fits_f32, narrow, widen};
use crate::{DType, Element, Error, Result, Tensor};

/// How the members' values of an element become one.
///
/// Floats of fewer than 32 bits are combined as `f32`, and rounded once. For `bool`, the sum and the
/// maximum are "or", and the product and the minimum are "and".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The sum divided by the number of contributors. For integers it never overflows, and is
    /// rounded toward zero. It is not for `bool`.
    Mean,
    /// The product. Integers wrap.
    Product,
    /// The least, or NaN if any is.
    Min,
    /// The greatest, or NaN if any is.
    Max,
    /// Bitwise "and", for integers and `bool`.
    BitAnd,
    /// Bitwise "or", for integers and `bool`.
    BitOr,
    /// Bitwise "exclusive or", for integers and `bool`.
    BitXor,
}

impl ReduceOp {
    pub(in crate::group) fn check(self, dtype: DType) -> Result<()> {
        let is_float = fits_f32(dtype) || dtype == DType::F64;
        let is_undefined = match self {
            Self::BitAnd | Self::BitOr | Self::BitXor => is_float,
            Self::Mean => dtype == DType::Bool,
            _ => false,
        };
        if is_undefined || dtype.is_only_carried() {
            return Err(Error::invalid(format!("there is no {self} of {dtype} elements")));
        }
        Ok(())
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
        })
    }
}

/// Replaces each of `totals` by `$combined`, for each of the further `$parts` in turn. It is a macro
/// so that every loop is compiled for its own type and operation.
macro_rules! fold {
    ($totals:ident, $parts:ident, |$total:ident, $value:ident| $combined:expr) => {
        for part in $parts {
            fold_tensor(&mut $totals, &part?, |$total, $value| $combined)?;
        }
    };
}

/// `$parts` is `&mut` an iterator over `Result<Tensor>`, and the value is a `Vec<$float>`.
macro_rules! reduce_floats {
    ($float:ty, $op:expr, $parts:expr) => {{
        let parts = $parts;
        let count = parts.len() as $float;
        let mut totals = parts.next().expect("someone contributes")?.as_slice::<$float>()?.to_vec();
        // Which NaN comes out of arithmetic depends on the processor, and on the compiler. Each pass
        // settles that on its way, which saves a pass of its own.
        let settle = |total: $float| if total.is_nan() { <$float>::NAN } else { total };
        match $op {
            ReduceOp::Product => fold!(totals, parts, |a, b| settle(a * b)),
            ReduceOp::Min => {
                fold!(totals, parts, |a, b| settle(if b < a || b.is_nan() { b } else { a }))
            }
            ReduceOp::Max => {
                fold!(totals, parts, |a, b| settle(if b > a || b.is_nan() { b } else { a }))
            }
            _ => fold!(totals, parts, |a, b| settle(a + b)),
        }
        if $op == ReduceOp::Mean || count == 1.0 {
            change_each(&mut totals, |total| settle(total / count));
        }
        totals
    }};
}

macro_rules! reduce_integers {
    ($integer:ty, $op:expr, $parts:expr) => {{
        let mut totals = $parts[0].as_slice::<$integer>()?.to_vec();
        let parts = $parts[1..].iter().cloned().map(Ok::<_, Error>);
        match $op {
            ReduceOp::Sum => fold!(totals, parts, |a, b| a.wrapping_add(b)),
            ReduceOp::Product => fold!(totals, parts, |a, b| a.wrapping_mul(b)),
            ReduceOp::Min => fold!(totals, parts, |a, b| a.min(b)),
            ReduceOp::Max => fold!(totals, parts, |a, b| a.max(b)),
            ReduceOp::BitAnd => fold!(totals, parts, |a, b| a & b),
            ReduceOp::BitOr => fold!(totals, parts, |a, b| a | b),
            ReduceOp::BitXor => fold!(totals, parts, |a, b| a ^ b),
            ReduceOp::Mean => totals = integer_means($parts, |mean| mean as $integer)?,
        }
        Tensor::from(totals)
    }};
}

/// `parts` are alike and not empty, and `op` has been [checked](ReduceOp::check) for their dtype.
pub(super) fn reduce(op: ReduceOp, parts: &[Tensor]) -> Result<Tensor> {
    Ok(match parts[0].dtype() {
        DType::Bool => reduce_bools(op, parts)?,
        DType::U8 => reduce_integers!(u8, op, parts),
        DType::I8 => reduce_integers!(i8, op, parts),
        DType::U16 => reduce_integers!(u16, op, parts),
        DType::I16 => reduce_integers!(i16, op, parts),
        DType::U32 => reduce_integers!(u32, op, parts),
        DType::I32 => reduce_integers!(i32, op, parts),
        DType::U64 => reduce_integers!(u64, op, parts),
        DType::I64 => reduce_integers!(i64, op, parts),
        DType::F64 => {
            reduce_floats!(f64, op, &mut parts.iter().cloned().map(Ok::<_, Error>)).into()
        }
        dtype @ (DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2) => {
            narrow(reduce_f32(op, &mut parts.iter().cloned().map(widen))?, dtype)
        }
        dtype => return Err(Error::invalid(format!("there is no {op} of {dtype} elements"))),
    })
}

/// `parts` are made one at a time, so that only one is in the cache beside the totals.
pub(super) fn reduce_f32(
    op: ReduceOp,
    parts: &mut dyn ExactSizeIterator<Item = Result<Tensor>>,
) -> Result<Vec<f32>> {
    Ok(reduce_floats!(f32, op, parts))
}

/// Any byte but 0 is true, as a tensor from another program may hold others than 1.
fn reduce_bools(op: ReduceOp, parts: &[Tensor]) -> Result<Tensor> {
    let mut totals: Vec<_> = parts[0].as_bytes()?.iter().map(|&byte| byte != 0).collect();
    for part in &parts[1..] {
        let bytes = part.as_bytes()?;
        match op {
            ReduceOp::Product | ReduceOp::Min | ReduceOp::BitAnd => {
                fold_in(&mut totals, bytes, |total, byte| total & (byte != 0));
            }
            ReduceOp::BitXor => fold_in(&mut totals, bytes, |total, byte| total ^ (byte != 0)),
            _ => fold_in(&mut totals, bytes, |total, byte| total | (byte != 0)),
        }
    }
    Ok(totals.into())
}

fn integer_means<T: Element + Into<i128>>(
    parts: &[Tensor],
    from_wide: impl Fn(i128) -> T,
) -> Result<Vec<T>> {
    let mut sums = vec![0; parts[0].len()];
    for part in parts {
        fold_in(&mut sums, part.as_slice::<T>()?, |sum, value| sum + value.into());
    }
    Ok(sums.into_iter().map(|sum| from_wide(sum / parts.len() as i128)).collect())
}

fn fold_tensor<T: Element>(
    totals: &mut [T],
    part: &Tensor,
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    fold_in(totals, part.as_slice()?, combine);
    Ok(())
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn fold_in<T: Copy, V: Copy, F: Fn(T, V) -> T>(
    totals: &mut [T],
    values: &[V],
    combine: F,
) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = combine(*total, value);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn change_each<T: Copy, F: Fn(T) -> T>(values: &mut [T], change: F) {
    for value in values {
        *value = change(*value);
    }
}
