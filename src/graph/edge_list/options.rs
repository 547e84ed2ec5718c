//! What a caller may state about an edge list.

use crate::{Error, Result};

/// What a file does not say for itself, for [`EdgeList::read`](super::EdgeList::read). A stated
/// option is never second-guessed.
///
/// ```
/// use tensorduct::graph::EdgeListOptions;
///
/// // A line of counts, and then lines of `source relation destination`.
/// let options = EdgeListOptions::new().skip_lines(1).columns(0, 2);
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct EdgeListOptions {
    pub(super) nodes: Option<usize>,
    pub(super) columns: Option<Columns>,
    pub(super) skip_lines: Option<usize>,
    pub(super) row_per_end: bool,
    pub(super) undirected: Option<bool>,
}

/// The columns of the source and the destination.
#[derive(Debug, Clone)]
pub(super) enum Columns {
    Numbered([usize; 2]),
    Named([String; 2]),
}

impl EdgeListOptions {
    /// States nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of nodes, so that nodes past the largest id are kept. A larger id is refused.
    pub fn nodes(mut self, count: usize) -> Self {
        self.nodes = Some(count);
        self
    }

    /// Picks the columns of the source and the destination, counted from 0. With
    /// [`row_per_end`](Self::row_per_end), it picks rows.
    pub fn columns(mut self, source: usize, destination: usize) -> Self {
        self.columns = Some(Columns::Numbered([source, destination]));
        self
    }

    /// Picks the columns of the source and the destination by their names in the header, in any case.
    pub fn named_columns(
        mut self,
        source: impl Into<String>,
        destination: impl Into<String>,
    ) -> Self {
        self.columns = Some(Columns::Named([source.into(), destination.into()]));
        self
    }

    /// Ignores the first `count` lines of a text file, blank or not. A count of 0 says that a first
    /// line which looks like counts of nodes and edges is an edge.
    pub fn skip_lines(mut self, count: usize) -> Self {
        self.skip_lines = Some(count);
        self
    }

    /// Says that one row holds all the sources and the next all the destinations, as PyG's
    /// `edge_index` does.
    pub fn row_per_end(mut self, row_per_end: bool) -> Self {
        self.row_per_end = row_per_end;
        self
    }

    /// If true, adds the reverse of each edge whose reverse is not listed. If false, adds none, even
    /// if the file says that it is undirected.
    pub fn undirected(mut self, undirected: bool) -> Self {
        self.undirected = Some(undirected);
        self
    }

    /// The stated columns, for a file that has no names for them.
    pub(super) fn numbered_columns(&self) -> Result<Option<[usize; 2]>> {
        match &self.columns {
            None => Ok(None),
            Some(Columns::Numbered(columns)) => distinct(*columns).map(Some),
            Some(Columns::Named(_)) => Err(Error::invalid(
                "it has no header that names columns; set EdgeListOptions::columns to their numbers, from 0",
            )),
        }
    }
}

pub(super) fn distinct(columns: [usize; 2]) -> Result<[usize; 2]> {
    if columns[0] == columns[1] {
        return Err(Error::invalid("EdgeListOptions::columns gives the same column twice"));
    }
    Ok(columns)
}
