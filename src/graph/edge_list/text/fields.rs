//! Splitting a line into its fields.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::{
    id::is_id,
    lines::{Lines, Next},
};
use crate::{
    Error, Result,
    graph::edge_list::edges::{push, reserve},
};

/// The most lines that one quoted field may span. It keeps a stray quote from swallowing a file.
const MAX_JOINED_LINES: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Separator {
    Semicolon,
    /// Single tabs. A line without any is split as by `Spaces`.
    Tab,
    Comma,
    Bar,
    /// Runs of white space.
    Spaces,
}

/// The fields of the line that was split last.
pub(super) struct Fields {
    separator: Separator,
    reader: Reader,
    /// The line with all its white space made the separator, where that was needed.
    evened: Vec<u8>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The last line whose quote was taken for a stray one.
    stray_quote: Option<usize>,
}

impl Separator {
    /// Those that a field is least likely to hold come first.
    pub(super) const ALL: [Self; 5] =
        [Self::Semicolon, Self::Tab, Self::Comma, Self::Bar, Self::Spaces];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Semicolon => "semicolons",
            Self::Tab => "tabs",
            Self::Comma => "commas",
            Self::Bar => "bars",
            Self::Spaces => "spaces",
        }
    }

    pub(super) fn is_in(self, line: &str) -> bool {
        self == Self::Spaces || line.as_bytes().contains(&self.byte())
    }

    fn byte(self) -> u8 {
        match self {
            Self::Semicolon => b';',
            Self::Tab => b'\t',
            Self::Comma => b',',
            Self::Bar => b'|',
            Self::Spaces => b' ',
        }
    }
}

impl Fields {
    pub(super) fn new(separator: Separator) -> Self {
        let reader = ReaderBuilder::new().delimiter(separator.byte()).build();
        let (evened, bytes, ends) = Default::default();
        Self { separator, reader, evened, bytes, ends, stray_quote: None }
    }

    pub(super) fn separator(&self) -> Separator {
        self.separator
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    /// A field, without the spaces and quotes around it.
    pub(super) fn get(&self, index: usize) -> Option<&str> {
        let end = *self.ends.get(index)?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let field =
            std::str::from_utf8(&self.bytes[start..end]).expect("text that was cut at ASCII");
        Some(field.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\''))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// The number of fields, without any empty ones at the end.
    pub(super) fn filled(&self) -> usize {
        (0..self.len()).rfind(|&index| self.get(index) != Some("")).map_or(0, |last| last + 1)
    }

    /// Splits the current line, with those after it if a quoted field goes on there.
    ///
    /// A quote is a stray one if it opens after an edge's ids, and the next line is an edge too.
    pub(super) fn split_record(&mut self, lines: &mut Lines) -> Result<()> {
        let Some(number) = lines.current().map(|line| line.number) else { return Ok(()) };
        let mut has_joined_data = false;
        for _ in 0..MAX_JOINED_LINES {
            let text = lines.current().map_or("", |line| line.text);
            if self.split(text)? {
                return self.check_closes_no_stray_quote(text, number);
            }
            let may_be_stray = !has_joined_data && self.id_columns().is_some();
            match lines.peek()? {
                Next::End if may_be_stray => return Ok(()),
                Next::End => break,
                Next::Data(next) if self.has_ids_like_ours(next)? => {
                    if may_be_stray {
                        self.stray_quote = Some(number);
                        return Ok(());
                    }
                    break;
                }
                Next::Data(_) => has_joined_data = true,
                Next::NoData => {}
            }
            lines.join_next()?;
        }
        Err(Error::invalid(format!("line {number}: a quote opens here and is not closed")))
    }

    /// If `line` closes that quote, the file is valid CSV too, and what looked like edges was text.
    /// Files with other separators seldom quote their fields.
    fn check_closes_no_stray_quote(&self, line: &str, number: usize) -> Result<()> {
        let is_csv = matches!(self.separator, Separator::Comma | Separator::Semicolon);
        let Some(opened) = self.stray_quote.filter(|_| is_csv) else { return Ok(()) };
        let mut fields = line.split(char::from(self.separator.byte()));
        if line.matches('"').count().is_multiple_of(2) || !fields.any(|field| field.ends_with('"'))
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a quote opens on line {opened} and closes on line {number}, but the text in it looks like \
             edges; take the line breaks out of that text, or the quotes if they are strays"
        )))
    }

    /// The first two columns that hold ids.
    fn id_columns(&self) -> Option<[usize; 2]> {
        let mut columns = (0..self.len()).filter(|&column| self.get(column).is_some_and(is_id));
        Some([columns.next()?, columns.next()?])
    }

    fn has_ids_like_ours(&self, line: &str) -> Result<bool> {
        let mut other = Self::new(self.separator);
        other.split(line)?;
        Ok(self.id_columns().is_some() && other.id_columns() == self.id_columns())
    }

    /// Splits `line`. Returns false if it ends inside quotes.
    pub(super) fn split(&mut self, line: &str) -> Result<bool> {
        let delimiter = self.separator.byte();
        let in_runs =
            self.separator == Separator::Spaces || (delimiter == b'\t' && !line.contains('\t'));
        let mut line = without_remark(line, in_runs);
        if in_runs {
            line = line.trim();
        }
        let mut rest = line.as_bytes();
        if in_runs && line.contains(|c: char| c.is_whitespace() && c != char::from(delimiter)) {
            self.evened.clear();
            reserve(&mut self.evened, line.len() + 1)?;
            for word in line.split_whitespace() {
                self.evened.extend_from_slice(word.as_bytes());
                self.evened.push(delimiter);
            }
            rest = self.evened.trim_ascii_end();
        }

        self.reader.reset();
        self.ends.clear();
        self.bytes.clear();
        reserve(&mut self.bytes, rest.len() + 1)?;
        self.bytes.resize(rest.len() + 1, 0);
        let mut length = 0;
        loop {
            // People put a space before a field's opening quote, which CSV itself does not allow.
            let is_padding =
                |&byte: &u8| byte.is_ascii_whitespace() && (in_runs || byte != delimiter);
            rest = &rest[rest.iter().take_while(|byte| is_padding(byte)).count()..];
            if rest.is_empty() {
                break;
            }
            let (result, read, written) = self.reader.read_field(rest, &mut self.bytes[length..]);
            rest = &rest[read..];
            length += written;
            if matches!(result, ReadFieldResult::Field { .. }) {
                push(&mut self.ends, length)?;
            }
        }
        push(&mut self.ends, length)?;
        // A line feed ends the last field, unless that is inside quotes and takes it as text.
        let (_, _, written) = self.reader.read_field(b"\n", &mut self.bytes[length..]);
        Ok(written == 0)
    }
}

/// Cuts off a comment at the end of a line, and after spaces the attributes that NetworkX writes.
fn without_remark(line: &str, in_runs: bool) -> &str {
    let mut quoted = false;
    for (at, byte) in line.bytes().enumerate() {
        quoted ^= byte == b'"';
        let is_mark = byte == b'#' || (byte == b'{' && in_runs);
        if is_mark && !quoted && line[..at].ends_with(char::is_whitespace) {
            return &line[..at];
        }
    }
    line
}
