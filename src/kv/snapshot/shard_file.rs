//! The safetensors file of one shard: its values and state, and whose they are.

use std::{cmp::Reverse, ops::Range, path::Path, thread};

use crc32fast::Hasher;

use super::manifest::{Format, SavedShard};
use crate::{
    Error, Result, TensorSpec,
    kv::{
        columns::{IDS, ROUNDING},
        spec::Definition,
    },
    safetensors::{Header, Metadata, Reader, Writer},
};

/// Bytes are summed and copied in blocks of this size, which stay in the cache for both. It is a
/// multiple of every element's size.
pub(in crate::kv) const BLOCK_BYTES: usize = 512 << 10;

/// A file is read in spans of this size, each of which is worth starting a thread for.
const SPAN_BYTES: usize = 16 << 20;

/// Writes a shard's columns in the order of [`columns`](Self::columns).
pub(in crate::kv) struct ShardWriter {
    writer: Writer,
    columns: Vec<(&'static str, TensorSpec)>,
    checksum: Hasher,
}

impl ShardWriter {
    /// For the shard that holds `rows`, of which a keyed table has `count`.
    pub(in crate::kv) fn create(
        path: &Path,
        format: Format,
        definition: &Definition,
        rows: &Range<usize>,
        count: usize,
    ) -> Result<Self> {
        let mut columns = definition.saved_columns(count)?;
        // Widest first, so that each is aligned in the file. A keyed table's ids stay first.
        columns.sort_by_key(|(_, spec)| Reverse(spec.dtype().size()));
        let metadata: Metadata = labels(format, definition, rows)
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value))
            .collect();
        let header = Header::new(columns.iter().cloned(), &metadata)?;
        let mut checksum = Hasher::new();
        checksum.update(header.as_bytes());
        Ok(Self { writer: Writer::create(path, &header)?, columns, checksum })
    }

    pub(in crate::kv) fn columns(&self) -> Vec<&'static str> {
        self.columns.iter().map(|(name, _)| *name).collect()
    }

    pub(in crate::kv) fn append(&mut self, block: &[u8]) -> Result<()> {
        self.checksum.update(block);
        self.writer.append(block)
    }

    /// Gives the file its name once it is on the disk, and returns its checksum.
    pub(in crate::kv) fn commit(self) -> Result<u32> {
        self.writer.commit()?;
        Ok(self.checksum.finalize())
    }
}

/// The next bytes of a file, which belong to one column.
pub(in crate::kv) struct Span<'a> {
    pub(in crate::kv) column: &'a str,
    /// Which of the column's bytes in this file they are.
    pub(in crate::kv) bytes: Range<usize>,
    file: &'a Reader,
    position: u64,
    checksum: &'a mut Hasher,
    buffer: &'a mut [u8],
}

impl<'a> Span<'a> {
    /// Reads it straight into `memory`, which is as long. A second thread takes half of a whole span.
    pub(in crate::kv) fn read_into(self, memory: &mut [u8]) -> Result<()> {
        let read = |position: u64, memory: &mut [u8]| -> Result<Hasher> {
            let mut checksum = Hasher::new();
            for (index, block) in memory.chunks_mut(BLOCK_BYTES).enumerate() {
                self.file.read_at(position + (index * BLOCK_BYTES) as u64, block)?;
                checksum.update(block);
            }
            Ok(checksum)
        };
        if memory.len() < SPAN_BYTES {
            self.checksum.combine(&read(self.position, memory)?);
            return Ok(());
        }
        let (first, second) = memory.split_at_mut(SPAN_BYTES / 2);
        let middle = self.position + first.len() as u64;
        thread::scope(|scope| {
            let helper = thread::Builder::new().spawn_scoped(scope, || read(middle, second))?;
            self.checksum.combine(&read(self.position, first)?);
            self.checksum.combine(&helper.join().expect("reading does not panic")?);
            Ok(())
        })
    }

    pub(in crate::kv) fn read(mut self) -> Result<&'a [u8]> {
        let buffer = &mut std::mem::take(&mut self.buffer)[..self.bytes.len()];
        self.read_into(buffer)?;
        Ok(buffer)
    }
}

/// Reads a whole file, and checks that it is `shard` of the table, undamaged.
///
/// `take` must read each span. Only success shows that the spans were right.
pub(in crate::kv) fn read_shard(
    path: &Path,
    format: Format,
    definition: &Definition,
    shard: &SavedShard,
    mut take: impl FnMut(Span<'_>) -> Result<()>,
) -> Result<()> {
    let file = Reader::open(path)?;
    let header = file.header();
    check_header(header, format, definition, &shard.rows)
        .map_err(|error| error.context(format!("{path:?}")))?;

    let mut checksum = Hasher::new();
    checksum.update(header.as_bytes());
    let mut entries: Vec<_> = header.entries().iter().collect();
    entries.sort_by_key(|entry| entry.range().start);
    let mut buffer = vec![0; SPAN_BYTES];
    for entry in entries {
        let len = entry.spec().byte_len();
        for offset in (0..len).step_by(SPAN_BYTES) {
            take(Span {
                column: entry.name(),
                bytes: offset..len.min(offset + SPAN_BYTES),
                file: &file,
                position: entry.range().start + offset as u64,
                checksum: &mut checksum,
                buffer: &mut buffer,
            })?;
        }
    }
    if format != Format::FIRST && shard.checksum != Some(checksum.finalize()) {
        return Err(Error::invalid(format!(
            "{path:?} is damaged, or is from another save: it does not match the manifest's checksum"
        )));
    }
    Ok(())
}

/// What a file says of itself, in its metadata.
fn labels(
    format: Format,
    definition: &Definition,
    rows: &Range<usize>,
) -> [(&'static str, String); 3] {
    [
        ("tensorduct.table", definition.name.clone()),
        ("tensorduct.first_row", rows.start.to_string()),
        ("tensorduct.format", format.0.to_string()),
    ]
}

fn check_header(
    header: &Header,
    format: Format,
    definition: &Definition,
    rows: &Range<usize>,
) -> Result<()> {
    for (key, expected) in labels(format, definition, rows) {
        let found = header.metadata().get(key).map_or("", String::as_str);
        if found != expected {
            return Err(Error::invalid(format!(
                "its {key} is {found:?}, and the manifest needs {expected:?}"
            )));
        }
    }
    let count = match header.get(IDS) {
        Some(ids) if definition.is_keyed() => {
            let others = header.entries().iter().filter(|entry| !entry.range().is_empty());
            if others.map(|entry| entry.range().start).any(|start| start < ids.range().start) {
                return Err(Error::invalid("its ids do not come before its rows"));
            }
            ids.spec().len()
        }
        _ => rows.len(),
    };
    let mut columns = definition.saved_columns(count)?;
    // The first release did not have this column.
    columns.retain(|(name, _)| *name != ROUNDING || header.get(name).is_some());
    for (name, spec) in &columns {
        if header.get(name).is_none_or(|entry| entry.spec() != spec) {
            return Err(Error::invalid(format!("it has no tensor {name:?} of {spec}")));
        }
    }
    if header.entries().len() > columns.len() {
        return Err(Error::invalid("it has tensors that the manifest's rule does not keep"));
    }
    Ok(())
}
