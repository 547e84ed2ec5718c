//! How often each row of half precision has been updated, which decides how its next update rounds.

use super::column::{Column, Columns};
use crate::kv::{columns::ROUNDING, rounding::dithers};

/// It is empty unless the table is of half precision.
pub(super) struct UpdateCounts<'a>(Option<&'a mut Column>);

impl<'a> UpdateCounts<'a> {
    /// Takes that column off the end of `columns`, if it is there, and returns the others too.
    pub(super) fn split_from(columns: &'a mut Columns) -> (&'a mut Columns, Self) {
        let has_it = columns.last().is_some_and(|(name, _)| *name == ROUNDING);
        let (others, last) = columns.split_at_mut(columns.len() - usize::from(has_it));
        (others, Self(last.first_mut().map(|(_, column)| column)))
    }

    pub(super) fn are_kept(&self) -> bool {
        self.0.is_some()
    }

    /// Counts an update of the shard's `row`, whose id is `id`, and returns the dithers for its
    /// elements.
    #[inline]
    pub(super) fn next_update(&mut self, row: usize, id: i64) -> impl Iterator<Item = u16> + use<> {
        let count = self.0.as_mut().map_or(0, |column| {
            let count = &mut column.row_mut::<u16>(row, 1)[0];
            *count = count.wrapping_add(1);
            *count
        });
        dithers(id as u64, count)
    }
}
