//! What each rule does with the rows of a push that has been checked.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{bytes_of, pod_read_unaligned};

use super::{
    column::{Column, Columns},
    config::RowFunction,
    lookahead::Lookahead,
    optimizer::{self, Distinct},
    update_counts::UpdateCounts,
};
use crate::{
    Error, ErrorKind, Result, Tensor,
    kv::{
        OptimizerSettings, Rule,
        number::{Number, with_number},
    },
};

/// Applies all of `pushed` or, after an error, none. `rows` are the places of `ids` in `columns`.
pub(super) fn apply(
    settings: &OptimizerSettings,
    function: Option<&RowFunction>,
    columns: &mut Columns,
    ids: &[i64],
    rows: impl Iterator<Item = usize> + Clone,
    pushed: &Tensor,
) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let (dtype, bytes, width) = (pushed.dtype(), pushed.as_bytes()?, pushed.spec().row_bytes());
    let (columns, mut counts) = UpdateCounts::split_from(columns);
    match (&settings.rule, &mut columns[0].1, function) {
        (Rule::Add, values, _) if counts.are_kept() => {
            with_number!(dtype, T => add_halves::<T>(values, &mut counts, rows.zip(ids), pushed.as_slice()?));
        }
        (Rule::Assign, values, _) => values.scatter(rows, bytes),
        (Rule::Add, Column::Shared(values), _) => {
            rows.zip(bytes.chunks_exact(width))
                .try_for_each(|(row, bytes)| values.add(row * width, bytes))?;
        }
        (Rule::Add, values, _) => {
            with_number!(dtype, T => add::<T>(values, rows, pushed.as_slice()?));
        }
        (_, values, Some(function)) => {
            let distinct = Distinct::of(rows, ids);
            let mut staged = values.gather(distinct.rows.iter().copied())?;
            let call = || {
                for (place, update) in distinct.places.iter().zip(bytes.chunks_exact(width)) {
                    function(&mut staged.bytes_mut()[place * width..][..width], update);
                }
            };
            catch_unwind(AssertUnwindSafe(call))
                .map_err(|_| Error::new(ErrorKind::Aborted, "the table's function panicked"))?;
            values.scatter(distinct.rows.into_iter(), staged.bytes());
        }
        _ => {
            let distinct = Distinct::of(rows, ids);
            with_number!(dtype, T => optimizer::step::<T>(settings, columns, &mut counts, &distinct, pushed.as_slice()?))?;
        }
    }
    Ok(())
}

/// Adds to a table of half precision, rounding so that small additions are not lost.
fn add_halves<'a, T: Number>(
    values: &mut Column,
    counts: &mut UpdateCounts<'_>,
    rows_and_ids: impl Iterator<Item = (usize, &'a i64)>,
    pushed: &[T],
) {
    let len = values.spec().row_bytes() / size_of::<T>();
    let sum = |old: T, (new, dither): (&T, u16)| T::rounded(old.to_f64() + new.to_f64(), dither);
    for ((row, &id), update) in rows_and_ids.zip(pushed.chunks_exact(len)) {
        let updates = update.iter().zip(counts.next_update(row, id));
        let Column::Shared(shared) = values else {
            for (old, update) in values.row_mut::<T>(row, len).iter_mut().zip(updates) {
                *old = sum(*old, update);
            }
            continue;
        };
        // Each element changes as one step, even for other processes.
        for (element, update) in (row * len..).zip(updates) {
            shared.update_u16(element * size_of::<T>(), |bits| {
                pod_read_unaligned(bytes_of(&sum(pod_read_unaligned(bytes_of(&bits)), update)))
            });
        }
    }
}

fn add<T: Number>(values: &mut Column, rows: impl Iterator<Item = usize> + Clone, pushed: &[T]) {
    let width = values.spec().row_bytes();
    let mut ahead = Lookahead::new(rows.clone(), width);
    for (row, update) in rows.zip(pushed.chunks_exact(width / size_of::<T>())) {
        ahead.step(|row| values.row(row, width));
        for (old, new) in values.row_mut::<T>(row, update.len()).iter_mut().zip(update) {
            *old = old.plus(*new);
        }
    }
}
