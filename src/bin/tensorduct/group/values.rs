//! The inputs of `group bench`, which every rank can work out, and the check of its results.

use std::ops::Range;

use tensorduct::{Encoding, Error, ErrorKind, Result};

/// The most by which a lossy encoding may change a value for each rank that adds to it. Each is
/// rounded twice, by up to 1/254 with int8.
const LOSSY_ERROR: f32 = 0.01;

/// The input of `rank` in `round` at `index`, from -1 to 1.
fn value(round: u32, rank: u32, index: usize) -> f32 {
    let mixed = (index as u32 ^ rank.wrapping_mul(0x85eb_ca6b)).wrapping_add(round << 24);
    let mixed = mixed.wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x2c1b_3c6d) as i32 as f32 / i32::MAX as f32
}

/// Fills `values` with the input of `rank`.
pub(super) fn fill(values: &mut [f32], round: u32, rank: u32) {
    for (index, slot) in values.iter_mut().enumerate() {
        *slot = value(round, rank, index);
    }
}

/// Fails unless `values` are the sums of the inputs of `ranks` from the index `first`.
pub(super) fn check(
    values: &[f32],
    round: u32,
    ranks: Range<u32>,
    first: usize,
    encoding: Encoding,
) -> Result<()> {
    let tolerance =
        if encoding == Encoding::Exact { 0.0 } else { LOSSY_ERROR * ranks.len() as f32 };
    for (index, &found) in (first..).zip(values) {
        let expected: f32 = ranks.clone().map(|rank| value(round, rank, index)).sum();
        if found.is_nan() || (found - expected).abs() > tolerance {
            let text = format!("element {index} of round {round} is {found}, and not {expected}");
            return Err(Error::new(ErrorKind::Protocol, text));
        }
    }
    Ok(())
}
