//! SGD, Adagrad and Adam, row by row, with PyTorch's formulas.

use bytemuck::{cast_slice, cast_slice_mut};
use rustc_hash::FxHashMap;

use super::column::{Column, Rounding};
use crate::{
    Error, ErrorKind, Result,
    kv::{Rule, number::Number},
};

/// The rows of a push without repeats, and for each pushed row its place among them.
pub(super) struct Distinct {
    pub(super) rows: Vec<usize>,
    pub(super) slots: Vec<usize>,
}

impl Distinct {
    pub(super) fn of(pushed: impl ExactSizeIterator<Item = usize>) -> Self {
        let (mut seen, mut rows) = (FxHashMap::default(), Vec::new());
        let slot = |row| {
            *seen.entry(row).or_insert_with(|| {
                rows.push(row);
                rows.len() - 1
            })
        };
        let slots = pushed.map(slot).collect();
        Self { rows, slots }
    }
}

/// Steps each of the rows once. `columns` are the values and then the rule's state.
pub(super) fn step<T: Number>(
    rule: &Rule,
    columns: &mut [(&str, Column)],
    rounding: &mut Rounding<'_>,
    distinct: &Distinct,
    pushed: &[T],
) -> Result<()> {
    let width = pushed.len() / distinct.slots.len();
    let mut sums = Vec::new();
    let no_room = |_| Error::new(ErrorKind::OutOfMemory, "there is no memory to sum the gradients");
    sums.try_reserve_exact(distinct.rows.len() * width).map_err(no_room)?;
    sums.resize(distinct.rows.len() * width, T::State::from_f64(0.0));
    for (slot, gradient) in distinct.slots.iter().zip(pushed.chunks_exact(width)) {
        for (sum, part) in sums[slot * width..][..width].iter_mut().zip(gradient) {
            *sum = sum.plus(T::State::from_f64(part.to_f64()));
        }
    }

    let ((_, values), state) = columns.split_first_mut().expect("a shard has values");
    let mut state: Vec<&mut [u8]> = state
        .iter_mut()
        .map(|(_, column)| column.private_bytes().expect("only values are shared"))
        .collect();
    let mut current = vec![T::zeroed(); width];
    for (&row, gradient) in distinct.rows.iter().zip(sums.chunks_exact(width)) {
        let offset = row * width * size_of::<T>();
        values.load(offset, cast_slice_mut(&mut current));
        let values_and_dithers = current.iter_mut().zip(rounding.next_update(row));
        let elements = values_and_dithers.zip(gradient.iter().map(|sum| sum.to_f64()));
        match (rule, &mut state[..]) {
            (&Rule::Sgd { rate }, []) => elements.for_each(|(value, g)| descend(value, rate * g)),
            (&Rule::Adagrad { rate, epsilon }, [squares]) => {
                for ((value, g), square) in elements.zip(row_of::<T::State>(squares, row, width)) {
                    let total = update(square, |old| old + g * g);
                    descend(value, rate * g / (total.sqrt() + epsilon));
                }
            }
            (&Rule::Adam { rate, beta1, beta2, epsilon }, [means, squares, steps]) => {
                let count = &mut row_of::<i64>(steps, row, 1)[0];
                *count = count.saturating_add(1);
                let size = rate / (1.0 - beta1.powf(*count as f64));
                let scale = (1.0 - beta2.powf(*count as f64)).sqrt().recip();
                let moments =
                    row_of::<T::State>(means, row, width)
                        .iter_mut()
                        .zip(row_of::<T::State>(squares, row, width));
                for ((value, g), (mean, square)) in elements.zip(moments) {
                    let mean = update(mean, |old| beta1 * old + (1.0 - beta1) * g);
                    let square = update(square, |old| beta2 * old + (1.0 - beta2) * g * g);
                    descend(value, size * mean / (square.sqrt() * scale + epsilon));
                }
            }
            _ => unreachable!("a shard has the state of its rule"),
        }
        values.store(offset, cast_slice(&current));
    }
    Ok(())
}

fn row_of<S: Number>(bytes: &mut [u8], row: usize, width: usize) -> &mut [S] {
    &mut cast_slice_mut(bytes)[row * width..][..width]
}

fn update<S: Number>(slot: &mut S, change: impl FnOnce(f64) -> f64) -> f64 {
    let value = change(slot.to_f64());
    *slot = S::from_f64(value);
    value
}

fn descend<T: Number>((value, dither): (&mut T, u16), by: f64) {
    *value = T::rounded(value.to_f64() - by, dither);
}
