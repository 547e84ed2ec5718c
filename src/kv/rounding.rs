//! Rounding to half precision that does not lose small updates.
//!
//! bf16 has 8 significant bits, so 1.0 − 0.001 rounds to 1.0, and does so at every step. Here a
//! value between two neighbours goes to the farther one in proportion to how near it is to that
//! one, which makes the sum of many updates right.
//!
//! The choice is made by a *dither*, a number that follows from the element's place and from how
//! often its row has been updated. So a run repeats exactly, on any number of servers and across a
//! snapshot.

use half::{bf16, f16};

/// 2^16 ÷ the golden ratio. Its multiples cover the dither's range more evenly than random numbers
/// would, so the error of n equal updates grows as log n, and not as √n.
const GOLDEN_STEP: u16 = 40_503;

/// The dithers of one update of the row `id`, for its elements in order.
pub(super) fn dithers(id: u64, updates: u16) -> impl Iterator<Item = u16> {
    let shift = updates.wrapping_mul(GOLDEN_STEP);
    let row = mix((id as u32) ^ mix((id >> 32) as u32));
    (0u32..).map(move |element| (mix(row.wrapping_add(element)) as u16).wrapping_add(shift))
}

/// Spreads each bit of `value` over the whole result, by MurmurHash3's last step.
fn mix(mut value: u32) -> u32 {
    value = (value ^ value >> 16).wrapping_mul(0x85eb_ca6b);
    value = (value ^ value >> 13).wrapping_mul(0xc2b2_ae35);
    value ^ value >> 16
}

pub(super) fn to_bf16(value: f32, dither: u16) -> bf16 {
    // A bf16 is the upper half of an f32, so the dither carries into it with the right odds.
    let rounded = bf16::from_bits((value.to_bits().wrapping_add(dither.into()) >> 16) as u16);
    if value.is_finite() && rounded.is_finite() { rounded } else { bf16::from_f32(value) }
}

pub(super) fn to_f16(value: f32, dither: u16) -> f16 {
    let nearest = f16::from_f32(value);
    if !nearest.is_finite() {
        return nearest;
    }
    // The bits of neighbours differ by one, and rise with the magnitude.
    let inner = nearest.to_bits() - u16::from(nearest.to_f32().abs() > value.abs());
    let [low, high] = [inner, inner + 1].map(|bits| f16::from_bits(bits).to_f32());
    let part = (value - low) / (high - low);
    f16::from_bits(inner + u16::from(part + f32::from(dither) / 65_536.0 >= 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_fits_is_kept_whatever_the_dither() {
        for bits in 0..=u16::MAX {
            for dither in [0, u16::MAX] {
                let (short, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
                let rounded = (to_f16(short.to_f32(), dither), to_bf16(brain.to_f32(), dither));
                assert!(rounded.0.to_bits() == bits || short.is_nan() && rounded.0.is_nan());
                assert!(rounded.1.to_bits() == bits || brain.is_nan() && rounded.1.is_nan());
            }
        }
    }

    #[test]
    fn the_mean_over_all_dithers_is_the_value() {
        for value in [0.999, -0.999, 1.0003, 3e-8, -1000.1, 65_000.0_f32] {
            let mean =
                |round: &dyn Fn(u16) -> f64| (0..=u16::MAX).map(round).sum::<f64>() / 65_536.0;
            for mean in [
                mean(&|dither| to_f16(value, dither).into()),
                mean(&|dither| to_bf16(value, dither).into()),
            ] {
                assert!((mean / f64::from(value) - 1.0).abs() < 1e-4, "{mean} for {value}");
            }
        }
    }

    #[test]
    fn no_value_becomes_infinite_that_would_not_by_plain_rounding() {
        assert_eq!(to_f16(65_519.0, u16::MAX), f16::MAX);
        assert_eq!(to_bf16(bf16::MAX.to_f32() * 1.0001, u16::MAX), bf16::MAX);
    }
}
