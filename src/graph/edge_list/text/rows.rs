//! Text with one line for each end: all the sources, and then all the destinations.

use super::{
    fields::Fields,
    header::{Preamble, end_named},
    id::{is_numeric, node},
    lines::Lines,
};
use crate::{
    Error, Result,
    graph::edge_list::{
        edges::{Edges, push},
        options::EdgeListOptions,
    },
};

/// The ids on one line.
struct Row {
    line: usize,
    /// Which end its label says that it is.
    labelled_end: Option<usize>,
    ids: Vec<i64>,
}

pub(super) fn read(
    lines: &mut Lines,
    options: &EdgeListOptions,
    edges: &mut Edges,
) -> Result<String> {
    let stated = options.numbered_columns()?;
    let wanted = stated.unwrap_or([0, 1]);
    let (preamble, fields) = Preamble::read(lines)?;
    let Some(mut fields) = fields else {
        return Err(Error::invalid(
            "no line holds two ids, as EdgeListOptions::row_per_end expects",
        ));
    };
    let mut rows = [None, None];
    let mut count = 0;
    while let Some(line) = lines.skip_comments()? {
        if let Some(end) = wanted.iter().position(|&row| row == count) {
            fields.split(line.text)?;
            rows[end] = Some(Row::parse(line.number, &fields).map_err(|error| line.blame(error))?);
        } else if stated.is_none() {
            return Err(line.blame(Error::invalid(
                "this is a third row; set EdgeListOptions::columns to the rows of the sources and the \
                 destinations, counted from 0, or EdgeListOptions::skip_lines to leave out a header",
            )));
        }
        count += 1;
        lines.advance()?;
    }
    let [Some(mut sources), Some(mut destinations)] = rows else {
        return Err(Error::invalid(format!(
            "expected rows {wanted:?}, counted from 0, but it has {count}"
        )));
    };
    if stated.is_none() && (sources.labelled_end, destinations.labelled_end) == (Some(1), Some(0)) {
        std::mem::swap(&mut sources, &mut destinations);
    }
    if sources.ids.len() != destinations.ids.len() {
        return Err(Error::invalid(format!(
            "line {} has {} sources, but line {} has {} destinations",
            sources.line,
            sources.ids.len(),
            destinations.line,
            destinations.ids.len()
        )));
    }
    for (&source, &destination) in sources.ids.iter().zip(&destinations.ids) {
        edges.push([source, destination], preamble.says_undirected)?;
    }
    Ok(format!(
        "text with the sources on line {} and the destinations on line {}",
        sources.line, destinations.line
    ))
}

impl Row {
    fn parse(line: usize, fields: &Fields) -> Result<Self> {
        let label = fields.get(0).filter(|first| !first.is_empty() && !is_numeric(first));
        let mut ids = Vec::new();
        for field in fields.iter().take(fields.filled()).skip(usize::from(label.is_some())) {
            push(&mut ids, node(field)?)?;
        }
        Ok(Self { line, labelled_end: label.and_then(end_named), ids })
    }
}
