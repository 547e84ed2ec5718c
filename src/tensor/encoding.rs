//! Lossy forms in which `f32` elements can travel.

use std::{fmt, str::FromStr};

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use multiversion::multiversion;

use super::DType;
use crate::{Error, Result};

/// The elements that share a scale in `Int8`. The scales add 3%.
const BLOCK: usize = 128;

/// The code of `Int8` that no finite value has.
const NOT_FINITE: i8 = i8::MIN;

/// How a tensor's elements travel. All but `Exact` lose precision, and are only for `f32`.
///
/// The receiver gets `f32` again, and the sender's tensor is not changed.
///
/// ```
/// use tensorduct::{Encoding, Message, Tensor};
///
/// let grad = Tensor::from(vec![0.25_f32; 1000]).with_encoding(Encoding::Int8)?;
/// let message = Message::new().with_tensor("grad", grad);
/// assert!(message.descriptor().encodings().eq([Encoding::Int8]));
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// Bit for bit.
    #[default]
    Exact = 0,
    /// IEEE half precision, rounded to nearest: half the bytes, and 11 significant bits. NaN and
    /// infinity are kept. Magnitudes from 65,520 become infinite, and those to 2⁻²⁵ become zero.
    F16 = 1,
    /// bfloat16, rounded to nearest: half the bytes, and 8 significant bits. NaN and infinity are
    /// kept. Magnitudes within 0.2% of `f32::MAX` become infinite.
    BF16 = 2,
    /// 255 even steps across each block of 128 elements: about a quarter of the bytes. An error is
    /// at most 1/254 of the block's largest finite magnitude, or `f32::MIN_POSITIVE`. NaN and
    /// infinity both arrive as NaN, and do not affect their neighbours.
    Int8 = 3,
}

impl Encoding {
    const NAMES: [(Self, &str); 4] =
        [(Self::Exact, "exact"), (Self::F16, "f16"), (Self::BF16, "bf16"), (Self::Int8, "int8")];

    /// Runs of this many bytes of a tensor are encoded independently.
    pub(crate) const BLOCK_BYTES: usize = 4 * BLOCK;

    pub(crate) fn code(self) -> u8 {
        self as u8
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::NAMES.get(usize::from(code)).map(|(encoding, _)| *encoding)
    }

    pub(crate) fn check(self, dtype: DType) -> Result<Self> {
        if self != Self::Exact && dtype != DType::F32 {
            return Err(Error::invalid(format!("the encoding {self} is for f32, not {dtype}")));
        }
        Ok(self)
    }

    /// How many bytes travel for `len` bytes of a tensor.
    pub(crate) fn encoded_len(self, len: usize) -> usize {
        match self {
            Self::Exact => len,
            Self::F16 | Self::BF16 => len / 2,
            Self::Int8 => len / 4 + 4 * len.div_ceil(Self::BLOCK_BYTES),
        }
    }

    /// Unless this is `Exact`, `values` are aligned `f32`s.
    pub(crate) fn encode(self, values: &[u8]) -> Vec<u8> {
        let mut out = vec![0; self.encoded_len(values.len())];
        match self {
            Self::Exact => out.copy_from_slice(values),
            Self::F16 => to_f16(cast_slice(values), &mut out),
            Self::BF16 => to_bf16(cast_slice(values), out.as_chunks_mut().0),
            Self::Int8 => to_int8(cast_slice(values), &mut out),
        }
        out
    }

    /// The reverse of `encode`. Any bytes of the right length decode.
    pub(crate) fn decode(self, encoded: &[u8], values: &mut [u8]) {
        match self {
            Self::Exact => values.copy_from_slice(encoded),
            Self::F16 => from_f16(encoded, cast_slice_mut(values)),
            Self::BF16 => from_bf16(encoded.as_chunks().0, cast_slice_mut(values)),
            Self::Int8 => from_int8(encoded, cast_slice_mut(values)),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let unknown =
            || Error::invalid(format!("{text:?} is no encoding; use exact, f16, bf16 or int8"));
        found.map(|(encoding, _)| *encoding).ok_or_else(unknown)
    }
}

/// `half` picks its instructions at run time. It needs alignment, which encoded bytes lack.
fn to_f16(values: &[f32], out: &mut [u8]) {
    let mut aligned = [f16::ZERO; 1024];
    for (values, out) in values.chunks(aligned.len()).zip(out.chunks_mut(2 * aligned.len())) {
        let halves = &mut aligned[..values.len()];
        halves.convert_from_f32_slice(values);
        out.copy_from_slice(cast_slice(halves));
    }
}

fn from_f16(encoded: &[u8], values: &mut [f32]) {
    let mut aligned = [f16::ZERO; 1024];
    for (values, encoded) in values.chunks_mut(aligned.len()).zip(encoded.chunks(2 * aligned.len()))
    {
        let halves = &mut aligned[..values.len()];
        cast_slice_mut(halves).copy_from_slice(encoded);
        halves.convert_to_f32_slice(values);
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn to_bf16(values: &[f32], out: &mut [[u8; 2]]) {
    for (out, &value) in out.iter_mut().zip(values) {
        *out = bf16::from_f32(value).to_le_bytes();
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn from_bf16(encoded: &[[u8; 2]], values: &mut [f32]) {
    for (value, &bytes) in values.iter_mut().zip(encoded) {
        *value = bf16::from_le_bytes(bytes).to_f32();
    }
}

/// Each block is its scale, and then a code for each element.
#[multiversion(targets("x86_64+avx2"))]
fn to_int8(values: &[f32], out: &mut [u8]) {
    // Adding this leaves a small number, rounded to nearest, in the sum's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (values, out) in values.chunks(BLOCK).zip(out.chunks_mut(4 + BLOCK)) {
        // Magnitudes order as their bits do, and a maximum of integers vectorises.
        let magnitudes = values.iter().map(|value| value.abs().to_bits() as i32);
        let finite =
            magnitudes.map(|bits| if bits < f32::INFINITY.to_bits() as i32 { bits } else { 0 });
        // The clamp keeps both the scale's inverse and its largest multiple finite.
        let scale = (f32::from_bits(finite.fold(0, i32::max) as u32) / 127.0)
            .clamp(f32::MIN_POSITIVE, (f32::MAX / 127.0).next_down());
        let (head, codes) = out.split_at_mut(4);
        head.copy_from_slice(&scale.to_le_bytes());
        let inverse = scale.recip();
        for (code, value) in codes.iter_mut().zip(values) {
            *code = if value.is_finite() {
                (value * inverse + ROUNDER).to_bits() as u8
            } else {
                NOT_FINITE as u8
            };
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn from_int8(encoded: &[u8], values: &mut [f32]) {
    for (values, block) in values.chunks_mut(BLOCK).zip(encoded.chunks(4 + BLOCK)) {
        let (scale, codes) = block.split_first_chunk().expect("a block starts with its scale");
        let scale = f32::from_le_bytes(*scale);
        for (value, &code) in values.iter_mut().zip(codes) {
            *value =
                if code as i8 == NOT_FINITE { f32::NAN } else { f32::from(code as i8) * scale };
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn through(encoding: Encoding, values: &[f32]) -> Vec<f32> {
        let mut out = vec![7.0; values.len()];
        encoding.decode(&encoding.encode(cast_slice(values)), cast_slice_mut(&mut out));
        out
    }

    #[test]
    fn any_bits_keep_within_the_stated_errors() {
        let rng = &mut StdRng::seed_from_u64(1);
        for len in (0..3000).step_by(37) {
            let exponents = rng.random_range(0..=255_u32);
            let bits =
                |_| rng.random::<u32>() & 0x807f_ffff | (exponents ^ rng.random_range(0..4)) << 23;
            let mut values: Vec<_> = (0..len).map(bits).map(f32::from_bits).collect();
            values.extend([f32::MAX, f32::MIN, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 0.0]);
            let same = |got: Vec<f32>, round: fn(f32) -> f32| {
                got.iter()
                    .zip(&values)
                    .all(|(got, &value)| *got == round(value) || got.is_nan() && value.is_nan())
            };
            assert!(same(through(Encoding::F16, &values), |value| f16::from_f32_const(value)
                .to_f32_const()));
            assert!(same(through(Encoding::BF16, &values), |value| bf16::from_f32_const(value)
                .to_f32_const()));
            for (sent, got) in
                values.chunks(BLOCK).zip(through(Encoding::Int8, &values).chunks(BLOCK))
            {
                let top = sent
                    .iter()
                    .filter(|value| value.is_finite())
                    .fold(0.0, |top, value| value.abs().max(top));
                let most = (top / 253.9).max(f32::MIN_POSITIVE);
                for (sent, got) in sent.iter().zip(got) {
                    assert!(
                        if sent.is_finite() { (sent - got).abs() <= most } else { got.is_nan() },
                        "{sent} became {got}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_bytes_are_pinned() {
        let encode =
            |encoding: Encoding| encoding.encode(cast_slice(&[1.0, -127.0, f32::INFINITY]));
        assert_eq!(encode(Encoding::F16), [0x00, 0x3c, 0xf0, 0xd7, 0x00, 0x7c]);
        assert_eq!(encode(Encoding::BF16), [0x80, 0x3f, 0xfe, 0xc2, 0x80, 0x7f]);
        assert_eq!(encode(Encoding::Int8), [0, 0, 0x80, 0x3f, 1, 0x81, 0x80]);
        assert_eq!(through(Encoding::Int8, &[0.0; 200]), [0.0; 200]);
    }
}
