//! Edge lists as people and their tools save them.
//!
//! The first line that holds two ids sets the separator and the number of columns, and what stands
//! before it is titles and a header. Whatever could be read in two ways is refused.

use smallvec::SmallVec;

use crate::{Error, Result, text};

/// In the order in which they are tried. A space stands for any run of white space.
const SEPARATORS: [char; 5] = [';', '\t', ',', '|', ' '];

/// What a header calls the two columns, without case, punctuation, and `node` or `id` around it.
/// The surest come first: `start` and `end` may also be times.
const NAMES: [&[&str]; 2] = [
    &["src", "source", "from", "u", "origin", "start"],
    &["dst", "dest", "destination", "target", "tgt", "to", "v", "end"],
];

type Fields<'a> = SmallVec<[&'a str; 4]>;

/// The edges of a file, all between nodes in `0..nodes`.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct EdgeList {
    pub(crate) nodes: usize,
    pub(crate) sources: Vec<i64>,
    pub(crate) destinations: Vec<i64>,
}

struct Layout {
    separator: char,
    width: usize,
    /// The columns of the source and the destination, if a header names them.
    named: Option<[usize; 2]>,
}

/// A line that is not blank.
#[derive(Clone, Copy)]
struct Line<'a> {
    number: usize,
    text: &'a str,
    comment: bool,
}

impl EdgeList {
    pub(crate) fn parse(bytes: &[u8], nodes: Option<usize>) -> Result<Self> {
        let text = text::decode(bytes)?;
        if text.starts_with("%%MatrixMarket") {
            return Err(Error::invalid(
                "this is a Matrix Market file; remove its banner and its line of sizes, and count ids from 0",
            ));
        }
        let mut lines =
            (1..).zip(text.lines().flat_map(|line| line.split('\r'))).filter_map(Line::new);
        let mut list = Self { nodes: nodes.unwrap_or(0), ..Self::default() };
        let mut preamble = Vec::new();
        let (first, separator) = loop {
            let Some(line) = lines.next() else {
                return check_no_edges(&preamble, nodes.is_some()).map(|()| list);
            };
            match line.separator() {
                Some(separator) => break (line, separator),
                None => preamble.push(line),
            }
        };
        let layout = Layout::new(&preamble, first, separator)?;
        // A first column that counts the lines may be a dataframe's index, and not the sources.
        let mut maybe_index = layout.named.is_none() && layout.width > 2;
        for line in [first].into_iter().chain(lines).filter(|line| !line.comment) {
            let fields = line.split(separator);
            let [source, destination] =
                layout.edge(&fields, nodes).map_err(|error| line.blame(error))?;
            maybe_index = maybe_index
                && fields.get(2).is_some_and(|third| id(third).is_some())
                && list.sources.last().map_or(source <= 1, |last| source - 1 == *last);
            list.nodes = list.nodes.max(source.max(destination) as usize + 1);
            list.sources.push(source);
            list.destinations.push(destination);
        }
        if maybe_index && list.sources.len() > 1 {
            return Err(Error::invalid(
                "the first column counts the lines, so it may not be the sources; add a header that names the columns src and dst",
            ));
        }
        Ok(list)
    }
}

impl Layout {
    fn new(preamble: &[Line], first: Line, separator: char) -> Result<Self> {
        let fields = first.split(separator);
        let mut titles = preamble.iter().filter(|line| !line.comment);
        let header = titles.next_back();
        // An edge with a slip in it must not pass for a title or a header, and vanish.
        let like_an_edge = |line: &&Line| {
            line.split(separator).iter().filter(|field| !field.is_empty()).count() == fields.len()
        };
        let numeric = |line: &&Line| line.split(separator).iter().any(|field| is_numeric(field));
        if let Some(line) = header
            .filter(numeric)
            .or_else(|| titles.find(|line| like_an_edge(line) || numeric(line)))
        {
            return Err(line.blame(not_an_edge(line.text)));
        }
        // numpy and SNAP write the header as a comment, not always with the edges' separator.
        let Some(line) = header.or(preamble.last()) else {
            return Ok(Self { separator, width: fields.len(), named: None });
        };
        let mut splits =
            [separator].into_iter().chain(SEPARATORS).map(|separator| line.split(separator));
        let mut names = splits
            .find(|names| !columns(names).contains(&None))
            .unwrap_or_else(|| line.split(separator));
        // Such as the arrow in `source -> target`.
        names.retain(|name| name.is_empty() || name.contains(char::is_alphanumeric));
        // pandas leaves its index unnamed.
        let has_index = names.len() > 2 && names[0].is_empty();
        let named = match (columns(&names), header) {
            ([Some(source), Some(destination)], _) if names.len() == fields.len() => {
                Some([source, destination])
            }
            // R leaves its column of row names out of the header.
            ([Some(source), Some(destination)], Some(_))
                if names.len() + 1 == fields.len()
                    && fields[0] == "1"
                    && first.text.starts_with('"') =>
            {
                Some([source + 1, destination + 1])
            }
            ([None | Some(0), None | Some(1)], _) if !has_index => None,
            // A comment that is a sentence, and no header.
            (found, None) if found.contains(&None) || names.len() > fields.len() => None,
            _ => {
                let text = "the header does not say which columns to read; name each column, two of them src and dst";
                return Err(line.blame(Error::invalid(text)));
            }
        };
        Ok(Self { separator, width: fields.len(), named })
    }

    fn edge(&self, fields: &[&str], nodes: Option<usize>) -> Result<[i64; 2]> {
        let filled = fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
        let columns = self.named.unwrap_or([0, 1]);
        if filled > self.width || fields.len() <= columns[0].max(columns[1]) {
            let (found, width, separator) = (fields.len(), self.width, self.separator);
            return Err(Error::invalid(format!(
                "expected {width} columns parted by {separator:?}, as for the first edge, but found {found}"
            )));
        }
        if self.separator == ' ' && filled < self.width {
            return Err(Error::invalid(format!(
                "expected {} columns, as for the first edge, but found {filled}; list one edge on each line",
                self.width
            )));
        }
        let node = |field: &str| match (id(field), nodes) {
            (None, _) => Err(Error::invalid(format!(
                "{:?} is not a node id; write a whole number from 0, in plain digits",
                excerpt(field)
            ))),
            (Some(id), Some(nodes)) if id as usize >= nodes => {
                Err(Error::invalid(format!("{id} is not a node, in 0..{nodes}; ids count from 0")))
            }
            (Some(id), _) => Ok(id),
        };
        Ok([node(fields[columns[0]])?, node(fields[columns[1]])?])
    }
}

impl<'a> Line<'a> {
    fn new((number, text): (usize, &'a str)) -> Option<Self> {
        // Files that were joined have a byte-order mark inside, and DOS ends one with Ctrl-Z.
        let text = text.trim_matches(['\u{feff}', '\u{1a}']);
        let comment = ["#", "%", "//"].iter().find_map(|mark| text.trim_start().strip_prefix(mark));
        // A spreadsheet's error in place of an id, such as `#N/A` or `#REF!`, is no comment.
        let is_error = |rest: &&str| {
            let cell = rest.split(SEPARATORS).next().unwrap_or_default();
            cell == "N/A"
                || (cell.ends_with(['!', '?'])
                    && !cell.contains(char::is_lowercase)
                    && cell.len() > 3)
        };
        let comment = comment.filter(|rest| !is_error(rest));
        let blank = text.chars().all(|c| c.is_whitespace() || c == '"' || SEPARATORS.contains(&c));
        // A spreadsheet names its separator on a line of its own.
        (!blank && !text.starts_with("sep=")).then_some(Self {
            number,
            text: comment.unwrap_or(text),
            comment: comment.is_some(),
        })
    }

    /// The separator with which this line holds two ids.
    fn separator(&self) -> Option<char> {
        let holds_ids = |separator: &char| {
            let fields = self.split(*separator);
            // Words around two numbers, with spaces between, are a title.
            let leads =
                *separator != ' ' || fields.first().is_some_and(|field| id(field).is_some());
            leads && fields.iter().filter_map(|field| id(field)).count() >= 2
        };
        let separator = SEPARATORS.into_iter().filter(|_| !self.comment).find(holds_ids)?;
        // Tabs that align columns, rather than part them, come in runs.
        let aligned = separator == '\t'
            && self.text.trim_end().split('\t').take(2).any(|field| field.trim().is_empty());
        Some(if aligned { ' ' } else { separator })
    }

    fn split(&self, separator: char) -> Fields<'a> {
        let spaces = separator == ' ' || separator == '\t' && !self.text.contains('\t');
        let (mut fields, mut start, mut end, mut quoted) =
            (Fields::new(), 0, self.text.len(), false);
        for (at, c) in self.text.char_indices() {
            let fresh = || self.text[..at].ends_with(char::is_whitespace);
            match c {
                '"' => quoted = !quoted,
                _ if quoted => {}
                // A comment, or the attributes that NetworkX writes.
                '#' | '{' if fresh() && (spaces || c == '#') => {
                    end = at;
                    break;
                }
                _ if c == separator || spaces && c.is_whitespace() => {
                    fields.push(&self.text[start..at]);
                    start = at + c.len_utf8();
                }
                _ => {}
            }
        }
        fields.push(&self.text[start..end]);
        fields.retain(|field| !(spaces && field.is_empty()));
        fields.iter_mut().for_each(|field| {
            *field = field.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
        });
        fields
    }

    fn blame(&self, error: Error) -> Error {
        error.context(format!("line {}", self.number))
    }
}

/// A file without edges must show that this is meant, by a header or a number of nodes.
fn check_no_edges(lines: &[Line], nodes_given: bool) -> Result<()> {
    let is_header = |line: &Line| {
        SEPARATORS.iter().any(|&separator| !columns(&line.split(separator)).contains(&None))
    };
    match lines.iter().find(|line| !line.comment && !is_header(line)) {
        Some(line) => Err(line.blame(not_an_edge(line.text))),
        None if nodes_given || lines.iter().any(is_header) => Ok(()),
        None => Err(Error::invalid("it lists no edges; write one on each line, such as 0,1")),
    }
}

/// Where the source and the destination are among a header's `names`.
fn columns(names: &[&str]) -> [Option<usize>; 2] {
    let position = |known: &&str| {
        names.iter().position(|name| {
            let name = name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            name.trim_end_matches("id").trim_end_matches("node").trim_start_matches("node")
                == *known
        })
    };
    NAMES.map(|known| known.iter().find_map(position))
}

/// A whole number from 0, also as numpy (`7.000e+00`) and pandas (`7.0`) write one.
fn id(field: &str) -> Option<i64> {
    if let Ok(id) = field.parse::<i64>() {
        return (0..i64::MAX).contains(&id).then_some(id);
    }
    let (mantissa, exponent) = field.split_once(['e', 'E']).unwrap_or((field, "0"));
    let ((whole, fraction), exponent) =
        (mantissa.split_once('.')?, exponent.parse::<usize>().ok()?);
    // `1.000` may be a thousand, and a spreadsheet's `1.2E+11` has lost digits.
    let grouped = mantissa == field && fraction.len() == 3 && whole.len() <= 3 && whole != "0";
    let (digits, rest) = fraction.split_at_checked(exponent).filter(|_| !grouped)?;
    let whole = format!("{whole}{digits}");
    let plain =
        whole.bytes().all(|byte| byte.is_ascii_digit()) && rest.bytes().all(|byte| byte == b'0');
    plain.then(|| whole.parse().ok()).flatten().filter(|&id| id < 1 << f64::MANTISSA_DIGITS)
}

fn is_numeric(field: &str) -> bool {
    field.trim_start_matches(['-', '+', '.', '(', '[']).starts_with(|c: char| c.is_ascii_digit())
}

fn not_an_edge(text: &str) -> Error {
    Error::invalid(format!(
        "{:?} is not an edge; write two whole numbers from 0, or start the line with # to skip it",
        excerpt(text)
    ))
}

fn excerpt(text: &str) -> &str {
    &text[..text.char_indices().nth(60).map_or(text.len(), |(at, _)| at)]
}
