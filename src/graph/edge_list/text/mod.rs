//! Edge lists in text. The first line that holds two ids begins the edges, and what stands before it
//! is titles, comments and a header.

mod doubts;
mod fields;
mod header;
mod id;
mod lines;
mod matrix_market;
mod rows;
mod table;

use std::io::Read;

use self::lines::Lines;
use super::{edges::Edges, options::EdgeListOptions};
use crate::Result;

/// Reads all of `input`, and says how.
pub(super) fn read(
    input: impl Read,
    options: &EdgeListOptions,
    edges: &mut Edges,
) -> Result<String> {
    let mut lines = Lines::new(input, options.skip_lines.unwrap_or(0))?;
    if let Some(banner) = lines.current().and_then(matrix_market::banner) {
        matrix_market::read(&banner, &mut lines, options, edges)
    } else if options.row_per_end {
        rows::read(&mut lines, options, edges)
    } else {
        table::read(&mut lines, options, edges)
    }
}
