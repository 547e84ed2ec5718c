//! The values that a row starts with.

use bytemuck::cast_slice;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use crate::{
    DType,
    kv::{
        Init,
        number::{Number, with_number},
    },
};

/// Makes the row `id`, of `width` bytes, and gives it to `store` in pieces, each with its offset.
///
/// Each row has a generator of its own, so its values do not depend on which shard it is in.
pub(super) fn make(
    init: &Init,
    dtype: DType,
    id: i64,
    width: usize,
    mut store: impl FnMut(usize, &[u8]),
) {
    with_number!(dtype, T => make_as::<T>(init, id, width, &mut store));
}

/// The same, into `row`.
pub(super) fn fill(init: &Init, dtype: DType, id: i64, row: &mut [u8]) {
    make(init, dtype, id, row.len(), |offset, piece| {
        row[offset..][..piece.len()].copy_from_slice(piece);
    });
}

fn make_as<T: Number>(init: &Init, id: i64, width: usize, store: &mut dyn FnMut(usize, &[u8])) {
    let seed = match *init {
        Init::Uniform { seed, .. } | Init::Normal { seed, .. } => seed,
        _ => 0,
    };
    let mut rng =
        Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_mul(0xd6e8_feb8_6659_fd93) ^ id as u64);
    let mut block = [T::zeroed(); 64];
    for offset in (0..width).step_by(size_of_val(&block)) {
        let len = (width - offset).min(size_of_val(&block)) / size_of::<T>();
        block[..len].fill_with(|| {
            T::from_f64(match *init {
                Init::Constant(value) => value,
                Init::Uniform { low, high, .. } => low + (high - low) * rng.random::<f64>(),
                Init::Normal { mean, std, .. } => mean + std * rng.sample::<f64, _>(StandardNormal),
                Init::Zeros | Init::Tensor(_) => 0.0,
            })
        });
        store(offset, cast_slice(&block[..len]));
    }
}
