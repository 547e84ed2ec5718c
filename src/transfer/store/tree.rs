//! A file or a folder on disk, as it was when it was listed.

use std::{
    fs::{self, File, Metadata, OpenOptions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;
use walkdir::WalkDir;

use crate::{
    Error, ErrorKind, Result,
    transfer::format::{Content, Entry, Kind, MAX_ENTRIES, SMALL_BYTES},
};

#[derive(Debug)]
pub(in crate::transfer) struct Tree {
    root: PathBuf,
    pub(super) kind: Kind,
    /// Each directory precedes its contents.
    pub(super) entries: Vec<Entry>,
    pub(super) stamps: Vec<Stamp>,
}

/// What tells whether a file is still the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) inode: (u64, u64),
    pub(super) len: u64,
    pub(super) modified: (i64, i64),
    /// No program can set this time back. But it also moves when the file gets another name.
    changed: (i64, i64),
    pub(super) is_regular: bool,
    pub(super) owner: (u32, u32),
}

/// What is done with symbolic links and special files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Links {
    /// A link stands for what it leads to, and a special file is an error.
    Followed,
    /// Each is listed as an empty file that is not regular.
    Listed,
}

impl Tree {
    /// Lists what is to be sent.
    pub(in crate::transfer) fn of_source(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|error| reading(root, error))?;
        Self::list(root, Links::Followed)
    }

    /// Lists what is at a destination.
    pub(super) fn of_destination(root: &Path) -> Result<Self> {
        Self::list(root.to_owned(), Links::Listed)
    }

    fn list(root: PathBuf, links: Links) -> Result<Self> {
        let mut tree = Self { root, kind: Kind::File, entries: Vec::new(), stamps: Vec::new() };
        let walk = WalkDir::new(&tree.root).follow_links(links == Links::Followed);
        for found in walk.sort_by_file_name() {
            let found = found.map_err(|error| walking(&tree.root, error))?;
            let path = found.path();
            let metadata = match links {
                Links::Followed => fs::metadata(path),
                Links::Listed => fs::symlink_metadata(path),
            };
            let metadata = metadata.map_err(|error| reading(path, error))?;
            if metadata.is_dir() && found.depth() == 0 {
                tree.kind = Kind::Folder;
                continue;
            }
            if links == Links::Followed && !metadata.is_dir() && !metadata.is_file() {
                let text = "it is neither a regular file nor a directory; leave it out";
                return Err(reading(path, Error::invalid(text)));
            }
            if tree.entries.len() == MAX_ENTRIES {
                let text =
                    format!("it holds over the limit of {MAX_ENTRIES} files and directories");
                return Err(reading(&tree.root, Error::new(ErrorKind::TooLarge, text)));
            }
            let name = path.strip_prefix(&tree.root).expect("the walk stays under its root");
            let name = name.as_os_str().as_bytes().to_vec();
            tree.entries.push(Entry { name, content: content(path, &metadata) });
            tree.stamps.push(Stamp::of(&metadata));
        }
        Ok(tree)
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn path(&self, entry: usize) -> PathBuf {
        within(&self.root, &self.entries[entry])
    }

    /// Fails if the file is not as it was listed.
    pub(super) fn read(&self, entry: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        let path = self.path(entry);
        let file = open(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => has_changed(&path),
            _ => reading(&path, error),
        })?;
        let read = file.read_exact_at(out, offset);
        let now = file.metadata().map_err(|error| reading(&path, error))?;
        if !self.stamps[entry].has_same_bytes(&Stamp::of(&now)) {
            return Err(has_changed(&path));
        }
        read.map_err(|error| reading(&path, error))
    }

    /// Fails if any file of a source has been written, added or removed since it was listed.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let now = Self::list(self.root.clone(), Links::Followed)?;
        let is_same = |&entry: &usize| {
            self.entries.get(entry) == now.entries.get(entry)
                && (self.entries[entry].is_directory() || self.stamps[entry] == now.stamps[entry])
        };
        let longer = if now.entries.len() > self.entries.len() { &now } else { self };
        match (0..longer.entries.len()).find(|entry| !is_same(entry)) {
            Some(entry) => Err(has_changed(&longer.path(entry))),
            None => Ok(()),
        }
    }
}

impl Stamp {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            len: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            is_regular: metadata.is_file(),
            owner: (metadata.uid(), metadata.gid()),
        }
    }

    pub(super) fn has_same_bytes(&self, other: &Self) -> bool {
        (self.inode, self.len, self.modified) == (other.inode, other.len, other.modified)
    }
}

/// The path of `entry` in a version that is at `root`.
pub(super) fn within(root: &Path, entry: &Entry) -> PathBuf {
    if entry.name.is_empty() { root.to_owned() } else { root.join(entry.path()) }
}

/// It does not wait if a FIFO has taken the file's place.
pub(super) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)
}

pub(super) fn reading(path: &Path, error: impl Into<Error>) -> Error {
    error.into().context(format!("cannot read {path:?}")).without_secrets()
}

pub(super) fn walking(root: &Path, error: walkdir::Error) -> Error {
    let path = error.path().unwrap_or(root).to_owned();
    match error.into_io_error() {
        Some(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            reading(&path, Error::new(ErrorKind::NotFound, "it is a link that leads nowhere"))
        }
        Some(error) => reading(&path, error),
        None => reading(&path, Error::invalid("it is a link to a directory that holds it")),
    }
}

pub(super) fn has_changed(path: &Path) -> Error {
    let text = format!("{path:?} changed during the transfer; try again once it is at rest");
    Error::new(ErrorKind::Aborted, text)
}

fn content(path: &Path, metadata: &Metadata) -> Content {
    if metadata.is_dir() {
        return Content::Directory;
    }
    let len = if metadata.is_file() { metadata.len() } else { 0 };
    let head = if len < SMALL_BYTES { None } else { header_len(path) };
    let head = head.filter(|&head| head <= len).unwrap_or(0);
    Content::File { len, head, executable: metadata.mode() & 0o100 != 0 }
}

/// The length of a safetensors header, if the file starts like one. A wrong guess does no harm.
fn header_len(path: &Path) -> Option<u64> {
    let mut start = [0; 9];
    open(path).ok()?.read_exact_at(&mut start, 0).ok()?;
    let [len @ .., b'{'] = start else { return None };
    u64::from_le_bytes(len).checked_add(8)
}
