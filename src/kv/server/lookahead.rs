//! Fetches a table's coming rows while the work on earlier ones goes on.
//!
//! Rows lie scattered in memory, so each would otherwise wait for its own cache misses.

use crate::prefetch::{lines_fetched, prefetch};

/// About as many cache lines as a core can wait for at once.
const LINES_AHEAD: usize = 64;

pub(super) struct Lookahead<I> {
    rows: I,
    /// How many rows the next step fetches: several at first, and then one.
    due: usize,
}

impl<I: Iterator<Item = usize>> Lookahead<I> {
    pub(super) fn new(rows: I, width: usize) -> Self {
        Self { rows, due: LINES_AHEAD / lines_fetched(width) }
    }

    /// Called before the work on each row. `bytes_of` gives a row's memory, if it can be fetched.
    #[inline]
    pub(super) fn step<'a>(&mut self, bytes_of: impl Fn(usize) -> Option<&'a [u8]>) {
        let due = std::mem::replace(&mut self.due, 1);
        self.rows.by_ref().take(due).filter_map(bytes_of).for_each(prefetch);
    }
}
