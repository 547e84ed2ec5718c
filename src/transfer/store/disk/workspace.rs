//! The hidden directory beside a destination, in which a version waits until it is whole.
//!
//! | In `.NAME.tensorduct` | What it is |
//! |---|---|
//! | `lock` | Locked by the one transfer that may write |
//! | `new` | The version that is arriving. Once two folders have changed places, the old one |
//! | `record` | What the last transfer put in the folder |
//! | `next` | The record of a folder that is being put in place. It tells which of the two `new` is |
//! | `aside` | The old folder for a moment, on a file system that cannot exchange two names |

use std::{
    collections::HashSet,
    ffi::OsString,
    fs::{self, DirBuilder, File, Metadata},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, fchown},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{CWD, FlockOperation, RenameFlags, flock, renameat_with},
    io::Errno,
};

use super::{attributes, others, record::Record, writing};
use crate::{
    Error, ErrorKind, Result,
    safetensors::sync_directory,
    transfer::{
        format::{Entry, Kind, hash},
        store::Tree,
    },
};

/// A transfer that has just been cancelled holds the lock until its last write is done.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// A longer name would leave no room for the rest of the workspace's.
const LONGEST_NAME: usize = 200;

/// Dropping it removes the directory, unless that holds a record or a part of a version.
pub(in crate::transfer) struct Workspace {
    /// Absolute, and no link.
    pub(super) target: PathBuf,
    directory: PathBuf,
    lock: File,
}

impl Workspace {
    /// Takes the lock, and finishes or undoes a replacement that was cut short.
    pub(in crate::transfer) fn open(path: &Path) -> Result<Self> {
        let failed = |error| writing(path, error);
        let target = resolve(path).map_err(failed)?;
        let name = target.file_name().expect("it was checked");
        let mut hidden = OsString::from(".");
        match name.len() {
            ..=LONGEST_NAME => hidden.push(name),
            _ => hidden.push(hex::encode(hash(name.as_bytes()))),
        }
        hidden.push(".tensorduct");
        let directory = target.with_file_name(hidden);
        let lock = take_lock(&directory).map_err(failed)?;
        let workspace = Self { target, directory, lock };
        workspace.recover().map_err(failed)?;
        Ok(workspace)
    }

    /// What is at the destination, if anything. It fails if that cannot be replaced.
    pub(in crate::transfer) fn inspect(&self) -> Result<Option<Tree>> {
        let Some(metadata) = self.check_replaceable(&self.target)? else { return Ok(None) };
        if !metadata.is_file() && !metadata.is_dir() {
            let text = "it is neither a regular file nor a directory";
            return Err(writing(&self.target, Error::invalid(text)));
        }
        self.check_owner(&self.target, (metadata.uid(), metadata.gid()))?;
        let tree = Tree::of_destination(&self.target)?;
        for index in (0..tree.entries.len()).filter(|_| tree.kind == Kind::Folder) {
            self.check_replaceable(&tree.path(index))?;
        }
        self.check_owners(&tree, |index| tree.entries[index].is_directory())?;
        Ok(Some(tree))
    }

    /// Fails unless this process can make files with the owners of some entries of `tree`.
    pub(super) fn check_owners(&self, tree: &Tree, matters: impl Fn(usize) -> bool) -> Result<()> {
        let mut seen = HashSet::new();
        let entries = (0..tree.entries.len()).filter(|&index| matters(index));
        let mut firsts = entries.filter(|&index| seen.insert(tree.stamps[index].owner));
        firsts.try_for_each(|index| self.check_owner(&tree.path(index), tree.stamps[index].owner))
    }

    /// Where the version that is arriving lies.
    pub(super) fn staged(&self) -> PathBuf {
        self.directory.join("new")
    }

    /// If there is none that can be read, it lists nothing, so nothing is deleted.
    pub(super) fn record(&self) -> Record {
        let record = Record::load(&self.directory.join("record"));
        record
            .inspect_err(|error| tracing::debug!(%error, "there is no record"))
            .unwrap_or_default()
    }

    /// Leaves the folder `old` as it is, since it holds the version that `next` describes already.
    pub(super) fn keep_folder(&self, old: &Tree, next: &Record) -> Result<()> {
        let staged = self.staged();
        let is_listed = |(entry, _): &(&Entry, _)| next.has_directory_at(entry).is_some();
        let listed = old.entries.iter().zip(&old.stamps).filter(is_listed);
        Record::new(0, listed).save(&self.directory.join("record"))?;
        fs::remove_dir_all(&staged).map_err(|error| writing(&staged, error))
    }

    pub(super) fn replace_file(&self) -> Result<()> {
        let staged = self.staged();
        let replace = || {
            fs::rename(&staged, &self.target)?;
            // If both are names of one file, the rename leaves both.
            let _ = fs::remove_file(&staged);
            let _ = fs::remove_file(self.directory.join("record"));
            self.sync_parent()
        };
        replace().map_err(|error| writing(&self.target, error))
    }

    /// Makes the staged folder, which `next` describes, change places with the destination.
    pub(super) fn exchange_folders(&self, next: &Record) -> Result<()> {
        next.save(&self.directory.join("next"))?;
        let [staged, aside] = [self.staged(), self.directory.join("aside")];
        let exchange = || match renameat_with(
            CWD,
            &staged,
            CWD,
            &self.target,
            RenameFlags::EXCHANGE,
        ) {
            Ok(()) => Ok(()),
            Err(Errno::NOENT | Errno::INVAL) if !self.target.exists() => {
                fs::rename(&staged, &self.target)
            }
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                fs::rename(&self.target, &aside)?;
                fs::rename(&staged, &self.target).inspect_err(|_| drop(self.recover()))
            }
            Err(Errno::XDEV) => Err(io::Error::other(
                "it cannot be moved, as a folder of a container's image cannot; remove it, and send again",
            )),
            Err(errno) => Err(errno.into()),
        };
        exchange().and_then(|()| self.sync_parent()).map_err(|error| writing(&self.target, error))
    }

    /// Brings the workspace to rest, from any point of the exchange of two folders.
    pub(super) fn recover(&self) -> Result<()> {
        let [staged, aside, next] = ["new", "aside", "next"].map(|name| self.directory.join(name));
        if aside.exists() {
            let was_exchanged = !staged.exists();
            fs::rename(&aside, if was_exchanged { &staged } else { &self.target })?;
        }
        if !next.exists() {
            return Ok(());
        }
        let record = Record::load(&next)?;
        match fs::symlink_metadata(&staged) {
            Ok(metadata) if metadata.ino() == record.root => return Ok(fs::remove_file(next)?),
            Ok(_) => others::clear(&staged, &self.record(), &self.target, &record)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        fs::rename(next, self.directory.join("record"))?;
        Ok(sync_directory(&self.directory)?)
    }

    fn check_replaceable(&self, path: &Path) -> Result<Option<Metadata>> {
        let checked = match fs::symlink_metadata(path) {
            Ok(metadata) => {
                let device = fs::metadata(&self.directory).map(|it| it.dev());
                attributes::check_replaceable(path, &metadata, device.ok(), path == self.target)
                    .map(|()| Some(metadata))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        };
        checked.map_err(|error| writing(path, error))
    }

    fn check_owner(&self, path: &Path, (user, group): (u32, u32)) -> Result<()> {
        let probe = tempfile::tempfile_in(&self.directory).map_err(|error| writing(path, error))?;
        let ours = probe.metadata().map_err(|error| writing(path, error))?;
        if (ours.uid(), ours.gid()) == (user, group) {
            return Ok(());
        }
        fchown(&probe, Some(user), Some(group)).map_err(|error| {
            let doing =
                format!("it belongs to user {user} and group {group}, which this process cannot give to its replacement; run as that user, or change the owner");
            writing(path, Error::caused(ErrorKind::PermissionDenied, doing, error))
        })
    }

    fn sync_parent(&self) -> io::Result<()> {
        sync_directory(self.target.parent().expect("it has a name"))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let is_lock =
            |entry: io::Result<fs::DirEntry>| entry.is_ok_and(|it| it.file_name() == "lock");
        if fs::read_dir(&self.directory).is_ok_and(|mut entries| entries.all(is_lock)) {
            let _ = fs::remove_file(self.directory.join("lock"));
            let _ = fs::remove_dir(&self.directory);
        }
        // A forked child may have the file open too.
        let _ = flock(&self.lock, FlockOperation::Unlock);
    }
}

/// The place that `path` names, after any links.
fn resolve(path: &Path) -> Result<PathBuf> {
    let target = match fs::canonicalize(path) {
        Ok(target) => target,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        Err(error) => {
            let path = std::path::absolute(path)?;
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
                return Err(error.into());
            };
            let missing = |error| Error::io(format!("its directory {parent:?} must exist"), error);
            let target = fs::canonicalize(parent).map_err(missing)?.join(name);
            if target.is_symlink() {
                return Err(Error::invalid("it is a link that leads nowhere"));
            }
            target
        }
    };
    if target.file_name().is_none()
        || std::env::current_dir().is_ok_and(|it| it.starts_with(&target))
    {
        let text = "it is or holds the current directory, which cannot be replaced; name a file or a \
                    folder inside it";
        return Err(Error::invalid(text));
    }
    Ok(target)
}

fn take_lock(directory: &Path) -> Result<File> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match try_lock(directory) {
            Ok(Some(lock)) => return Ok(lock),
            // Its last holder has just removed the directory.
            Err(error) if error.kind() == ErrorKind::NotFound && Instant::now() < deadline => {}
            Ok(None) if Instant::now() < deadline => {}
            Ok(None) => {
                return Err(Error::new(ErrorKind::AlreadyExists, "another transfer is writing it"));
            }
            Err(error) => return Err(error),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn try_lock(directory: &Path) -> Result<Option<File>> {
    match DirBuilder::new().mode(0o700).create(directory) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            let parent = directory.parent().expect("it has a name");
            return Err(Error::io(
                format!("a version must first be made beside it, in {parent:?}"),
                error,
            ));
        }
        _ => {}
    }
    // In a directory that others may write, another user may have made it first.
    let metadata = fs::symlink_metadata(directory)?;
    let is_ours = |probe: File| probe.metadata().is_ok_and(|probe| probe.uid() == metadata.uid());
    let is_usable = metadata.is_dir()
        && match tempfile::tempfile_in(directory) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => false,
            probe => is_ours(
                probe.map_err(|error| Error::io(format!("cannot use {directory:?}"), error))?,
            ),
        };
    if !is_usable {
        let owner = metadata.uid();
        return Err(Error::invalid(format!(
            "{directory:?}, of user {owner}, is not this user's directory; give it to this user with \
             chown -R, or remove it and with it the record of earlier transfers"
        )));
    }
    let path = directory.join("lock");
    let lock = File::options().create(true).truncate(false).write(true).open(&path)?;
    match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Ok(None),
        // Some cluster file systems are mounted without locks.
        Ok(()) | Err(Errno::NOLCK | Errno::NOSYS | Errno::NOTSUP) => {}
        Err(errno) => return Err(io::Error::from(errno).into()),
    }
    Ok((fs::metadata(path)?.ino() == lock.metadata()?.ino()).then_some(lock))
}
