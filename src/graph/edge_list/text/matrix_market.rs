//! Matrix Market's coordinate format (NIST IR 5935). The entry in row `i` and column `j` is an edge
//! from node `i - 1` to node `j - 1`, whatever its value.

use super::{
    fields::{Fields, Separator},
    id::id,
    lines::{Line, Lines, excerpt},
};
use crate::{
    Error, Result,
    graph::edge_list::{edges::Edges, options::EdgeListOptions},
};

/// The words after `%%MatrixMarket` in lower case, if `line` is such a banner. Some collections
/// write it with one percent sign.
pub(super) fn banner(line: Line) -> Option<String> {
    let text: String = line.text.trim_start_matches(['%', ' ']).chars().take(200).collect();
    let words = text.to_lowercase().strip_prefix("matrixmarket")?.to_owned();
    line.is_comment.then_some(words)
}

pub(super) fn read(
    banner: &str,
    lines: &mut Lines,
    options: &EdgeListOptions,
    edges: &mut Edges,
) -> Result<String> {
    let is_symmetric = match banner.split_whitespace().collect::<Vec<_>>()[..] {
        ["matrix", "coordinate", _, "general"] => false,
        ["matrix", "coordinate", _, "symmetric" | "skew-symmetric" | "hermitian"] => true,
        _ => {
            return Err(Error::invalid(format!(
                "its Matrix Market banner says {:?}, where edges need one such as \"matrix coordinate pattern general\"",
                banner.trim()
            )));
        }
    };
    let stated = options.numbered_columns()?;
    if options.row_per_end || stated.is_some_and(|ends| ends != [0, 1] && ends != [1, 0]) {
        return Err(Error::invalid(
            "it is Matrix Market, which has an edge in columns 0 and 1 of each line",
        ));
    }

    let mut fields = Fields::new(Separator::Spaces);
    let line = lines
        .skip_comments()?
        .ok_or_else(|| Error::invalid("it ends before Matrix Market's line of sizes"))?;
    fields.split(line.text)?;
    let [Some(rows), Some(columns), Some(entries), None] =
        [0, 1, 2, 3].map(|at| fields.get(at).and_then(id))
    else {
        let text = format!(
            "expected Matrix Market's rows, columns and entries, but found {:?}",
            excerpt(line.text)
        );
        return Err(line.blame(Error::invalid(text)));
    };
    if rows != columns && stated.is_none() {
        return Err(line.blame(Error::invalid(format!(
            "the Matrix Market matrix is {rows} by {columns}, so its rows and columns number different nodes; \
             set EdgeListOptions::columns to 0,1 to take them for the same"
        ))));
    }
    edges.declare_nodes(rows.max(columns) as usize);
    lines.advance()?;

    while let Some(line) = lines.skip_comments()? {
        fields.split(line.text)?;
        let index =
            |at, size| fields.get(at).and_then(id).filter(|index| (1..=size).contains(index));
        let Some((row, column)) = index(0, rows).zip(index(1, columns)) else {
            return Err(line.blame(Error::invalid(format!(
                "expected a Matrix Market entry, with a row from 1 to {rows} and a column from 1 to {columns}, but found {:?}",
                excerpt(line.text)
            ))));
        };
        let edge = stated.unwrap_or([0, 1]).map(|end| [row - 1, column - 1][end]);
        edges.push(edge, is_symmetric).map_err(|error| line.blame(error))?;
        lines.advance()?;
    }
    if edges.len() as i64 != entries {
        let found = edges.len();
        return Err(Error::invalid(format!(
            "its Matrix Market sizes promise {entries} entries, but it has {found}"
        )));
    }
    Ok("Matrix Market, with 1 taken off each id".to_owned())
}
