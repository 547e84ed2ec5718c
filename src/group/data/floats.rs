//! Floats of up to 32 bits as `f32`, in which they are combined and encoded.

use bytemuck::{cast_slice, cast_slice_mut};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{DType, Encoding, Result, Tensor, tensor::to_bf16};

pub(super) fn fits_f32(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2)
}

/// The elements of `tensor`, whose dtype [fits](fits_f32).
pub(super) fn widen(tensor: Tensor) -> Result<Tensor> {
    let bytes = tensor.as_bytes()?;
    let values: Vec<f32> = match tensor.dtype() {
        DType::F16 => cast_slice::<u8, f16>(bytes).to_f32_vec(),
        DType::BF16 => {
            let mut values = vec![0.0; tensor.len()];
            Encoding::BF16.decode(bytes, cast_slice_mut(&mut values));
            values
        }
        DType::F8E4M3 => bytes.iter().map(|&bits| F8E4M3::from_bits(bits).to_f32()).collect(),
        DType::F8E5M2 => bytes.iter().map(|&bits| F8E5M2::from_bits(bits).to_f32()).collect(),
        _ => return Ok(tensor),
    };
    Ok(values.into())
}

/// `values`, each rounded to the nearest of `dtype`. The 8-bit floats saturate.
pub(super) fn narrow(values: Vec<f32>, dtype: DType) -> Tensor {
    match dtype {
        DType::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            halves.into()
        }
        DType::BF16 => {
            let mut halves = vec![bf16::ZERO; values.len()];
            to_bf16(&values, cast_slice_mut(&mut halves));
            halves.into()
        }
        DType::F8E4M3 => {
            let bits = values.iter().map(|&value| F8E4M3::from_f32(value).to_bits());
            Vec::from_iter(bits.map(crate::F8E4M3::from_bits)).into()
        }
        DType::F8E5M2 => {
            let bits = values.iter().map(|&value| F8E5M2::from_f32(value).to_bits());
            Vec::from_iter(bits.map(crate::F8E5M2::from_bits)).into()
        }
        _ => values.into(),
    }
}
