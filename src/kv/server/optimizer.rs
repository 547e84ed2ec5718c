//! SGD, Adagrad and Adam, row by row, with PyTorch's formulas. Row-wise Adagrad has FBGEMM's.

use bytemuck::{cast_slice, cast_slice_mut};
use rustc_hash::FxHashMap;

use super::{column::Columns, update_counts::UpdateCounts};
use crate::{
    Error, ErrorKind, Result,
    kv::{OptimizerSettings, Rule, WeightDecay, number::Number},
};

/// The rows of a push without repeats, their ids, and for each pushed row its place among them.
pub(super) struct Distinct {
    pub(super) rows: Vec<usize>,
    ids: Vec<i64>,
    pub(super) places: Vec<usize>,
}

impl Distinct {
    pub(super) fn of(pushed: impl Iterator<Item = usize>, pushed_ids: &[i64]) -> Self {
        let mut seen = FxHashMap::default();
        let mut rows = Vec::new();
        let mut ids = Vec::new();
        let place = |(row, &id)| {
            *seen.entry(row).or_insert_with(|| {
                rows.push(row);
                ids.push(id);
                rows.len() - 1
            })
        };
        let places = pushed.zip(pushed_ids).map(place).collect();
        Self { rows, ids, places }
    }
}

/// Steps each of the rows once. `columns` are the values and then the rule's state.
pub(super) fn step<T: Number>(
    settings: &OptimizerSettings,
    columns: &mut Columns,
    counts: &mut UpdateCounts<'_>,
    distinct: &Distinct,
    pushed: &[T],
) -> Result<()> {
    let width = pushed.len() / distinct.places.len();
    let mut sums = Vec::new();
    let no_room = |_| Error::new(ErrorKind::OutOfMemory, "there is no memory to sum the gradients");
    sums.try_reserve_exact(distinct.rows.len() * width).map_err(no_room)?;
    sums.resize(distinct.rows.len() * width, T::State::from_f64(0.0));
    for (place, gradient) in distinct.places.iter().zip(pushed.chunks_exact(width)) {
        for (sum, part) in sums[place * width..][..width].iter_mut().zip(gradient) {
            *sum = sum.plus(T::State::from_f64(part.to_f64()));
        }
    }

    let decoupled = match settings.weight_decay {
        WeightDecay::Decoupled(factor) => factor,
        _ => 0.0,
    };
    // Shrinks a value by decoupled weight decay at `rate`, and then takes `by` off it.
    let descend = |(value, dither): (&mut T, u16), rate: f64, by: f64| {
        *value = T::rounded(value.to_f64() * (1.0 - rate * decoupled) - by, dither);
    };
    let ((_, values), state) = columns.split_first_mut().expect("a shard has values");
    let mut current = vec![T::zeroed(); width];
    let rows = distinct.rows.iter().zip(&distinct.ids);
    for ((&row, &id), gradient) in rows.zip(sums.chunks_exact_mut(width)) {
        values.load_row(row, cast_slice_mut(&mut current));
        if let WeightDecay::L2(factor) = settings.weight_decay {
            for (sum, value) in gradient.iter_mut().zip(&current) {
                update(sum, |g| g + factor * value.to_f64());
            }
        }
        let gradient = gradient.iter().map(|sum| sum.to_f64());
        let elements = current.iter_mut().zip(counts.next_update(row, id)).zip(gradient.clone());
        match (&settings.rule, &mut *state) {
            (&Rule::Sgd { rate }, []) => {
                elements.for_each(|(value, g)| descend(value, rate, rate * g))
            }
            (&Rule::Adagrad { rate, epsilon }, [(_, squares)]) => {
                for ((value, g), square) in elements.zip(squares.row_mut::<T::State>(row, width)) {
                    let total = update(square, |old| old + g * g);
                    descend(value, rate, rate * g / (total.sqrt() + epsilon));
                }
            }
            (&Rule::RowAdagrad { rate, epsilon }, [(_, squares)]) => {
                let mean = gradient.map(|g| g * g).sum::<f64>() / width as f64;
                let total = update(&mut squares.row_mut::<T::State>(row, 1)[0], |old| old + mean);
                let size = rate / (total.sqrt() + epsilon);
                elements.for_each(|(value, g)| descend(value, rate, size * g));
            }
            (
                &Rule::Adam { rate, beta1, beta2, epsilon },
                [(_, means), (_, squares), (_, steps)],
            ) => {
                let count = &mut steps.row_mut::<i64>(row, 1)[0];
                *count = count.saturating_add(1);
                let size = rate / (1.0 - beta1.powf(*count as f64));
                let scale = (1.0 - beta2.powf(*count as f64)).sqrt().recip();
                let means = means.row_mut::<T::State>(row, width).iter_mut();
                let moments = means.zip(squares.row_mut::<T::State>(row, width));
                for ((value, g), (mean, square)) in elements.zip(moments) {
                    let mean = update(mean, |old| beta1 * old + (1.0 - beta1) * g);
                    let square = update(square, |old| beta2 * old + (1.0 - beta2) * g * g);
                    descend(value, rate, size * mean / (square.sqrt() * scale + epsilon));
                }
            }
            _ => unreachable!("a shard has the state of its rule"),
        }
        values.store_row(row, cast_slice(&current));
    }
    Ok(())
}

fn update<S: Number>(slot: &mut S, change: impl FnOnce(f64) -> f64) -> f64 {
    let value = change(slot.to_f64());
    *slot = S::from_f64(value);
    value
}
