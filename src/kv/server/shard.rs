//! One server's rows of one table. No I/O: every request is checked whole, and then applied.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::{cast_slice, cast_slice_mut};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

use super::{
    column::{Column, Rounding},
    config::{RowFunction, ServerConfig},
    lookahead::Lookahead,
    memory,
    optimizer::{self, Distinct},
};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorMut, TensorSpec,
    kv::{
        Init, Rule,
        number::{Number, with_number},
        protocol::{Selection, check_batch},
        spec::Definition,
    },
};

pub(crate) struct Shard {
    rule: Rule,
    function: Option<RowFunction>,
    pub(super) rows: Range<usize>,
    /// The values, and then the optimizer's state, each with its name in a snapshot.
    columns: Vec<(&'static str, Column)>,
}

impl Shard {
    pub(crate) fn new(
        definition: &Definition,
        rows: Range<usize>,
        init: Init,
        config: &ServerConfig,
    ) -> Result<Self> {
        let plan = definition.columns(&rows)?;
        init.check(&plan[0].1)?;
        let function = match &definition.rule {
            Rule::Function(name) => {
                Some(config.functions.get(&(name.clone(), definition.dtype)).cloned().ok_or_else(
                    || {
                        let text =
                            format!("the server has no function {name:?} for {}", definition.dtype);
                        Error::new(ErrorKind::NotFound, text)
                    },
                )?)
            }
            _ => None,
        };
        // A tensor that nothing else holds becomes the table, unless it is a part of a larger one,
        // all of which it would keep.
        let (adopted, init) = match init {
            Init::Tensor(tensor) if !definition.shared && tensor.spans_its_memory() => {
                match tensor.try_into_mut() {
                    Ok(owned) => (Some(owned), Init::Zeros),
                    Err(tensor) => (None, Init::Tensor(tensor)),
                }
            }
            init => (None, init),
        };
        let mut shard = Self {
            rule: definition.rule.clone(),
            function,
            rows: rows.clone(),
            columns: Vec::new(),
        };
        let is_adopted = adopted.is_some();
        if let Some(tensor) = adopted {
            shard.columns.push((plan[0].0, Column::Private(tensor)));
        }
        for (name, spec) in plan.into_iter().skip(shard.columns.len()) {
            let shared = definition.shared && shard.columns.is_empty();
            shard.columns.push((name, Column::zeros(spec, shared)?));
        }
        let fresh = shard.columns.iter_mut().skip(usize::from(is_adopted));
        memory::claim(fresh.filter_map(|(_, column)| column.private_bytes()).collect())?;

        let values = &mut shard.columns[0].1;
        match init {
            Init::Zeros => {}
            Init::Tensor(tensor) => values.store(0, tensor.as_bytes()?),
            init => with_number!(definition.dtype, T => fill::<T>(values, rows, &init)),
        }
        Ok(shard)
    }

    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|(known, _)| *known == name).map(|(_, column)| column)
    }

    pub(super) fn column_mut(&mut self, name: &str) -> Option<&mut Column> {
        self.columns.iter_mut().find(|(known, _)| *known == name).map(|(_, column)| column)
    }

    pub(super) fn values(&self) -> &Column {
        &self.columns[0].1
    }

    pub(crate) fn pull(&self, selection: &Selection) -> Result<Tensor> {
        let mut rows = TensorMut::to_overwrite(self.check_pull(selection)?)?;
        self.pull_part(selection, 0..selection.len(), rows.bytes_mut());
        Ok(rows.freeze())
    }

    /// The spec of the rows of `selection`, if they are all here and may leave at once.
    pub(super) fn check_pull(&self, selection: &Selection) -> Result<TensorSpec> {
        let spec = self.values().spec();
        check_batch(spec, selection.len())?;
        match selection {
            Selection::Ids(ids) => self.local(ids).map(drop)?,
            Selection::Range(Range { start, end })
                if self.rows.start <= *start && start <= end && *end <= self.rows.end => {}
            Selection::Range(rows) => return Err(self.foreign(format!("rows {rows:?} are"))),
        }
        spec.with_rows(selection.len())
    }

    /// Copies the rows at `places` in `selection`, which has been checked, to `out`.
    pub(super) fn pull_part(&self, selection: &Selection, places: Range<usize>, out: &mut [u8]) {
        let (values, first) = (self.values(), self.rows.start);
        match selection {
            Selection::Ids(ids) => {
                let ids = &ids.as_slice::<i64>().expect("the ids have been checked")[places];
                values.gather_into(ids.iter().map(|&id| id as usize - first), out);
            }
            Selection::Range(rows) => {
                values.load((rows.start - first + places.start) * values.spec().row_bytes(), out);
            }
        }
    }

    /// Applies all of a push or, after an error, none.
    pub(crate) fn push(&mut self, ids: &Tensor, pushed: &Tensor) -> Result<()> {
        let rows = self.local(ids)?;
        self.values().spec().check_rows(rows.len(), pushed)?;
        if rows.len() == 0 {
            return Ok(());
        }
        let (dtype, bytes, width) = (pushed.dtype(), pushed.as_bytes()?, pushed.spec().row_bytes());
        let (columns, mut rounding) = Rounding::split_from(&mut self.columns, self.rows.start);
        match (&self.rule, &mut columns[0].1, &self.function) {
            (Rule::Add, values, _) if rounding.is_needed() => {
                with_number!(dtype, T => add_halves::<T>(values, &mut rounding, rows, pushed.as_slice()?));
            }
            (Rule::Assign, values, _) => values.scatter(rows, bytes),
            (Rule::Add, Column::Private(values), _) => {
                with_number!(dtype, T => add::<T>(values.as_mut_slice()?, rows, pushed.as_slice()?, width / dtype.size()));
            }
            (Rule::Add, Column::Shared(values), _) => {
                rows.zip(bytes.chunks_exact(width))
                    .try_for_each(|(row, bytes)| values.add(row * width, bytes))?;
            }
            (_, values, Some(function)) => {
                let distinct = Distinct::of(rows);
                let mut staged = values.gather(distinct.rows.iter().copied())?;
                let apply = || {
                    for (slot, update) in distinct.slots.iter().zip(bytes.chunks_exact(width)) {
                        function(&mut staged.bytes_mut()[slot * width..][..width], update);
                    }
                };
                catch_unwind(AssertUnwindSafe(apply))
                    .map_err(|_| Error::new(ErrorKind::Aborted, "the table's function panicked"))?;
                values.scatter(distinct.rows.into_iter(), staged.bytes());
            }
            (rule, ..) => {
                with_number!(dtype, T => optimizer::step::<T>(rule, columns, &mut rounding, &Distinct::of(rows), pushed.as_slice()?))?;
            }
        }
        Ok(())
    }

    /// The place of each of `ids` in this shard, once all are known to be here.
    fn local<'a>(
        &self,
        ids: &'a Tensor,
    ) -> Result<impl ExactSizeIterator<Item = usize> + Clone + use<'a>> {
        let (ids, first) = (ids.as_slice::<i64>()?, self.rows.start);
        match ids.iter().find(|&&id| !usize::try_from(id).is_ok_and(|row| self.rows.contains(&row)))
        {
            Some(id) => Err(self.foreign(format!("id {id} is"))),
            None => Ok(ids.iter().map(move |&id| id as usize - first)),
        }
    }

    fn foreign(&self, what: String) -> Error {
        Error::invalid(format!("{what} not among this server's rows, {:?}", self.rows))
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        memory::free(self.columns.drain(..).map(|(_, column)| column).collect());
    }
}

/// Adds to a table of half precision, rounding so that small additions are not lost.
fn add_halves<T: Number>(
    values: &mut Column,
    rounding: &mut Rounding<'_>,
    rows: impl Iterator<Item = usize>,
    pushed: &[T],
) {
    let row_bytes = values.spec().row_bytes();
    for (row, update) in rows.zip(pushed.chunks_exact(row_bytes / size_of::<T>())) {
        let updates = update.iter().zip(rounding.next_update(row));
        for (offset, (new, dither)) in (row * row_bytes..).step_by(size_of::<T>()).zip(updates) {
            values.update_half(offset, |old: T| T::rounded(old.to_f64() + new.to_f64(), dither));
        }
    }
}

fn add<T: Number>(
    values: &mut [T],
    rows: impl Iterator<Item = usize> + Clone,
    pushed: &[T],
    width: usize,
) {
    let mut ahead = Lookahead::new(rows.clone(), width * size_of::<T>());
    for (row, update) in rows.zip(pushed.chunks_exact(width)) {
        ahead.step(cast_slice(values));
        values[row * width..][..width]
            .iter_mut()
            .zip(update)
            .for_each(|(old, new)| *old = old.plus(*new));
    }
}

/// Each row has a generator of its own, so its values do not depend on which shard it is in.
fn fill<T: Number>(values: &mut Column, rows: Range<usize>, init: &Init) {
    let width = values.spec().row_bytes();
    let mut block = [T::zeroed(); 256];
    for (place, row) in rows.enumerate() {
        let generator = |seed: u64| {
            Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_mul(0xd6e8_feb8_6659_fd93) ^ row as u64)
        };
        let mut rng = match *init {
            Init::Uniform { seed, .. } | Init::Normal { seed, .. } => generator(seed),
            _ => generator(0),
        };
        for offset in (0..width).step_by(size_of_val(&block)) {
            let len = (width - offset).min(size_of_val(&block));
            let part: &mut [T] = cast_slice_mut(&mut cast_slice_mut::<T, u8>(&mut block)[..len]);
            part.fill_with(|| {
                T::from_f64(match *init {
                    Init::Constant(value) => value,
                    Init::Uniform { low, high, .. } => low + (high - low) * rng.random::<f64>(),
                    Init::Normal { mean, std, .. } => {
                        mean + std * rng.sample::<f64, _>(StandardNormal)
                    }
                    Init::Zeros | Init::Tensor(_) => 0.0,
                })
            });
            values.store(place * width + offset, cast_slice(part));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kv::TableSpec;

    #[test]
    fn a_whole_tensor_becomes_the_table_and_a_part_of_one_does_not_keep_the_rest() {
        for (rows, adopts) in [(0..800, true), (0..100, false)] {
            let whole = Tensor::from(vec![7_u8; 800]);
            let address = whole.as_bytes().unwrap().as_ptr();
            let definition = TableSpec::new("t", whole.dtype(), &[800]).definition;
            let init = Init::Tensor(whole.rows(rows.clone()).unwrap());
            drop(whole);
            let shard = Shard::new(&definition, rows, init, &ServerConfig::new(1)).unwrap();
            let Column::Private(values) = shard.values() else { panic!("it is not shared") };
            assert_eq!(values.bytes().as_ptr() == address, adopts);
        }
    }
}
