//! The files of a version that is arriving.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    num::NonZeroU64,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use walkdir::WalkDir;

use super::{Workspace, attributes, others, record::Record, writing};
use crate::{
    Error, ErrorKind, Result,
    safetensors::sync_directory,
    sync::lock,
    transfer::{
        format::{Content, Entry, Kind, Manifest},
        store::{
            Contents, Staging,
            tree::{self, Stamp, Tree, has_changed, walking, within},
        },
    },
};

/// With more entries than this, the whole file system is written out at once instead of each.
const FEW_ENTRIES: usize = 64;

/// A write of this size is started on its way to the disk at once, so that little is left at the end.
const LARGE_WRITE: usize = 128 << 10;

/// After so many bytes of those, one of them waits for the disk, which empties the disk's own cache.
const FLUSH_BYTES: usize = 16 << 20;

pub(in crate::transfer) struct DiskStaging {
    manifest: Arc<Manifest>,
    /// Given up once the version is in place. Until then, no write can outlast its lock.
    workspace: Mutex<Option<Workspace>>,
    /// Where the version is, and where it goes.
    root: RwLock<PathBuf>,
    target: PathBuf,
    leftovers: Vec<bool>,
    /// The bytes since the last flush. It is locked during one.
    unflushed: Mutex<usize>,
    /// The entries that are old files under a second name, and what those were when they were read.
    kept: Mutex<Vec<(usize, Stamp)>>,
    /// Tests replace it, since no local file system fails here.
    close: fn(File) -> nix::Result<()>,
}

impl DiskStaging {
    /// Makes ready for `manifest`, and returns what is at the destination now. It fails if the
    /// version could not take its place.
    pub(in crate::transfer) fn new(
        path: &Path,
        manifest: Arc<Manifest>,
    ) -> Result<(Self, Contents)> {
        if manifest.kind() == Kind::File && path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            let text = "it names a directory, and a file is sent; add a file name";
            return Err(writing(path, Error::invalid(text)));
        }
        let workspace = Workspace::open(path)?;
        let target = workspace.target.clone();
        let old = workspace.inspect()?;
        let places: HashMap<_, _> =
            manifest.entries().iter().map(|it| &it.name[..]).zip(0..).collect();
        let new_entry =
            |name: &[u8]| places.get(name).map(|&index: &usize| &manifest.entries()[index]);
        let mut present = 0;
        if let Some(old) = &old {
            check_kind(old, manifest.kind())?;
            others::find(old, &workspace.record(), |it| {
                new_entry(&it.name).map(Entry::is_directory)
            })?;
            workspace.check_owners(old, |index| {
                old.stamps[index].is_regular && places.contains_key(&old.entries[index].name[..])
            })?;
            let may_stay =
                |old: &&Entry| new_entry(&old.name).is_some_and(|new| new.len() == old.len());
            present = old.entries.iter().filter(may_stay).map(Entry::len).sum();
        }

        let root = workspace.staged();
        let mut leftovers = vec![false; manifest.entries().len()];
        present += prune(&root, &manifest, &places, &mut leftovers)?;
        check_space(&target, manifest.byte_len().saturating_sub(present))?;
        drop(places);
        let staging = Self {
            manifest,
            workspace: Mutex::new(Some(workspace)),
            root: RwLock::new(root),
            target,
            leftovers,
            unflushed: Mutex::default(),
            kept: Mutex::default(),
            close: nix::unistd::close,
        };
        staging.make_directories()?;
        Ok((staging, old.map_or_else(Contents::nothing, Contents::Disk)))
    }

    /// Puts the version in place, once every block has been written. Success means on disk.
    pub(in crate::transfer) fn commit(&self) -> Result<()> {
        let workspace = lock(&self.workspace).take().expect("a version is committed once");
        let root = workspace.staged();
        let staged = self.complete(&root)?;
        let old = workspace.inspect()?;
        let top = fs::metadata(&root).map_err(|error| writing(&self.target, error))?;
        let next = Record::new(top.ino(), staged.entries.iter().zip(&staged.stamps));
        let mut synced = Vec::from_iter(staged.entries.iter());
        if let Some(old) = &old {
            check_kind(old, self.manifest.kind())?;
            let kept = others::find(old, &workspace.record(), |it| next.has_directory_at(it))?;
            if is_same_folder(old, kept.len(), &staged) {
                self.root.write().unwrap_or_else(PoisonError::into_inner).clone_from(&self.target);
                return workspace.keep_folder(old, &next);
            }
            for (index, entry) in old.entries.iter().enumerate() {
                if old.stamps[index].is_regular && next.has_directory_at(entry) == Some(false) {
                    let path = old.path(index);
                    attributes::pass_on(&path, &within(&root, entry))
                        .map_err(|error| writing(&path, error))?;
                }
            }
            others::link(old, &kept, &root)?;
            synced.extend(
                kept.iter().map(|&index| &old.entries[index]).filter(|it| it.is_directory()),
            );
        }
        if let Err(error) = sync(&root, &synced) {
            // As in `discard`.
            let _ = remove(&root);
            return Err(writing(&self.target, error));
        }

        let mut place = self.root.write().unwrap_or_else(PoisonError::into_inner);
        match self.manifest.kind() {
            Kind::Folder => workspace.exchange_folders(&next)?,
            _ => workspace.replace_file()?,
        }
        place.clone_from(&self.target);
        drop(place);
        if let Err(error) = workspace.recover() {
            tracing::warn!(%error, "the version is in place, but the old one cannot be cleared");
        }
        Ok(())
    }

    /// Directories get their old attributes first, since new files inherit some of them.
    fn make_directories(&self) -> Result<()> {
        if self.manifest.kind() != Kind::Folder {
            return Ok(());
        }
        let top = Entry { name: Vec::new(), content: Content::Directory };
        let directories = self.manifest.entries().iter().filter(|entry| entry.is_directory());
        for entry in std::iter::once(&top).chain(directories) {
            let [old, new] = [within(&self.target, entry), within(&self.root(), entry)];
            let make = || {
                fs::create_dir_all(&new)?;
                let is_replaced = fs::symlink_metadata(&old).is_ok_and(|old| old.is_dir());
                if is_replaced { attributes::pass_on(&old, &new) } else { Ok(()) }
            };
            make().map_err(|error| writing(&old, error))?;
        }
        Ok(())
    }

    /// Makes the empty files, and checks that what is staged is the whole version.
    fn complete(&self, root: &Path) -> Result<Tree> {
        let entries = self.manifest.entries();
        for (index, entry) in entries.iter().enumerate() {
            if !entry.is_directory() && entry.len() == 0 {
                self.create(index).map_err(|error| self.writing(index, error))?;
            }
        }
        for (entry, stamp) in &*lock(&self.kept) {
            let now = fs::symlink_metadata(within(root, &entries[*entry]));
            if !now.is_ok_and(|now| Stamp::of(&now).has_same_bytes(stamp)) {
                return Err(has_changed(&within(&self.target, &entries[*entry])));
            }
        }
        let staged = Tree::of_destination(root)?;
        let sizes: HashMap<_, _> = staged.entries.iter().map(|it| (&it.name, it.len())).collect();
        match entries.iter().position(|entry| sizes.get(&entry.name) != Some(&entry.len())) {
            None => Ok(staged),
            Some(entry) => {
                let text = "it is not as it was written; the file system may not tell its name from \
                            another's, or another program has changed it";
                Err(self.writing(entry, io::Error::other(text)))
            }
        }
    }

    fn create(&self, entry: usize) -> io::Result<File> {
        let entry = &self.manifest.entries()[entry];
        let is_executable = matches!(entry.content, Content::File { executable: true, .. });
        let mut options = File::options();
        options.write(true).create(true).mode(if is_executable { 0o777 } else { 0o666 });
        let file = options.open(within(&self.root(), entry))?;
        // Where names ignore case, another entry's name may lead to a file that is in use.
        if file.metadata()?.nlink() > 1 {
            return Err(io::Error::other("the file system does not tell its name from another's"));
        }
        Ok(file)
    }

    fn root(&self) -> std::sync::RwLockReadGuard<'_, PathBuf> {
        self.root.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The system may go on showing bytes that it could not store, so no try may resume from them.
    fn discard(&self, entry: usize, error: io::Error) -> Error {
        let _ = fs::remove_file(within(&self.root(), &self.manifest.entries()[entry]));
        self.writing(entry, error)
    }

    /// It names the file as the user knows it.
    fn writing(&self, entry: usize, error: io::Error) -> Error {
        writing(&within(&self.target, &self.manifest.entries()[entry]), error)
    }
}

impl Staging for DiskStaging {
    fn has_leftovers(&self, entry: usize) -> bool {
        self.leftovers[entry]
    }

    fn read(&self, entry: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        let file = tree::open(&within(&self.root(), &self.manifest.entries()[entry]))?;
        Ok(file.read_exact_at(out, offset)?)
    }

    fn write(&self, entry: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.create(entry).map_err(|error| self.writing(entry, error))?;
        file.write_all_at(bytes, offset).map_err(|error| self.writing(entry, error))?;
        if bytes.len() >= LARGE_WRITE {
            // Linux starts to write these pages, and since they are not clean, it keeps them.
            let len = NonZeroU64::new(bytes.len() as u64);
            let _ = rustix::fs::fadvise(&file, offset, len, rustix::fs::Advice::DontNeed);
            if let Ok(mut unflushed) = self.unflushed.try_lock() {
                *unflushed += bytes.len();
                if *unflushed >= FLUSH_BYTES {
                    *unflushed = 0;
                    file.sync_data().map_err(|error| self.discard(entry, error))?;
                }
            }
        }
        // A network file system may report a failed write only here.
        (self.close)(file).map_err(|errno| self.discard(entry, errno.into()))
    }

    fn keep(&self, entry: usize, earlier: &Contents, old: usize) -> bool {
        let Contents::Disk(tree) = earlier else { return false };
        let path = within(&self.root(), &self.manifest.entries()[entry]);
        if self.leftovers[entry] && fs::remove_file(&path).is_err() {
            return false;
        }
        let is_linked = fs::hard_link(tree.path(old), path).is_ok();
        if is_linked {
            lock(&self.kept).push((entry, tree.stamps[old]));
        }
        is_linked
    }
}

impl Drop for DiskStaging {
    /// Directories alone are not worth resuming from.
    fn drop(&mut self) {
        let Some(workspace) = lock(&self.workspace).take() else { return };
        let mut staged = WalkDir::new(workspace.staged()).into_iter();
        if staged.all(|found| found.is_ok_and(|found| found.file_type().is_dir())) {
            let _ = fs::remove_dir_all(workspace.staged());
        }
    }
}

/// Whether `old` holds the very files of `staged`, and besides them only so many that are `kept`.
fn is_same_folder(old: &Tree, kept: usize, staged: &Tree) -> bool {
    let places: HashMap<_, _> = old.entries.iter().map(|entry| &entry.name).zip(0..).collect();
    let is_there = |(entry, stamp): (&Entry, &Stamp)| {
        places.get(&entry.name).map(|&place: &usize| old.stamps[place]).is_some_and(|old| {
            entry.is_directory()
                || old.inode == stamp.inode
                || (old.is_regular && old.len + stamp.len == 0)
        })
    };
    old.kind == Kind::Folder
        && old.entries.len() == staged.entries.len() + kept
        && staged.entries.iter().zip(&staged.stamps).all(is_there)
}

fn remove(path: &Path) -> io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn check_kind(old: &Tree, kind: Kind) -> Result<()> {
    let advice = match (old.kind, kind) {
        (Kind::Folder, Kind::File) => "it is a directory, and a file is sent; add a file name",
        (Kind::File, Kind::Folder) => "it is a file, and a folder is sent; name another path",
        _ => return Ok(()),
    };
    Err(writing(old.root(), Error::invalid(advice)))
}

/// Removes what an earlier attempt has left at `root` that is of no use for `manifest`, and marks
/// the rest in `leftovers`. Returns the space that those take.
fn prune(
    root: &Path,
    manifest: &Manifest,
    places: &HashMap<&[u8], usize>,
    leftovers: &mut [bool],
) -> Result<u64> {
    if root.symlink_metadata().is_err() {
        return Ok(0);
    }
    let mut space = 0;
    for found in WalkDir::new(root).contents_first(true) {
        let found = found.map_err(|error| walking(root, error))?;
        let path = found.path();
        let metadata = fs::symlink_metadata(path).map_err(|error| writing(path, error))?;
        let name = path.strip_prefix(root).expect("the walk stays under its root").as_os_str();
        let place = places.get(name.as_encoded_bytes()).map(|&it| (it, &manifest.entries()[it]));
        let pruned = match place {
            _ if metadata.is_dir() && name.is_empty() && manifest.kind() == Kind::Folder => Ok(()),
            Some((_, entry)) if metadata.is_dir() && entry.is_directory() => Ok(()),
            _ if metadata.is_dir() => fs::remove_dir(path),
            // A file with a second name is in use elsewhere, and must not be written.
            Some((index, entry))
                if metadata.is_file()
                    && metadata.nlink() == 1
                    && metadata.mode() & 0o200 != 0
                    && (1..=entry.len()).contains(&metadata.len()) =>
            {
                leftovers[index] = true;
                space += metadata.len().min(metadata.blocks() * 512);
                Ok(())
            }
            _ => fs::remove_file(path),
        };
        pruned.map_err(|error| writing(path, error))?;
    }
    Ok(space)
}

fn check_space(target: &Path, needed: u64) -> Result<()> {
    let Ok(disk) = rustix::fs::statvfs(target.parent().expect("it has a name")) else {
        return Ok(());
    };
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    let free = blocks.saturating_mul(disk.f_frsize);
    // Some file systems give no sizes at all.
    if disk.f_blocks == 0 || needed <= free {
        return Ok(());
    }
    let text = format!("the version needs {needed} more bytes, and the disk has {free} free");
    Err(writing(target, Error::new(ErrorKind::TooLarge, text)))
}

/// Puts `entries` under `root` on disk.
fn sync(root: &Path, entries: &[&Entry]) -> io::Result<()> {
    if entries.len() > FEW_ENTRIES {
        return Ok(rustix::fs::syncfs(File::open(root)?)?);
    }
    for entry in entries {
        let path = within(root, entry);
        if entry.is_directory() { sync_directory(&path)? } else { File::open(path)?.sync_all()? }
    }
    if root.is_dir() { sync_directory(root) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_only_at_the_close_is_an_error_and_leaves_nothing_to_resume_from() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("weights");
        let content = Content::File { len: 8, head: 0, executable: false };
        let entries = vec![Entry { name: Vec::new(), content }];
        let manifest = Arc::new(Manifest::new(Kind::File, entries).unwrap());
        let attempt = || DiskStaging::new(&path, manifest.clone()).unwrap().0;
        attempt().write(0, 0, b"good").unwrap();

        let mut staging = attempt();
        assert!(staging.has_leftovers(0));
        staging.close = |_| Err(nix::errno::Errno::EIO);
        let error = staging.write(0, 4, b"lost").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains("weights"), "{error}");
        drop(staging);
        assert!(!attempt().has_leftovers(0));
    }
}
