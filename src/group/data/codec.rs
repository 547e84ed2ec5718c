//! A chunk as it travels: its own elements, or their bytes in a lossy encoding.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    feedback::Residuals,
    flattened::Chunk,
    floats::{narrow, widen},
    memory::Source,
    reduce::fold_in,
};
use crate::{DType, Encoding, Error, Result, Tensor};

pub(in crate::group) fn can_encode(encoding: Encoding, dtype: DType) -> Result<()> {
    if encoding == Encoding::Exact || matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
        return Ok(());
    }
    Err(Error::invalid(format!("the encoding {encoding} is for f32, f16 and bf16, not {dtype}")))
}

/// The payload that carries `chunk` of `source`.
pub(in crate::group) fn pack(
    source: &Source,
    chunk: &Chunk,
    encoding: Encoding,
    residuals: Option<&mut Residuals>,
) -> Result<Tensor> {
    let values = source.read(chunk)?;
    if encoding == Encoding::Exact {
        return Ok(values);
    }
    let mut values = widen(values)?.try_into_mut().expect("a new copy has one owner");
    let values = values.as_mut_slice::<f32>()?;
    let Some(residuals) = residuals else { return Ok(encode(encoding, values)) };
    residuals.correct(chunk.elements.clone(), values)?;
    let payload = encode(encoding, values);
    residuals.set(chunk.elements.clone(), &rounding_loss(encoding, values, &payload)?)?;
    Ok(payload)
}

/// The elements of `chunk` that a peer's `payload` carries.
pub(in crate::group) fn unpack(
    payload: Tensor,
    chunk: &Chunk,
    encoding: Encoding,
) -> Result<Tensor> {
    check(&payload, chunk, encoding)?;
    if encoding == Encoding::Exact {
        return Ok(payload);
    }
    Ok(narrow(decode(encoding, &payload, chunk.elements.len())?, chunk.dtype))
}

/// Fails unless `payload` has the dtype and the length that `chunk` travels in.
pub(super) fn check(payload: &Tensor, chunk: &Chunk, encoding: Encoding) -> Result<()> {
    let len = chunk.elements.len();
    let (dtype, len) = match encoding {
        Encoding::Exact => (chunk.dtype, len),
        _ => (DType::U8, encoding.encoded_len(len * size_of::<f32>())),
    };
    if payload.dtype() == dtype && payload.shape() == [len] {
        return Ok(());
    }
    Err(Error::protocol(format!("a chunk is {}, where {dtype}[{len}] is due", payload.spec())))
}

pub(super) fn encode(encoding: Encoding, values: &[f32]) -> Tensor {
    encoding.encode(cast_slice(values)).into()
}

/// `payload` has been [checked](check).
pub(super) fn decode(encoding: Encoding, payload: &Tensor, len: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; len];
    encoding.decode(payload.as_bytes()?, cast_slice_mut(&mut values));
    Ok(values)
}

/// How far each of `values` is above what `payload` carries for it. That counts as zero for an
/// infinity or a NaN, which would otherwise spoil every later operation.
pub(super) fn rounding_loss(
    encoding: Encoding,
    values: &[f32],
    payload: &Tensor,
) -> Result<Vec<f32>> {
    let mut lost = decode(encoding, payload, values.len())?;
    fold_in(&mut lost, values, |rounded, value| {
        let lost = value - rounded;
        if lost.is_finite() { lost } else { 0.0 }
    });
    Ok(lost)
}
