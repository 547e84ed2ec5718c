//! Text with one edge on each line.

use super::{
    doubts::Shape,
    fields::{Fields, Separator},
    header::{Layout, Preamble},
    id::node,
    lines::Lines,
};
use crate::{
    Error, Result,
    graph::edge_list::{edges::Edges, options::EdgeListOptions},
};

/// What the first edge's line sets for all the others.
struct Table {
    layout: Layout,
    first_line: usize,
    width: usize,
}

pub(super) fn read(
    lines: &mut Lines,
    options: &EdgeListOptions,
    edges: &mut Edges,
) -> Result<String> {
    let (preamble, fields) = Preamble::read(lines)?;
    let Some(mut fields) = fields else {
        preamble.check_no_edges(options)?;
        return Ok("text without edges".to_owned());
    };
    if preamble.says_bipartite && options.columns.is_none() {
        return Err(Error::invalid(
            "it says that it is bipartite, so its two columns number different nodes; renumber one of \
             them, or set EdgeListOptions::columns to 0,1 to take the ids as they are",
        ));
    }
    let first_line = lines.current().map_or(0, |line| line.number);
    fields.split_record(lines)?;
    let first = lines.current().expect("the preamble ended at a line");
    preamble.check_titles(&fields, options)?;
    let table = Table {
        layout: preamble.layout(first.text, &fields, options)?,
        first_line,
        width: fields.len(),
    };

    let mut shape = Shape::new(first_line, &fields, preamble.describes(&fields)?);
    while let Some(number) = lines.skip_comments()?.map(|line| line.number) {
        fields.split_record(lines)?;
        let kind = table.layout.type_column.and_then(|column| fields.get(column));
        let undirected = preamble.says_undirected
            || kind.is_some_and(|kind| kind.eq_ignore_ascii_case("undirected"));
        let added = table.edge(&fields, edges.len()).and_then(|edge| edges.push(edge, undirected));
        added.map_err(|error| error.context(format!("line {number}")))?;
        if !table.layout.is_picked {
            shape.add(&fields);
        }
        lines.advance()?;
    }
    if !table.layout.is_picked {
        shape.check(edges, options)?;
    }
    let [source, destination] = table.layout.ends;
    Ok(format!(
        "text parted by {}, from line {}, with sources and destinations in columns {source} and {destination}",
        fields.separator().name(),
        table.first_line
    ))
}

impl Table {
    /// The edge in `fields`, which has `before` edges before it.
    fn edge(&self, fields: &Fields, before: usize) -> Result<[i64; 2]> {
        let Self { width, first_line, .. } = *self;
        let [source, destination] = self.layout.ends.map(|column| fields.get(column));
        let filled = fields.filled();
        // Between spaces, a missing field would move the others over.
        let is_ragged =
            filled > width || (fields.separator() == Separator::Spaces && filled < width);
        let edge = match source.zip(destination) {
            Some((source, destination)) if !is_ragged => {
                node(source).and_then(|source| Ok([source, node(destination)?]))
            }
            None if before == 0 => {
                return Err(Error::invalid(format!(
                    "it has only {width} columns, which count from 0"
                )));
            }
            _ => Err(Error::invalid(format!(
                "expected {width} columns parted by {}, as on line {first_line}, but found {filled}",
                fields.separator().name()
            ))),
        };
        // A first line that is no edge shows in itself, or in how the second differs from it.
        edge.map_err(|error| match before {
            0 => error.note(&format!(
                "set EdgeListOptions::columns if the ids are in other columns, or EdgeListOptions::skip_lines to \
                 {first_line} if the edges start after this line"
            )),
            1 if is_ragged => error.note(&format!("if line {first_line} is no edge, set EdgeListOptions::skip_lines to {first_line}")),
            _ => error,
        })
    }
}
