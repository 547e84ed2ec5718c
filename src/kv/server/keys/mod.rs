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
    /// No row expires before this time.
    next_expiry: i64,
    /// If so, any call that makes a row may search all of the slots.
    has_been_full: bool,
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
            next_expiry: i64::MIN,
            has_been_full: false,
            row_bytes: sizes.fold(BYTES_FOR_AN_ID as u64, u64::saturating_add),
            paid_for: 0,
            memory,
        })
    }

    /// The slot of each of `ids`, or [`ABSENT`].
    pub(super) fn find(&self, ids: &[i64]) -> Vec<usize> {
        let mut slots = self.index.find(ids);
        self.hide_expired(&mut slots, self.now());
        slots
    }

    /// Writes what the row `id` would start with.
    pub(super) fn first_values(&self, id: i64, row: &mut [u8]) {
        first_values::fill(&self.init, self.dtype, id, row);
    }

    /// How many slots there are.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// How many rows have not expired.
    pub(super) fn num_rows(&self) -> usize {
        if self.usage.is_some() { self.live(0..self.len, self.now()).count() } else { self.len }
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

    fn hide_expired(&self, slots: &mut [usize], now: i64) {
        if self.usage.is_some() {
            for slot in slots {
                if *slot != ABSENT && self.has_expired(*slot, now) {
                    *slot = ABSENT;
                }
            }
        }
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
        let mut slots = self.index.find(ids);
        let made = self.make_absent(ids, &mut slots, columns);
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
        let mut slots = self.index.find(ids);
        if let Err(error) = self.make_absent(ids, &mut slots, columns) {
            tracing::debug!(table = self.name, %error, "a pull made no rows");
        }
        self.note_use(&slots);
        slots
    }

    /// How many bytes making a row may have to read, in the search for one that has expired.
    pub(super) fn search_cost(&self) -> usize {
        if self.has_been_full && self.usage.is_some() { self.len * size_of::<i64>() } else { 0 }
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

    /// Makes a row for each of `ids` that has none, or for none of them. `slots` are those of the
    /// index, and become those of the rows that there are now.
    fn make_absent(
        &mut self,
        ids: &[i64],
        slots: &mut [usize],
        columns: &mut Columns,
    ) -> Result<()> {
        let now = self.now();
        let (mut absent, mut new, mut returning) = (FxHashSet::default(), Vec::new(), Vec::new());
        for (&id, &slot) in ids.iter().zip(&*slots) {
            if slot == ABSENT {
                new.extend(absent.insert(id).then_some(id));
            } else if self.has_expired(slot, now) && absent.insert(id) {
                // An id whose row has expired gets its own slot again.
                returning.push(slot);
            }
        }
        if absent.is_empty() {
            return Ok(());
        }
        let room = self.make_room(&new, &absent, columns, now);
        let reused = room.inspect_err(|_| self.hide_expired(slots, now))?;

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

    /// Makes room for the ids `new`. Returns the slots of expired rows that the first of them are
    /// to take, none of which belongs to an id in `spared`.
    fn make_room(
        &mut self,
        new: &[i64],
        spared: &FxHashSet<i64>,
        columns: &mut Columns,
        now: i64,
    ) -> Result<Vec<usize>> {
        let mut reused = self.expired(new.len(), new.len() * SLOTS_SEARCHED, spared, now);
        if self.grow_within_limit(new.len() - reused.len(), columns).is_err() {
            self.has_been_full = true;
            reused = self.expired(new.len(), self.len, spared, now);
            if reused.len() < new.len() {
                self.find_next_expiry(now);
            }
            self.grow_within_limit(new.len() - reused.len(), columns)?;
        }
        self.index.reserve(new)?;
        Ok(reused)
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
        if self.usage.is_none() || now < self.next_expiry {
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
            && self.next_expiry <= now
        {
            let times = (0..self.len).map(|slot| usage.expires_at(slot));
            self.next_expiry = times.min().unwrap_or(i64::MIN);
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

    /// Gives the row in `slot` its first values, and an optimizer's first state. Even zeros are
    /// written, so that the host counts their memory when the table next asks to grow.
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
