//! The lines of a text file that are not blank, read one at a time.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result, graph::edge_list::edges::reserve, text};

/// What parts columns in any file that we read.
const SEPARATORS: [char; 5] = [';', '\t', ',', '|', ' '];

#[derive(Debug, Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) number: usize,
    /// Without the mark, for a comment.
    pub(super) text: &'a str,
    pub(super) is_comment: bool,
}

pub(super) enum Next<'a> {
    Data(&'a str),
    /// A blank line or a comment.
    NoData,
    End,
}

pub(super) struct Lines<'a> {
    input: Box<dyn BufRead + 'a>,
    text: String,
    number: usize,
    /// Where [`Line::text`] starts and ends in `text`, and whether it is a comment. `None` at the
    /// end of the file.
    current: Option<(usize, usize, bool)>,
    /// True if the last line ended in a carriage return, so a line feed may complete that ending.
    after_return: bool,
    /// The next line, if it has been looked at.
    peeked: Option<String>,
}

impl<'a> Lines<'a> {
    /// Starts at the first line that is not blank, after `skip` lines.
    pub(super) fn new(input: impl Read + 'a, skip: usize) -> Result<Self> {
        let decoder = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(input);
        let input = Box::new(BufReader::new(decoder));
        let mut lines = Self {
            input,
            text: String::new(),
            number: 0,
            current: None,
            after_return: false,
            peeked: None,
        };
        while lines.number < skip && lines.read_line(Vec::new())? {}
        lines.advance()?;
        Ok(lines)
    }

    pub(super) fn current(&self) -> Option<Line<'_>> {
        let (start, end, is_comment) = self.current?;
        Some(Line { number: self.number, text: &self.text[start..end], is_comment })
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        self.current = None;
        while self.current.is_none() {
            let mut bytes = std::mem::take(&mut self.text).into_bytes();
            bytes.clear();
            if !self.read_line(bytes)? {
                break;
            }
            self.current = classify(&self.text);
        }
        Ok(())
    }

    /// Moves on until the current line is no comment, and returns it.
    pub(super) fn skip_comments(&mut self) -> Result<Option<Line<'_>>> {
        while self.current().is_some_and(|line| line.is_comment) {
            self.advance()?;
        }
        Ok(self.current())
    }

    /// Looks at the line after this one.
    pub(super) fn peek(&mut self) -> Result<Next<'_>> {
        if self.peeked.is_none() {
            let current = std::mem::take(&mut self.text);
            let found = self.read_line(Vec::new())?;
            self.number -= usize::from(found);
            self.peeked = Some(std::mem::replace(&mut self.text, current)).filter(|_| found);
        }
        let Some(next) = &self.peeked else { return Ok(Next::End) };
        Ok(match classify(next) {
            Some((start, end, false)) => Next::Data(&next[start..end]),
            _ => Next::NoData,
        })
    }

    /// Makes the next line part of this one, after a space. False at the end of the file.
    pub(super) fn join_next(&mut self) -> Result<bool> {
        let mut bytes = std::mem::take(&mut self.text).into_bytes();
        reserve(&mut bytes, 1)?;
        bytes.push(b' ');
        let joined = self.read_line(bytes)?;
        self.current = classify(&self.text);
        Ok(joined)
    }

    /// Sets `text` to `bytes` and the next line, without its ending. False at the end of the file.
    fn read_line(&mut self, mut bytes: Vec<u8>) -> Result<bool> {
        let peeked = self.peeked.take();
        let mut found = peeked.is_some();
        if let Some(line) = &peeked {
            reserve(&mut bytes, line.len())?;
            bytes.extend_from_slice(line.as_bytes());
        }
        while peeked.is_none() {
            let buffered = self.input.fill_buf().map_err(own_error)?;
            if std::mem::take(&mut self.after_return) && buffered.first() == Some(&b'\n') {
                self.input.consume(1);
                continue;
            }
            if buffered.is_empty() {
                break;
            }
            found = true;
            let stop = buffered.iter().position(|byte| matches!(byte, b'\n' | b'\r' | 0));
            let part = &buffered[..stop.unwrap_or(buffered.len())];
            reserve(&mut bytes, part.len())?;
            bytes.extend_from_slice(part);
            let length = part.len();
            match stop.map(|at| buffered[at]) {
                None => self.input.consume(length),
                Some(0) => {
                    return Err(text::not_text()
                        .note("it is not .npy or gzip either, so unpack any other archive"));
                }
                Some(ending) => {
                    self.after_return = ending == b'\r';
                    self.input.consume(length + 1);
                    break;
                }
            }
        }
        self.text = String::from_utf8(bytes).expect("the decoder writes UTF-8, cut here at ASCII");
        self.number += usize::from(found);
        Ok(found)
    }
}

impl Line<'_> {
    pub(super) fn blame(&self, error: Error) -> Error {
        error.context(format!("line {}", self.number))
    }

    pub(super) fn not_an_edge(&self) -> Error {
        self.blame(Error::invalid(format!(
            "{:?} is not an edge, which is two whole numbers from 0; if the edges start after it, set \
             EdgeListOptions::skip_lines to {}",
            excerpt(self.text),
            self.number
        )))
    }
}

/// The start of `text`, for an error to quote.
pub(super) fn excerpt(text: &str) -> &str {
    &text[..text.char_indices().nth(60).map_or(text.len(), |(at, _)| at)]
}

/// The span of a line that counts, and whether it is a comment. `None` for a blank line.
fn classify(line: &str) -> Option<(usize, usize, bool)> {
    // Files that were joined have a byte-order mark inside, and DOS ends one with Ctrl-Z.
    let marks = ['\u{feff}', '\u{1a}'];
    let line = line.trim_end_matches(marks);
    let text = line.trim_start_matches(marks);
    let is_blank = text.chars().all(|c| c.is_whitespace() || c == '"' || SEPARATORS.contains(&c));
    // A spreadsheet names its separator on a line of its own.
    if is_blank || text.starts_with("sep=") {
        return None;
    }
    let comment = ["#", "%", "//"].iter().find_map(|mark| text.trim_start().strip_prefix(mark));
    let comment = comment.filter(|rest| !starts_with_cell_error(rest));
    Some((line.len() - comment.unwrap_or(text).len(), line.len(), comment.is_some()))
}

/// Whether what follows a `#` makes it a spreadsheet's error in place of an id, such as `#N/A` or
/// `#REF!`. Taking that for a comment would lose an edge.
fn starts_with_cell_error(rest: &str) -> bool {
    let cell = rest.split(SEPARATORS).next().unwrap_or_default();
    cell == "N/A"
        || (cell.ends_with(['!', '?']) && !cell.contains(char::is_lowercase) && cell.len() > 3)
}

/// Unwraps an error that a reader of ours had to pass as an `io::Error`.
fn own_error(error: std::io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(Error::from)
}
