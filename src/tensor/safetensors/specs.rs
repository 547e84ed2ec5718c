//! Dtypes and shapes, as a file gives them and as a tensor has them.
//!
//! They differ for floats of fewer than 8 bits: a file counts the floats, and a tensor their bytes.

use ::safetensors::tensor::Dtype;

use crate::{DType, Error, Result, TensorSpec};

pub(super) fn from_file(theirs: Dtype, shape: &[usize]) -> Result<TensorSpec> {
    let dtype = DType::ALL.into_iter().find(|&ours| file_dtype(ours) == theirs);
    let dtype = dtype.ok_or_else(|| {
        Error::invalid(format!("the dtype {theirs:?} is not supported; store it as U8"))
    })?;
    let counted = TensorSpec::new(dtype, shape)?;
    let bits = theirs.bitsize();
    if bits >= 8 {
        return Ok(counted);
    }
    if let Some((&last, outer)) = shape.split_last()
        && let Some(bytes) = rescale(last, bits, 8)
    {
        return TensorSpec::new(dtype, &[outer, &[bytes]].concat());
    }
    // Rows that end within a byte cannot be told apart, so the tensor is flat.
    let bytes = rescale(counted.len(), bits, 8).ok_or_else(|| {
        Error::invalid(format!("{} floats of {bits} bits end within a byte", counted.len()))
    })?;
    TensorSpec::new(dtype, &[bytes])
}

pub(super) fn to_file(spec: &TensorSpec) -> Result<(Dtype, Vec<usize>)> {
    let theirs = file_dtype(spec.dtype());
    let bits = theirs.bitsize();
    if bits >= 8 {
        return Ok((theirs, spec.shape().to_vec()));
    }
    let (&last, outer) = spec.shape().split_last().unwrap_or((&1, &[]));
    let floats = rescale(last, 8, bits).ok_or_else(|| {
        Error::invalid(format!("a row of {spec} does not hold a whole number of {bits}-bit floats"))
    })?;
    Ok((theirs, [outer, &[floats]].concat()))
}

/// How many units of `to` bits are exactly `count` units of `from` bits.
fn rescale(count: usize, from: usize, to: usize) -> Option<usize> {
    let bits = count.checked_mul(from)?;
    bits.is_multiple_of(to).then_some(bits / to)
}

fn file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::U64 => Dtype::U64,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::C64 => Dtype::C64,
        DType::F8E8M0 => Dtype::F8_E8M0,
        DType::F8E4M3Fnuz => Dtype::F8_E4M3FNUZ,
        DType::F8E5M2Fnuz => Dtype::F8_E5M2FNUZ,
        DType::PackedF4 => Dtype::F4,
        DType::PackedF6E2M3 => Dtype::F6_E2M3,
        DType::PackedF6E3M2 => Dtype::F6_E3M2,
    }
}
