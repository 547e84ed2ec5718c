//! One server's rows of one table. No I/O: every request is checked whole, and then applied.

use std::{ops::Range, sync::Arc};

use super::{
    apply::apply,
    column::{Column, Columns},
    config::{RowFunction, ServerConfig},
    first_values,
    keys::{ABSENT, Keys},
    lookahead::Lookahead,
    memory,
    pages::Pages,
};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorMut, TensorSpec,
    budget::Budget,
    kv::{
        Init, OptimizerSettings, Rule,
        buckets::bucket,
        protocol::{Selection, check_batch},
        rule::Setting,
        spec::Definition,
    },
};

pub(crate) struct Shard {
    pub(super) settings: OptimizerSettings,
    function: Option<RowFunction>,
    /// For a keyed table, buckets.
    pub(super) rows: Range<usize>,
    /// The values, and then the optimizer's state, each with its name in a snapshot.
    columns: Vec<(&'static str, Column)>,
    keys: Option<Keys>,
}

/// The rows of a pull that has been checked. It is good while the shard does not change.
pub(super) struct Located {
    selection: Selection,
    /// The reply's.
    pub(super) spec: TensorSpec,
    /// For a keyed table, the slot of each id.
    slots: Vec<usize>,
}

impl Located {
    pub(super) fn has_absent_rows(&self) -> bool {
        self.slots.contains(&ABSENT)
    }
}

impl Shard {
    /// A keyed table takes from `memory` as it grows.
    pub(crate) fn new(
        definition: &Definition,
        rows: Range<usize>,
        init: Init,
        config: &ServerConfig,
        memory: &Arc<Budget>,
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
        let mut shard = Self {
            settings: definition.settings(),
            function,
            rows: rows.clone(),
            columns: Vec::new(),
            keys: None,
        };
        if let Some(init) = &definition.keyed {
            shard.keys = Some(Keys::new(definition, init.clone(), memory.force(0))?);
            let paged = |(name, spec)| (name, Column::Paged(Pages::new(spec)));
            shard.columns.extend(plan.into_iter().map(paged));
            return Ok(shard);
        }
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
            init => {
                let width = values.spec().row_bytes();
                for (place, id) in rows.enumerate() {
                    let store = |offset, piece: &[u8]| values.store(place * width + offset, piece);
                    first_values::make(&init, definition.dtype, id as i64, width, store);
                }
            }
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

    /// Fails unless the table is keyed.
    pub(super) fn keys(&self) -> Result<&Keys> {
        self.keys.as_ref().ok_or_else(|| Error::invalid("the table is not keyed"))
    }

    pub(super) fn keys_mut(&mut self) -> Option<(&mut Keys, &mut Columns)> {
        Some((self.keys.as_mut()?, &mut self.columns))
    }

    /// The rows of `selection`. It changes nothing.
    #[cfg(feature = "fuzzing")]
    pub(crate) fn peek(&self, selection: Selection) -> Result<Tensor> {
        self.gather(&self.locate(selection)?)
    }

    /// Finds the rows of `selection`, if they all belong here and may leave at once.
    pub(super) fn locate(&self, selection: Selection) -> Result<Located> {
        let mut located = self.check_pull(selection)?;
        if let (Some(keys), Selection::Ids(ids)) = (&self.keys, &located.selection) {
            located.slots = keys.find(ids.as_slice()?);
        }
        Ok(located)
    }

    /// Counts the rows that were found as used.
    pub(super) fn note_use(&self, located: &Located) {
        if let Some(keys) = &self.keys {
            keys.note_use(&located.slots);
        }
    }

    /// What making rows may cost beyond the rows themselves, as a number of bytes.
    pub(super) fn search_cost(&self) -> usize {
        self.keys.as_ref().map_or(0, Keys::search_cost)
    }

    /// As [`locate`](Self::locate), but a keyed table makes those that are absent, and uses them all.
    pub(super) fn locate_or_make(&mut self, selection: Selection) -> Result<Located> {
        let mut located = self.check_pull(selection)?;
        if let (Some(keys), Selection::Ids(ids)) = (&mut self.keys, &located.selection) {
            located.slots = keys.use_for_pull(ids.as_slice()?, &mut self.columns);
        }
        Ok(located)
    }

    pub(super) fn gather(&self, located: &Located) -> Result<Tensor> {
        let mut rows = TensorMut::to_overwrite(located.spec.clone())?;
        self.gather_part(located, 0..located.selection.len(), rows.bytes_mut());
        Ok(rows.freeze())
    }

    /// Copies the rows at `places` in `located` to `out`.
    pub(super) fn gather_part(&self, located: &Located, places: Range<usize>, out: &mut [u8]) {
        let (values, first) = (self.values(), self.rows.start);
        let width = values.spec().row_bytes();
        let ids = match &located.selection {
            Selection::Ids(ids) => ids.as_slice::<i64>().expect("the ids have been checked"),
            Selection::Range(rows) => {
                return values.load((rows.start - first + places.start) * width, out);
            }
        };
        let Some(keys) = &self.keys else {
            return values.gather_into(ids[places].iter().map(|&id| id as usize - first), out);
        };
        let slots = &located.slots[places.clone()];
        let mut ahead = Lookahead::new(slots.iter().copied().filter(|&slot| slot != ABSENT), width);
        for ((&id, &slot), row) in ids[places].iter().zip(slots).zip(out.chunks_exact_mut(width)) {
            if slot == ABSENT {
                keys.first_values(id, row);
            } else {
                ahead.step(|slot| values.row(slot, width));
                values.load_row(slot, row);
            }
        }
    }

    /// Applies all of a push or, after an error, none.
    pub(crate) fn push(&mut self, ids: &Tensor, pushed: &Tensor) -> Result<()> {
        let ids = self.check_ids(ids)?;
        self.values().spec().check_rows(ids.len(), pushed)?;
        let Self { settings, function, rows, columns, keys } = self;
        match keys {
            Some(keys) => {
                let slots = keys.use_for_push(ids, columns)?;
                apply(settings, function.as_ref(), columns, ids, slots.iter().copied(), pushed)
            }
            None => {
                let places = ids.iter().map(|&id| id as usize - rows.start);
                apply(settings, function.as_ref(), columns, ids, places, pushed)
            }
        }
    }

    pub(crate) fn change(&mut self, setting: Setting) -> Result<()> {
        self.settings = self.settings.with(setting, self.values().spec().dtype())?;
        Ok(())
    }

    fn check_pull(&self, selection: Selection) -> Result<Located> {
        let spec = self.values().spec();
        check_batch(spec, selection.len())?;
        match &selection {
            Selection::Ids(ids) => self.check_ids(ids).map(drop)?,
            Selection::Range(_) if self.keys.is_some() => {
                return Err(Error::invalid("a keyed table has no ranges of rows"));
            }
            Selection::Range(Range { start, end })
                if self.rows.start <= *start && start <= end && *end <= self.rows.end => {}
            Selection::Range(rows) => return Err(self.foreign(format!("rows {rows:?} are"))),
        }
        Ok(Located { spec: spec.with_rows(selection.len())?, selection, slots: Vec::new() })
    }

    /// `ids`, once all are known to belong here.
    fn check_ids<'a>(&self, ids: &'a Tensor) -> Result<&'a [i64]> {
        let ids = ids.as_slice::<i64>()?;
        let is_dense_row = |id: i64| usize::try_from(id).is_ok_and(|row| self.rows.contains(&row));
        let stray = match self.keys {
            Some(_) => ids.iter().find(|&&id| !self.rows.contains(&bucket(id))),
            None => ids.iter().find(|&&id| !is_dense_row(id)),
        };
        stray.map_or(Ok(ids), |id| Err(self.foreign(format!("id {id} is"))))
    }

    fn foreign(&self, what: String) -> Error {
        let unit = if self.keys.is_some() { "buckets" } else { "rows" };
        Error::invalid(format!("{what} not among this server's {unit}, {:?}", self.rows))
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        let columns: Vec<_> = self.columns.drain(..).map(|(_, column)| column).collect();
        let dense_bytes = columns.iter().map(|column| column.spec().byte_len() as u64).sum();
        let bytes = self.keys.as_ref().map_or(dense_bytes, Keys::bytes);
        memory::free(columns, self.keys.take().map(Keys::into_garbage), bytes);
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
            let (config, memory) = (ServerConfig::new(1), Budget::new(u64::MAX));
            let shard = Shard::new(&definition, rows, init, &config, &memory).unwrap();
            let Column::Private(values) = shard.values() else { panic!("it is not shared") };
            assert_eq!(values.bytes().as_ptr() == address, adopts);
        }
    }
}
