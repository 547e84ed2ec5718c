//! The rows of a keyed table: finding them, making them, and reusing those that have expired.
//!
//! A *slot* is a row's place in the shard's columns. Slots are handed out from 0 and leave no gaps.
//! A row that has expired counts as absent at once, and keeps its slot until another needs it.

mod index;
mod part;
mod usage;

use std::ops::Range;

use bytemuck::{bytes_of, pod_read_unaligned};
pub(super) use index::ABSENT;
use index::{BYTES_FOR_AN_ID, IDS_AHEAD, Index};
use rustc_hash::FxHashSet;
use usage::Usage;

use super::{
    column::{Column, Columns},
    first_values, memory,
    pages::Pages,
};
use crate::{
    DType, Error, ErrorKind, Result, TensorSpec,
    budget::Share,
    kv::{Init, spec::Definition},
};

/// So many slots are looked at for each new row before the table grows. It then stops growing by
/// the time that one slot in this many has expired.
const SLOTS_SEARCHED: usize = 8;

pub(super) struct Keys {
    name: String,
    dtype: DType,
    init: Init,
    index: Index,
    /// The id in each slot.
    ids: Pages,
    len: usize,
    max_rows: Option<u64>,
    usage: Option<Usage>,
    /// The slot at which the search for expired rows goes on.
    cursor: usize,
    /// Once the table has been full, no row expires before this time.
    next_expiry: Option<i64>,
    /// What a row takes in all, and how many rows `memory` covers.
    row_bytes: u64,
    paid_for: usize,
    memory: Share,
}

/// Finding.
impl Keys {
    /// For the keyed table `definition`, whose rows are to be counted in `memory`.
    pub(super) fn new(definition: &Definition, init: Init, memory: Share) -> Result<Self> {
        let saved = definition.saved_columns(1)?;
        let sizes = saved.iter().map(|(_, spec)| spec.byte_len() as u64);
        Ok(Self {
            name: definition.name.clone(),
            dtype: definition.dtype,
            init,
            index: Index::new()?,
            ids: Pages::new(TensorSpec::new(DType::I64, &[0])?),
            len: 0,
            max_rows: definition.max_rows_per_server,
            usage: definition.expiry.map(Usage::new),
            cursor: 0,
            next_expiry: None,
            row_bytes: sizes.fold(BYTES_FOR_AN_ID as u64, u64::saturating_add),
            paid_for: 0,
            memory,
        })
    }

    /// The slot of each of `ids`, or [`ABSENT`].
    pub(super) fn find(&self, ids: &[i64]) -> Vec<usize> {
        self.find_at(ids, self.now())
    }

    /// Writes what the row `id` would start with.
    pub(super) fn first_values(&self, id: i64, row: &mut [u8]) {
        first_values::fill(&self.init, self.dtype, id, row);
    }

    /// How many slots there are.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> u64 {
        self.paid_for as u64 * self.row_bytes
    }

    /// The present time, in the unit of the expiry.
    pub(super) fn now(&self) -> i64 {
        self.usage.as_ref().map_or(0, Usage::now)
    }

    /// Those of `slots` whose rows have not expired at `now`.
    pub(super) fn live(&self, slots: Range<usize>, now: i64) -> impl Iterator<Item = usize> {
        slots.filter(move |&slot| !self.has_expired(slot, now))
    }

    pub(super) fn id(&self, slot: usize) -> i64 {
        pod_read_unaligned(self.ids.row(slot))
    }

    /// How long before `now` the row in `slot` was used.
    pub(super) fn idle(&self, slot: usize, now: i64) -> i64 {
        self.usage.as_ref().map_or(0, |usage| usage.idle(slot, now))
    }

    fn find_at(&self, ids: &[i64], now: i64) -> Vec<usize> {
        let mut slots = self.index.find(ids);
        if self.usage.is_some() {
            for slot in &mut slots {
                if *slot != ABSENT && self.has_expired(*slot, now) {
                    *slot = ABSENT;
                }
            }
        }
        slots
    }

    #[inline]
    fn has_expired(&self, slot: usize, now: i64) -> bool {
        self.usage.as_ref().is_some_and(|usage| usage.expires_at(slot) <= now)
    }
}

/// Using.
impl Keys {
    /// The slot of each of `ids`, after making the rows that are absent. If they do not all fit,
    /// none is made.
    pub(super) fn use_for_push(
        &mut self,
        ids: &[i64],
        columns: &mut Columns,
    ) -> Result<Vec<usize>> {
        let now = self.now();
        let mut slots = self.find_at(ids, now);
        let made = self.make_absent(ids, &mut slots, columns, now);
        // A push that is refused counts too, or a full table would never see a row expire.
        if let Some(usage) = &mut self.usage {
            usage.count_step();
        }
        self.note_use(&slots);
        let remedy = "for more room, save it and restore it on more servers";
        made.map_err(|error| error.context(format!("table {:?} is full", self.name)).note(remedy))?;
        Ok(slots)
    }

    /// The same, but if the absent rows do not all fit they stay [`ABSENT`]. A reader then gets the
    /// same values as if they had been made.
    pub(super) fn use_for_pull(&mut self, ids: &[i64], columns: &mut Columns) -> Vec<usize> {
        let now = self.now();
        let mut slots = self.find_at(ids, now);
        if let Err(error) = self.make_absent(ids, &mut slots, columns, now) {
            tracing::debug!(table = self.name, %error, "a pull made no rows");
        }
        self.note_use(&slots);
        slots
    }

    /// How many bytes making a row may have to read, in the search for one that has expired.
    pub(super) fn search_cost(&self) -> usize {
        if self.next_expiry.is_some() { self.len * size_of::<i64>() } else { 0 }
    }

    /// The rows in `slots`, of which some may be absent, are used now.
    pub(super) fn note_use(&self, slots: &[usize]) {
        if let Some(usage) = &self.usage {
            let now = usage.now();
            for &slot in slots.iter().filter(|&&slot| slot != ABSENT) {
                usage.note_use(slot, now);
            }
        }
    }

    /// Makes a row for each of `ids` whose slot is absent, or for none of them.
    fn make_absent(
        &mut self,
        ids: &[i64],
        slots: &mut [usize],
        columns: &mut Columns,
        now: i64,
    ) -> Result<()> {
        let mut absent = FxHashSet::default();
        let wanted =
            ids.iter().zip(&*slots).filter(|&(&id, &slot)| slot == ABSENT && absent.insert(id));
        let wanted = Vec::from_iter(wanted.map(|(&id, _)| id));
        if wanted.is_empty() {
            return Ok(());
        }
        // An id whose row has expired gets its own slot again.
        let mut returning = Vec::new();
        let mut new = Vec::new();
        for (&id, slot) in wanted.iter().zip(self.index.find(&wanted)) {
            match slot {
                ABSENT => new.push(id),
                slot => returning.push(slot),
            }
        }
        let mut reused = self.expired(new.len(), new.len() * SLOTS_SEARCHED, &absent, now);
        if self.grow_within_limit(new.len() - reused.len(), columns).is_err() {
            // The table is full, so the calls that follow may search all of it too.
            if self.usage.is_some() {
                self.next_expiry.get_or_insert(i64::MIN);
            }
            reused = self.expired(new.len(), self.len, &absent, now);
            if reused.len() < new.len() {
                self.find_next_expiry(now);
            }
            self.grow_within_limit(new.len() - reused.len(), columns)?;
        }
        self.index.reserve(&new)?;

        // Nothing fails from here on.
        for (place, &id) in new.iter().enumerate() {
            self.index.fetch(new.get(place + IDS_AHEAD));
            let slot = match reused.get(place) {
                Some(&slot) => {
                    self.index.remove(self.id(slot));
                    slot
                }
                None => {
                    self.len += 1;
                    self.len - 1
                }
            };
            self.assign(id, slot);
            self.start_row(slot, columns);
        }
        for slot in returning {
            self.start_row(slot, columns);
        }
        slots.copy_from_slice(&self.index.find(ids));
        Ok(())
    }

    /// Up to `wanted` slots whose rows have expired and whose ids are not in `spared`, from among
    /// the next `searched`.
    fn expired(
        &mut self,
        wanted: usize,
        searched: usize,
        spared: &FxHashSet<i64>,
        now: i64,
    ) -> Vec<usize> {
        let mut found = Vec::new();
        if self.usage.is_none() || self.next_expiry.is_some_and(|next| now < next) {
            return found;
        }
        for _ in 0..searched.min(self.len) {
            if found.len() == wanted {
                break;
            }
            let slot = if self.cursor < self.len { self.cursor } else { 0 };
            if self.has_expired(slot, now) && !spared.contains(&self.id(slot)) {
                found.push(slot);
            }
            self.cursor = slot + 1;
        }
        found
    }

    /// Spares a full table from searching all of its slots in vain at every call.
    fn find_next_expiry(&mut self, now: i64) {
        if let Some(usage) = &self.usage
            && self.next_expiry.is_none_or(|next| next <= now)
        {
            self.next_expiry = (0..self.len).map(|slot| usage.expires_at(slot)).min();
        }
    }

    fn grow_within_limit(&mut self, more: usize, columns: &mut Columns) -> Result<()> {
        match self.max_rows {
            Some(most) if more > 0 && (self.len + more) as u64 > most => {
                let rows = self.len + more;
                let text = format!("it needs {rows} rows here, and may have {most} on a server");
                Err(Error::new(ErrorKind::TooLarge, text))
            }
            _ => self.grow(more, columns),
        }
    }

    /// Makes room for `more` slots.
    fn grow(&mut self, more: usize, columns: &mut Columns) -> Result<()> {
        let rows = self.len + more;
        if u32::try_from(rows).is_err() {
            let text = format!("it needs {rows} rows here, and a server holds {}", u32::MAX);
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        if rows > self.paid_for {
            let bytes = self.row_bytes.saturating_mul((rows - self.paid_for) as u64);
            memory::check_growth(self.bytes(), self.bytes().saturating_add(bytes))?;
            self.memory.try_grow(bytes).map_err(|used| {
                let limit = self.memory.limit();
                let text = format!(
                    "it needs {bytes} more bytes here, and {used} of the memory limit of {limit} are in use"
                );
                Error::new(ErrorKind::TooLarge, text)
            })?;
            self.paid_for = rows;
        }
        self.ids.reserve(rows)?;
        if let Some(usage) = &mut self.usage {
            usage.reserve(rows);
        }
        columns.iter_mut().try_for_each(|(_, column)| pages(column).reserve(rows))
    }

    /// Returns false if the id had a slot already.
    fn assign(&mut self, id: i64, slot: usize) -> bool {
        self.ids.row_mut(slot).copy_from_slice(bytes_of(&id));
        self.index.insert(id, slot)
    }

    /// Gives the row in `slot` its first values, and an optimizer's first state.
    fn start_row(&self, slot: usize, columns: &mut Columns) {
        let ((_, values), state) = columns.split_first_mut().expect("a shard has values");
        self.first_values(self.id(slot), pages(values).row_mut(slot));
        for (_, column) in state {
            pages(column).row_mut(slot).fill(0);
        }
    }
}

/// Restoring.
impl Keys {
    /// Gives each of `ids` the next slot, with a row of zeros. The limit of rows does not hold, since
    /// fewer servers may restore a table than saved it.
    pub(super) fn append(&mut self, ids: &[i64], columns: &mut Columns) -> Result<()> {
        let grown = self.grow(ids.len(), columns).and_then(|()| self.index.reserve(ids));
        grown.map_err(|error| error.context(format!("table {:?}", self.name)))?;
        for (place, &id) in ids.iter().enumerate() {
            self.index.fetch(ids.get(place + IDS_AHEAD));
            self.len += 1;
            if !self.assign(id, self.len - 1) {
                return Err(Error::invalid(format!("it is damaged: it has the id {id} twice")));
            }
        }
        Ok(())
    }

    /// Says how long the row in `slot` will have been idle when the table is served.
    pub(super) fn set_idle(&mut self, slot: usize, idle: i64) {
        if let Some(usage) = &mut self.usage {
            usage.note_use(slot, idle.saturating_neg());
        }
    }

    /// The table is served from now on.
    pub(super) fn start_clock(&mut self) {
        if let Some(usage) = &mut self.usage {
            usage.restart();
        }
    }

    /// Gives back its share of the memory limit, and returns what takes long to free.
    pub(super) fn into_garbage(self) -> impl Send + 'static {
        (self.index, self.ids, self.usage)
    }
}

fn pages(column: &mut Column) -> &mut Pages {
    match column {
        Column::Paged(pages) => pages,
        _ => unreachable!("a keyed table's columns are paged"),
    }
}
