//! The record of what a transfer has put in a folder. Only what it lists is ever deleted.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use serde::{Deserialize, Serialize};

use super::writing;
use crate::{
    Error, Result,
    safetensors::Staged,
    transfer::{format::Entry, store::tree::Stamp},
};

const FORMAT: u32 = 1;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    /// The inode of the version's top directory.
    pub(super) root: u64,
    /// By path.
    entries: BTreeMap<Vec<u8>, Description>,
}

/// A file's size and the time of its last change, or nothing for a directory.
type Description = Option<(u64, (i64, i64))>;

impl Record {
    pub(super) fn new<'a>(root: u64, all: impl Iterator<Item = (&'a Entry, &'a Stamp)>) -> Self {
        let entries = all.map(|(entry, stamp)| (entry.name.clone(), describe(entry, stamp)));
        Self { format: FORMAT, root, entries: entries.collect() }
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        let bytes =
            fs::read(path).map_err(|error| Error::io(format!("cannot read {path:?}"), error))?;
        let record = rmp_serde::from_slice::<Self>(&bytes).ok();
        record.filter(|record| record.format == FORMAT).ok_or_else(|| {
            Error::invalid(format!(
                "{path:?} is damaged, or of a later release; move its directory away"
            ))
        })
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let bytes = rmp_serde::to_vec_named(self).expect("it is plain data");
        let saved = Staged::create(path).and_then(|mut staged| {
            staged.file.write_all(&bytes)?;
            staged.persist(path)
        });
        saved.map_err(|error| writing(path, error))
    }

    /// Whether a transfer put `entry` there, and nobody has changed it since.
    pub(super) fn is_ours(&self, entry: &Entry, stamp: &Stamp) -> bool {
        (entry.is_directory() || stamp.is_regular)
            && self.entries.get(&entry.name) == Some(&describe(entry, stamp))
    }

    /// Whether its version has a directory at the path of `entry`, or a file, or `None` if neither.
    pub(super) fn has_directory_at(&self, entry: &Entry) -> Option<bool> {
        self.entries.get(&entry.name).map(Option::is_none)
    }
}

fn describe(entry: &Entry, stamp: &Stamp) -> Description {
    (!entry.is_directory()).then_some((stamp.len, stamp.modified))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_pinned() {
        let bytes =
            b"\x83\xa6format\x01\xa4root\x07\xa7entries\x82\x91a\xc0\x93a/b\x92\x03\x92\x04\x05";
        let entries = [(b"a".to_vec(), None), (b"a/b".to_vec(), Some((3, (4, 5))))].into();
        let record = Record { format: 1, root: 7, entries };
        assert_eq!(rmp_serde::to_vec_named(&record).unwrap(), bytes);
        assert_eq!(rmp_serde::from_slice::<Record>(bytes).unwrap(), record);
    }
}
