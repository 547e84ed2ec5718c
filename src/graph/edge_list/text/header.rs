//! What stands before the first edge, and what it says about the columns.

use super::{
    fields::{Fields, Separator},
    id::{id, is_id, is_numeric},
    lines::{Line, Lines, excerpt},
};
use crate::{
    Error, Result,
    graph::edge_list::options::{Columns, EdgeListOptions, distinct},
    text,
};

/// What a header calls the two ends, without case, punctuation, and `node` or `id` around it. The
/// surest come first: `start` and `end` may also be times.
const END_NAMES: [&[&str]; 2] = [
    &["src", "source", "from", "u", "origin", "start"],
    &["dst", "dest", "destination", "target", "tgt", "to", "v", "end"],
];

/// What knowledge graphs call the two ends of a triple.
const TRIPLE_NAMES: [[&str; 2]; 5] =
    [["head", "tail"], ["headentity", "tailentity"], ["subject", "object"], ["h", "t"], ["s", "o"]];

/// What a header calls a column that holds no node.
const OTHER_NAMES: &[&str] = &[
    "cost",
    "count",
    "date",
    "distance",
    "edge",
    "edgetype",
    "etype",
    "index",
    "label",
    "predicate",
    "rating",
    "rel",
    "relation",
    "relationship",
    "relationtype",
    "reltype",
    "score",
    "time",
    "timestamp",
    "type",
    "value",
    "weight",
    "year",
];

/// What a header calls the counts of nodes and edges.
const COUNT_NAMES: &[&str] =
    &["arcs", "edges", "m", "n", "nodes", "num_edges", "num_nodes", "vertices"];

/// More lines of words than this before the first edge are data that we cannot read.
const MAX_TITLES: usize = 1000;

/// No header is this long, and a line is cut here so that keeping it costs little.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// The lines before the first edge.
#[derive(Default)]
pub(super) struct Preamble {
    /// Those that are not comments, with their numbers. The last is the header.
    titles: Vec<(usize, String)>,
    /// NumPy and SNAP write the header as a comment.
    last_comment: Option<(usize, String)>,
    pub(super) says_undirected: bool,
    pub(super) says_bipartite: bool,
}

/// Which columns hold what.
pub(super) struct Layout {
    /// The source's and the destination's.
    pub(super) ends: [usize; 2],
    /// False if neither an option nor the header picked `ends`, so they are the first two.
    pub(super) is_picked: bool,
    /// Gephi's `Type`, which says of each edge whether it is undirected.
    pub(super) type_column: Option<usize>,
}

impl Preamble {
    /// Reads up to the first line that holds two ids, and returns that line's fields.
    pub(super) fn read(lines: &mut Lines) -> Result<(Self, Option<Fields>)> {
        let mut preamble = Self::default();
        while let Some(line) = lines.current() {
            if let Some(fields) = preamble.split_as_edge(line)? {
                return Ok((preamble, Some(fields)));
            }
            preamble.add(line)?;
            lines.advance()?;
        }
        Ok((preamble, None))
    }

    /// Whether a header gives each column of the edge `first` a name that means something. R's `V1`,
    /// `V2` and `V3` do not, and `nodes edges` heads only a line of counts.
    pub(super) fn describes(&self, first: &Fields) -> Result<bool> {
        let Some((_, header)) = self.titles.last() else { return Ok(false) };
        let names = names(header, first.separator())?;
        let is_numbered = |name: &String| name.ends_with(|c: char| c.is_ascii_digit());
        let is_count = |name: &String| COUNT_NAMES.contains(&&*name.to_lowercase());
        Ok(names.len() == first.len()
            && !(names.len() > 2 && names.iter().all(is_numbered))
            && !names.iter().take(2).all(is_count))
    }

    fn has_header(&self) -> bool {
        !self.titles.is_empty()
    }

    fn add(&mut self, line: Line) -> Result<()> {
        let end =
            line.text.char_indices().nth(MAX_KEPT_BYTES).map_or(line.text.len(), |(at, _)| at);
        let kept = (line.number, line.text[..end].to_owned());
        if line.is_comment {
            let words = excerpt(line.text).trim().to_lowercase();
            // KONECT's first line is its format and its kind of weights. SNAP's is a sentence.
            let is_first = self.last_comment.is_none() && self.titles.is_empty();
            let konect = words
                .split_whitespace()
                .next()
                .filter(|_| is_first && words.split_whitespace().count() <= 2);
            self.says_undirected |= konect == Some("sym")
                || words == "undirected"
                || words.starts_with("undirected graph");
            self.says_bipartite |= konect == Some("bip");
            self.last_comment = Some(kept);
        } else if self.titles.len() < MAX_TITLES {
            self.titles.push(kept);
        } else {
            return Err(as_line(&self.titles[1]).not_an_edge());
        }
        Ok(())
    }

    /// The fields of `line`, if some separator shows two ids in it.
    fn split_as_edge(&self, line: Line) -> Result<Option<Fields>> {
        if line.is_comment || !line.text.contains(|c: char| c.is_ascii_digit()) {
            return Ok(None);
        }
        // Tabs that align columns, rather than part them, come in runs.
        let is_aligned =
            line.text.trim_end().split('\t').take(2).any(|field| field.trim().is_empty());
        let mut best: Option<((bool, bool), Fields)> = None;
        for separator in Separator::ALL {
            if !separator.is_in(line.text) || (separator == Separator::Tab && is_aligned) {
                continue;
            }
            let mut fields = Fields::new(separator);
            fields.split(line.text)?;
            if fields.iter().filter(|field| is_id(field)).nth(1).is_none()
                || (!self.has_header() && is_pandas_header(&fields))
            {
                continue;
            }
            // A date has spaces between numbers and a list has commas, so two separators may show
            // ids. The one that the header has wins, and then the one that puts the ids first.
            let header =
                self.titles.last().map(|(_, header)| names(header, separator)).transpose()?;
            let fits_header = header.is_some_and(|names| names.len() == fields.len());
            let merit = (fits_header, fields.iter().take(2).all(is_id));
            if best.as_ref().is_none_or(|(best, _)| merit > *best) {
                best = Some((merit, fields));
            }
        }
        Ok(best.map(|(_, fields)| fields))
    }

    /// An edge with a slip in it must not pass for a title or a header, and vanish.
    pub(super) fn check_titles(&self, first: &Fields, options: &EdgeListOptions) -> Result<()> {
        let mut fields = Fields::new(first.separator());
        for (index, title) in self.titles.iter().enumerate().rev() {
            fields.split(&title.1)?;
            let is_header = index + 1 == self.titles.len();
            let is_named = is_header
                && (matches!(options.columns, Some(Columns::Named(_)))
                    || is_pandas_header(&fields));
            let is_as_wide = fields.iter().filter(|field| !field.is_empty()).count() == first.len();
            if (!is_named && fields.iter().any(is_numeric)) || (!is_header && is_as_wide) {
                return Err(as_line(title).not_an_edge());
            }
        }
        Ok(())
    }

    /// A file without edges must show that this is meant, by a header or a number of nodes.
    pub(super) fn check_no_edges(&self, options: &EdgeListOptions) -> Result<()> {
        let is_header = |(_, text): &(usize, String)| {
            let names_ends = |separator| {
                names(text, separator).is_ok_and(|names| has_both(find_ends(&names, options)))
            };
            Separator::ALL.into_iter().any(names_ends)
        };
        if let Some(title) = self.titles.iter().find(|title| !is_header(title)) {
            return Err(as_line(title).not_an_edge());
        }
        if options.nodes.is_none() && !self.has_header() && !self.last_comment.iter().any(is_header)
        {
            return Err(Error::invalid("it lists no edges; write one on each line, such as 0,1"));
        }
        Ok(())
    }

    /// Finds the columns of a file whose first edge has the text `line` and the fields `first`.
    pub(super) fn layout(
        &self,
        line: &str,
        first: &Fields,
        options: &EdgeListOptions,
    ) -> Result<Layout> {
        let Some(header) = self.titles.last().or(self.last_comment.as_ref()) else {
            let stated = options.numbered_columns()?;
            return Ok(Layout {
                ends: stated.unwrap_or([0, 1]),
                is_picked: stated.is_some(),
                type_column: None,
            });
        };
        // A header in a comment does not always have the edges' separator.
        let mut names = names(&header.1, first.separator())?;
        for separator in Separator::ALL {
            let other = self::names(&header.1, separator)?;
            if !has_both(find_ends(&names, options)) && has_both(find_ends(&other, options)) {
                names = other;
            }
        }
        // R leaves its column of row names out of the header.
        let has_row_names =
            names.len() + 1 == first.len() && line.starts_with('"') && first.get(0) == Some("1");
        if has_row_names && self.has_header() {
            names.insert(0, String::new());
        }
        let is_whole = names.len() == first.len();
        // Gephi leaves out the empty columns at the end of a line.
        let covers_line = is_whole || (self.has_header() && names.len() > first.len());
        let type_column =
            names.iter().position(|name| plain(name) == "type").filter(|_| covers_line);
        let picked = match (&options.columns, find_ends(&names, options)) {
            (Some(Columns::Numbered(ends)), _) => Some(*ends),
            (_, [Some(source), Some(destination)]) if is_whole => Some([source, destination]),
            (Some(Columns::Named([source, destination])), _) => {
                let names = text::list(names.iter().map(|name| format!("{:?}", excerpt(name))));
                return Err(as_line(header).blame(Error::invalid(format!(
                    "expected a header of {} columns with {source:?} and {destination:?}, but found {names}",
                    first.len()
                ))));
            }
            (None, found) if self.allows_first_two(&names, found, first.len()) => None,
            (None, _) => {
                return Err(as_line(header).blame(Error::invalid(
                    "the header does not say which columns to read; set EdgeListOptions::columns, or name \
                     each column, two of them src and dst",
                )));
            }
        };
        Ok(Layout {
            ends: distinct(picked.unwrap_or([0, 1]))?,
            is_picked: picked.is_some(),
            type_column,
        })
    }

    /// Whether `names`, among which the ends were `found`, leave the first two of `width` columns
    /// as the ends.
    fn allows_first_two(&self, names: &[String], found: [Option<usize>; 2], width: usize) -> bool {
        let is_sentence = !self.has_header() && (!has_both(found) || names.len() > width);
        // pandas leaves its index unnamed.
        let has_index = names.len() > 2 && names[0].is_empty();
        let is_other = |name: &String| OTHER_NAMES.contains(&&*plain(name));
        let starts_with_other =
            width > 2 && names.len() == width && names[..2].iter().any(is_other);
        let agrees = matches!(found, [None | Some(0), None | Some(1)]);
        is_sentence || (agrees && !has_index && !starts_with_other)
    }
}

/// Which end a row is, if `label` is a name for one.
pub(super) fn end_named(label: &str) -> Option<usize> {
    END_NAMES.iter().position(|names| names.contains(&&*plain(label)))
}

/// pandas leaves its index unnamed, and heads columns that have no names with 0, 1 and so on.
fn is_pandas_header(fields: &Fields) -> bool {
    let counts = (0..).zip(fields.iter().skip(1)).all(|(place, name)| id(name) == Some(place));
    fields.len() > 2 && fields.get(0) == Some("") && counts
}

fn as_line((number, text): &(usize, String)) -> Line<'_> {
    Line { number: *number, text, is_comment: false }
}

fn names(header: &str, separator: Separator) -> Result<Vec<String>> {
    let mut fields = Fields::new(separator);
    fields.split(header)?;
    // Such as the arrow in `source -> target`.
    let is_name = |name: &&str| name.is_empty() || name.contains(char::is_alphanumeric);
    Ok(fields.iter().filter(is_name).map(str::to_owned).collect())
}

/// Where the source and the destination are among a header's `names`.
fn find_ends(names: &[String], options: &EdgeListOptions) -> [Option<usize>; 2] {
    if let Some(Columns::Named(wanted)) = &options.columns {
        return wanted.each_ref().map(|wanted| {
            let exact = names.iter().position(|name| name == wanted);
            exact.or_else(|| {
                names.iter().position(|name| name.to_lowercase() == wanted.to_lowercase())
            })
        });
    }
    let plain_names: Vec<_> = names.iter().map(|name| plain(name)).collect();
    let position = |known: &str| plain_names.iter().position(|name| name == known);
    let ends = END_NAMES.map(|known| known.iter().find_map(|known| position(known)));
    // As the first two columns, a head and a tail keep their order: an arc runs from its tail.
    let is_triple =
        |ends: &[Option<usize>; 2]| has_both(*ends) && ends.iter().any(|&end| end > Some(1));
    let triple = TRIPLE_NAMES.iter().map(|known| known.map(position)).find(is_triple);
    triple.filter(|_| ends == [None, None]).unwrap_or(ends)
}

fn has_both(ends: [Option<usize>; 2]) -> bool {
    !ends.contains(&None)
}

fn plain(name: &str) -> String {
    let name = name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    name.trim_end_matches("id").trim_end_matches("node").trim_start_matches("node").to_owned()
}
