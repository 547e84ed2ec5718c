//! Files that parse as one edge on each line, but have the shape of something else.
//!
//! Nothing here changes how a file is read. Each check only refuses, and names the option that
//! settles the doubt in either direction.

use super::{
    fields::Fields,
    id::{id, is_id},
};
use crate::{
    Error, Result,
    graph::edge_list::{edges::Edges, options::EdgeListOptions},
};

/// What was seen of a file whose first two columns were taken for the ends.
pub(super) struct Shape {
    first_line: usize,
    width: usize,
    /// Whether a header gives each column a name that means something.
    is_described: bool,
    /// Whether the first line is 0, 1, 2 and so on, as pandas heads columns that have no names.
    first_counts_columns: bool,
    /// The first line's third field, if that is an id.
    first_third: Option<i64>,
    lines: usize,
    /// How many lines have an id in their third column.
    lines_with_third: usize,
    /// How many of the first two lines are full of ids.
    full_lines: usize,
}

impl Shape {
    pub(super) fn new(first_line: usize, first: &Fields, is_described: bool) -> Self {
        let first_third = first.get(2).and_then(id);
        Self {
            first_line,
            width: first.filled(),
            is_described,
            first_counts_columns: (0..).zip(first.iter()).all(|(at, field)| id(field) == Some(at)),
            first_third,
            lines: 0,
            lines_with_third: 0,
            full_lines: 0,
        }
    }

    pub(super) fn add(&mut self, fields: &Fields) {
        if self.lines < 2
            && fields.filled() == self.width
            && fields.iter().take(self.width).all(is_id)
        {
            self.full_lines += 1;
        }
        self.lines += 1;
        self.lines_with_third += usize::from(fields.get(2).is_some_and(is_id));
    }

    pub(super) fn check(&self, edges: &Edges, options: &EdgeListOptions) -> Result<()> {
        let Self { first_line, width, lines, is_described, .. } = *self;
        let as_edges = "EdgeListOptions::columns to 0,1 if each line is an edge";
        let has_index = self.first_column_counts(edges);
        let doubt = if !is_described && self.may_have_row_per_end() {
            let index = if has_index {
                "; the first column also counts the lines, as an index would"
            } else {
                ""
            };
            format!(
                "it has {lines} lines of {width} numbers; set EdgeListOptions::row_per_end if one line holds the \
                 sources and the next the destinations, or {as_edges}{index}"
            )
        } else if !is_described && self.may_be_matrix(edges) {
            format!(
                "it looks like an adjacency matrix, and not a list of edges; list the edges, or set {as_edges}"
            )
        } else if has_index {
            "the first column counts the lines, so it may not be the sources; set EdgeListOptions::columns to 1,2 \
             if it is an index, or to 0,1 if it is not"
                .to_owned()
        } else if !is_described && options.skip_lines.is_none() && self.may_start_with_counts(edges)
        {
            format!(
                "line {first_line} may be the counts of nodes and edges; set EdgeListOptions::skip_lines to \
                 {first_line} if it is, or to 0 if it is an edge"
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid(doubt))
    }

    /// Two rows of ids, or a few long rows such as sources, destinations and weights.
    fn may_have_row_per_end(&self) -> bool {
        let is_wide = (self.lines == 2 && self.width > 2) || (self.width > 4 && self.lines <= 3);
        let is_dataframe = self.first_counts_columns && self.width > 3 && self.lines == 3;
        (is_wide || is_dataframe) && self.full_lines == self.lines.min(2)
    }

    fn may_be_matrix(&self, edges: &Edges) -> bool {
        let mut ids = edges.sources().iter().chain(edges.destinations());
        self.width > 2 && self.width == self.lines && self.full_lines == 2 && ids.all(|&id| id <= 1)
    }

    /// Whether the first column is a dataframe's index, from 0 or 1, with two more of ids after it.
    fn first_column_counts(&self, edges: &Edges) -> bool {
        let sources = edges.sources();
        self.lines > 1
            && self.lines_with_third == self.lines
            && sources[0] <= 1
            && sources.windows(2).all(|pair| pair[0] + 1 == pair[1])
    }

    /// Whether the first line counts the lines after it, and has room for all their ids.
    fn may_start_with_counts(&self, edges: &Edges) -> bool {
        let rest = self.lines as i64 - 1;
        let (Some((&a, sources)), Some((&b, destinations))) =
            (edges.sources().split_first(), edges.destinations().split_first())
        else {
            return false;
        };
        let ids = sources.iter().chain(destinations);
        let (Some(&least), Some(&greatest)) = (ids.clone().min(), ids.max()) else { return false };
        // Where no id is 0, they may count from 1.
        let fewest_nodes = if least == 0 { greatest + 1 } else { greatest };
        match (self.width, self.first_third) {
            // With a single line after it, too many true edge lists would pass for this.
            (2, _) if rest < 2 => false,
            (2, _) => {
                // Each undirected edge may be listed both ways.
                (b == rest && a >= fewest_nodes)
                    || (b.checked_mul(2) == Some(rest)
                        && (fewest_nodes..=greatest + 1).contains(&a)
                        && is_symmetric(sources, destinations))
                    || (a == rest && (fewest_nodes..=greatest + 1).contains(&b))
            }
            // Rows, columns and entries, as in Matrix Market without its banner.
            (3, Some(entries)) => {
                entries == rest
                    && a.max(b) >= fewest_nodes
                    && (a == b || self.lines_with_third == 1)
            }
            _ => false,
        }
    }
}

/// Whether each node is a source as often as a destination, by sums that need no memory.
fn is_symmetric(sources: &[i64], destinations: &[i64]) -> bool {
    let sum =
        |ids: &[i64]| ids.iter().fold(0_i64, |sum, &id| sum.wrapping_add(id.wrapping_mul(id)));
    sum(sources) == sum(destinations)
}
