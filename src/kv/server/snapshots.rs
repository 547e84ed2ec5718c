//! A server's part of saving and restoring. Everything here blocks.
//!
//! Each save writes a new directory, and the manifest that names it replaces the old one last and
//! atomically. So a save that fails at any point leaves the last snapshot whole.

use std::{
    fs, io,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use super::{
    shard::Shard,
    tables::{Entry, Tables},
};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        Init,
        manifest::{FORMAT, Manifest, SavedTable, file_name},
        protocol::Stage,
    },
    safetensors::{Header, Metadata, Reader, Staged, Writer, sync_directory},
    sync::lock,
};

const MANIFEST: &str = "manifest.json";

/// Columns are copied through a buffer of this size, a multiple of every element's.
const BLOCK_BYTES: usize = 4 << 20;

/// Makes saves that overlap commit one at a time.
static COMMITTING: Mutex<()> = Mutex::new(());

/// The directory of one snapshot.
pub(super) struct Snapshot(PathBuf);

impl Snapshot {
    pub(super) fn named(tables: &Tables, name: &str) -> Result<Self> {
        let root = tables.config.snapshots.as_ref();
        let root = root.ok_or_else(|| {
            Error::new(
                ErrorKind::Refused,
                "the server has no snapshot directory; start it with one",
            )
        })?;
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !plain || name.starts_with('.') || !(1..=128).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "{name:?} cannot name a snapshot: use 1 to 128 letters, digits, '.', '_' or '-', and no '.' first"
            )));
        }
        Ok(Self(root.join(name)))
    }

    /// Does one stage of a save, and returns the version.
    pub(super) fn save(&self, tables: &Tables, stage: Stage) -> Result<u64> {
        match stage {
            Stage::Begin => self.begin(),
            Stage::Write { version, tables: wanted } => {
                self.make_directory(version)?;
                for (index, table) in wanted {
                    self.write(version, index, &*tables.get(&table)?)?;
                }
                Ok(version)
            }
            Stage::Commit(manifest) => self.commit(tables, &manifest).map(|()| manifest.version),
            Stage::Prune(version) => self.remove(|other| other < version).map(|()| version),
            Stage::Discard(version) => {
                // The empty directory keeps the number from being used again, which would let
                // the stragglers of this save spoil the next.
                let _turn = lock(&COMMITTING);
                self.remove(|other| other == version)?;
                self.make_directory(version).map(|()| version)
            }
        }
    }

    pub(super) fn manifest(&self) -> Result<Manifest> {
        let path = self.0.join(MANIFEST);
        let bytes = fs::read(&path).map_err(cannot("read", &path))?;
        crate::text::decode(&bytes)
            .and_then(|json| Manifest::parse(&json))
            .map_err(|error| error.context(format!("{path:?}")))
    }

    /// Builds this server's shard of each table, from whichever files hold its `rows`.
    pub(super) fn load(
        &self,
        tables: &Tables,
        manifest: &Manifest,
        rows: Vec<Range<usize>>,
    ) -> Result<Vec<Arc<Entry>>> {
        manifest.check()?;
        let load = |(index, (saved, rows)): (usize, (&SavedTable, _))| {
            tables.build(saved.definition.clone(), rows, Init::Zeros, |shard| {
                let (from, to) = (shard.rows.start, shard.rows.end);
                let needed = saved
                    .shards
                    .iter()
                    .filter(|part| part.rows.start.max(from) < part.rows.end.min(to));
                needed.map(|part| &part.rows).try_for_each(|rows| {
                    let path = self.0.join(file_name(manifest.version, index, rows));
                    read(&Reader::open(&path)?, rows, shard)
                        .map_err(|error| error.context(format!("{path:?}")))
                })
            })
        };
        manifest.tables.iter().zip(rows).enumerate().map(load).collect()
    }

    fn begin(&self) -> Result<u64> {
        let _turn = lock(&COMMITTING);
        let version = self
            .versions()?
            .into_iter()
            .chain(self.committed())
            .max()
            .unwrap_or(0)
            .saturating_add(1);
        self.make_directory(version).map(|()| version)
    }

    fn make_directory(&self, version: u64) -> Result<()> {
        let path = self.0.join(version.to_string());
        fs::create_dir_all(&path)
            .and_then(|()| path.ancestors().skip(1).take(2).try_for_each(sync_directory))
            .map_err(cannot("create", &path))
    }

    fn write(&self, version: u64, index: usize, entry: &Entry) -> Result<()> {
        let shut = entry.gate.blocking_write();
        let (shard, rows) = (entry.shard.blocking_read(), &entry.info.rows);
        let metadata = [
            ("tensorduct.format", FORMAT.to_string()),
            ("tensorduct.table", entry.info.definition.name.clone()),
            ("tensorduct.first_row", rows.start.to_string()),
        ];
        let metadata: Metadata =
            metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        // Widest first, so that each is aligned in the file.
        let mut columns: Vec<_> = shard.columns.iter().collect();
        columns.sort_by_key(|(_, column)| std::cmp::Reverse(column.spec().dtype().size()));
        let header = Header::new(
            columns.iter().map(|(name, column)| (*name, column.spec().clone())),
            &metadata,
        )?;
        let mut writer = Writer::create(self.0.join(file_name(version, index, rows)), &header)?;
        for (_, column) in columns {
            in_blocks(column.spec().byte_len(), |offset, block| {
                column.load(offset, block);
                writer.append(block)
            })?;
        }
        // Pushes need not wait for the disk.
        drop((shard, shut));
        writer.commit()
    }

    fn commit(&self, tables: &Tables, manifest: &Manifest) -> Result<()> {
        manifest.check()?;
        let _turn = lock(&COMMITTING);
        if self.committed().is_some_and(|newer| newer > manifest.version) {
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                "a later save of this name finished first",
            ));
        }
        // Servers that restarted empty must not replace the snapshot that would refill them.
        let mut old = self
            .manifest()
            .into_iter()
            .flat_map(|old| old.tables)
            .map(|table| table.definition.name);
        let kept = |name: &str| manifest.tables.iter().any(|table| table.definition.name == name);
        if let Some(name) = old.find(|name| !kept(name) && !tables.was_deleted(name)) {
            let text = format!(
                "the snapshot holds table {name:?}, which this save lacks; restore it first, or save under another name"
            );
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        let path = self.0.join(MANIFEST);
        let write = || {
            let mut staged = Staged::create(&path)?;
            staged.file.write_all(&serde_json::to_vec_pretty(manifest)?)?;
            staged.persist(&path)
        };
        write().map_err(cannot("write", &path))
    }

    /// Never removes the version that the manifest here names.
    fn remove(&self, unwanted: impl Fn(u64) -> bool) -> Result<()> {
        let keep = self.committed();
        for version in self
            .versions()?
            .into_iter()
            .filter(|&version| unwanted(version) && Some(version) != keep)
        {
            let path = self.0.join(version.to_string());
            remove_version(&path).map_err(cannot("remove", &path))?;
        }
        Ok(())
    }

    fn committed(&self) -> Option<u64> {
        self.manifest().ok().map(|manifest| manifest.version)
    }

    fn versions(&self) -> Result<Vec<u64>> {
        match fs::read_dir(&self.0) {
            Ok(entries) => Ok(entries
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .collect()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(cannot("list", &self.0)(error)),
        }
    }
}

/// Leaves alone whatever a save did not write.
fn remove_version(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound};
    // Servers that share the directory all remove it.
    let lenient = |result: io::Result<()>| match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | DirectoryNotEmpty) => {
            Ok(())
        }
        result => result,
    };
    let ours = |name: &str| {
        name.starts_with(Staged::PREFIX)
            || name.starts_with("table") && name.contains("-rows") && name.ends_with(".safetensors")
    };
    lenient(fs::read_dir(directory).and_then(|entries| {
        let mut files = entries
            .flatten()
            .filter(|entry| entry.file_name().to_str().is_some_and(ours) && entry.path().is_file());
        files.try_for_each(|file| lenient(fs::remove_file(file.path())))
    }))?;
    lenient(fs::remove_dir(directory))
}

/// Copies the rows that `file`, which holds `rows`, has in common with `shard`.
fn read(file: &Reader, rows: &Range<usize>, shard: &mut Shard) -> Result<()> {
    let (common, first) =
        (rows.start.max(shard.rows.start)..rows.end.min(shard.rows.end), shard.rows.start);
    for (name, column) in &mut shard.columns {
        let (expected, width) = (column.spec().with_rows(rows.len())?, column.spec().row_bytes());
        let entry = file.header().get(name).filter(|entry| *entry.spec() == expected);
        let entry = entry
            .ok_or_else(|| Error::invalid(format!("it has no tensor {name:?} of {expected}")))?;
        let start = entry.range().start + ((common.start - rows.start) * width) as u64;
        in_blocks(common.len() * width, |offset, block| {
            file.read_at(start + offset as u64, block)?;
            column.store((common.start - first) * width + offset, block);
            Ok(())
        })?;
    }
    Ok(())
}

fn in_blocks(len: usize, mut copy: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
    let mut block = vec![0; len.min(BLOCK_BYTES)];
    (0..len)
        .step_by(BLOCK_BYTES)
        .try_for_each(|offset| copy(offset, &mut block[..(len - offset).min(BLOCK_BYTES)]))
}

fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::io(format!("cannot {verb} {path:?}"), error)
}
