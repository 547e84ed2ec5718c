//! The folder of one snapshot, which holds a directory for each version.
//!
//! A save writes a new directory. It counts once the folder's own manifest, which is replaced
//! atomically, names it. So a save that fails at any point leaves the last version whole. Each
//! directory then gets a copy of its manifest, by which it can be restored when it is no longer the
//! newest.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::manifest::Manifest;
use crate::{
    Error, ErrorKind, Result,
    safetensors::{Staged, sync_directory},
    text::{self, list},
};

const MANIFEST: &str = "manifest.json";

#[derive(Debug)]
pub(in crate::kv) struct Folder(PathBuf);

/// Reading.
impl Folder {
    pub(in crate::kv) fn new(root: &Path, name: &str) -> Result<Self> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !plain || name.starts_with('.') || !(1..=128).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "{name:?} cannot name a snapshot: use 1 to 128 letters, digits, '.', '_' or '-', and no '.' first"
            )));
        }
        Ok(Self(root.join(name)))
    }

    pub(in crate::kv) fn path(&self, file: &str) -> PathBuf {
        self.0.join(file)
    }

    /// The manifest of `version`, or of the newest. An error says which versions there are.
    pub(in crate::kv) fn manifest(&self, version: Option<u64>) -> Result<Manifest> {
        let found = version.map_or_else(|| self.newest(), |version| self.manifest_of(version));
        found.map_err(|error| {
            let mut others = self.versions().unwrap_or_default();
            others.retain(|&version| self.manifest_of(version).is_ok());
            match others.is_empty() {
                true if !self.0.exists() => error.note("no snapshot has this name"),
                true => error,
                false => error.note(&format!("versions with a whole manifest: {}", list(others))),
            }
        })
    }

    pub(in crate::kv) fn manifest_of(&self, version: u64) -> Result<Manifest> {
        let path = self.copy_path(version);
        match read_manifest(&path) {
            Ok(manifest) if manifest.version == version => Ok(manifest),
            Ok(other) => Err(Error::invalid(format!(
                "{path:?} is the manifest of version {}",
                other.version
            ))),
            // The first release wrote no copy, and a crash can come before it.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.committed().filter(|manifest| manifest.version == version).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    /// The folder's own manifest, if it can be read.
    pub(in crate::kv) fn committed(&self) -> Option<Manifest> {
        read_manifest(&self.path(MANIFEST)).ok()
    }

    /// The numbers of the directories, whatever they hold.
    pub(in crate::kv) fn versions(&self) -> Result<BTreeSet<u64>> {
        let number =
            |name: String| name.parse().ok().filter(|number: &u64| number.to_string() == name);
        Ok(names_in(&self.0)
            .map_err(cannot("list", &self.0))?
            .into_iter()
            .filter_map(number)
            .collect())
    }

    /// Whether the directory of `version` holds a shard or a manifest.
    pub(in crate::kv) fn has_files(&self, version: u64) -> bool {
        self.has_manifest(version) || !self.shard_files(version).is_empty()
    }

    pub(in crate::kv) fn has_manifest(&self, version: u64) -> bool {
        self.copy_path(version).exists()
    }

    /// Fails if the version holds a shard that `manifest` does not list, as when a table has been
    /// cut from a manifest that has no checksum.
    pub(in crate::kv) fn check_lists_all(&self, manifest: &Manifest) -> Result<()> {
        let listed: BTreeSet<_> = manifest.files().map(|(.., file)| file).collect();
        match self.shard_files(manifest.version).into_iter().find(|file| !listed.contains(file)) {
            Some(file) if manifest.checksum.is_none() => Err(Error::invalid(format!(
                "{:?} does not list {:?}; mend it, or move that file away to restore without it",
                self.path(MANIFEST),
                self.path(&file)
            ))),
            _ => Ok(()),
        }
    }

    fn newest(&self) -> Result<Manifest> {
        // Looked for first, since a save that commits meanwhile writes its copy last.
        let copied = self.versions()?.into_iter().rfind(|&version| self.has_manifest(version));
        let path = self.path(MANIFEST);
        let manifest = read_manifest(&path)?;
        match copied {
            Some(newer) if newer > manifest.version => Err(Error::invalid(format!(
                "{path:?} is of version {}, but there is a version {newer}; choose one by its number",
                manifest.version
            ))),
            _ => Ok(manifest),
        }
    }

    /// The shards in the directory of `version`, relative to the folder.
    fn shard_files(&self, version: u64) -> Vec<String> {
        let names = names_in(&self.directory(version)).unwrap_or_default();
        names
            .into_iter()
            .filter(|name| is_shard(name))
            .map(|name| format!("{version}/{name}"))
            .collect()
    }

    fn directory(&self, version: u64) -> PathBuf {
        self.0.join(version.to_string())
    }

    fn copy_path(&self, version: u64) -> PathBuf {
        self.directory(version).join(MANIFEST)
    }
}

/// Changing.
impl Folder {
    /// Makes the directory of a new version, and returns its number.
    pub(in crate::kv) fn begin(&self) -> Result<u64> {
        let committed = self.committed().map(|manifest| manifest.version);
        let last = self.versions()?.last().copied().max(committed).unwrap_or(0);
        let full = || {
            Error::invalid(format!(
                "{:?} has the last possible version; rename it",
                self.directory(last)
            ))
        };
        let version = last.checked_add(1).ok_or_else(full)?;
        self.make_directory(version).map(|()| version)
    }

    pub(in crate::kv) fn make_directory(&self, version: u64) -> Result<()> {
        let path = self.directory(version);
        fs::create_dir_all(&path)
            .and_then(|()| path.ancestors().skip(1).take(2).try_for_each(sync_directory))
            .map_err(cannot("create", &path))
    }

    /// Makes `manifest` the newest, unless it or a later one is already.
    pub(in crate::kv) fn publish(&self, manifest: &Manifest) -> Result<()> {
        let path = self.path(MANIFEST);
        match read_manifest(&path) {
            Ok(old) if old.version >= manifest.version => return Ok(()),
            Ok(old) if self.directory(old.version).is_dir() && !self.has_manifest(old.version) => {
                write_manifest(&self.copy_path(old.version), &old)?;
            }
            // It may be the only record of a version, and a person can mend it.
            Err(error) if error.kind() != ErrorKind::NotFound => {
                let aside = self.path(&format!("manifest-before-{}.json", manifest.version));
                fs::copy(&path, &aside).map_err(cannot("keep a copy of", &path))?;
            }
            _ => {}
        }
        write_manifest(&path, manifest)?;
        write_manifest(&self.copy_path(manifest.version), manifest)
    }

    /// Deletes a version. If it is the newest, the one before takes its place.
    pub(in crate::kv) fn delete(&self, version: u64) -> Result<()> {
        let copy = self.copy_path(version);
        remove_file(&copy).map_err(cannot("remove", &copy))?;
        if self.committed().is_some_and(|manifest| manifest.version == version) {
            let path = self.path(MANIFEST);
            let earlier = self
                .versions()?
                .range(..version)
                .rev()
                .find_map(|&other| self.manifest_of(other).ok());
            match earlier {
                Some(manifest) => write_manifest(&path, &manifest)?,
                None => remove_file(&path).map_err(cannot("remove", &path))?,
            }
        }
        self.remove_shards(version)?;
        // The last directory stays until the next save, so that its number is not used again.
        if self.versions()?.last() != Some(&version) {
            self.remove_if_empty(version);
        }
        Ok(())
    }

    /// Leaves alone whatever a save did not write.
    pub(in crate::kv) fn remove_shards(&self, version: u64) -> Result<()> {
        let directory = self.directory(version);
        for name in names_in(&directory).map_err(cannot("list", &directory))? {
            let path = directory.join(&name);
            if (is_shard(&name) || name.starts_with(Staged::PREFIX)) && path.is_file() {
                remove_file(&path).map_err(cannot("remove", &path))?;
            }
        }
        Ok(())
    }

    pub(in crate::kv) fn remove_if_empty(&self, version: u64) {
        let _ = fs::remove_dir(self.directory(version));
    }
}

fn read_manifest(path: &Path) -> Result<Manifest> {
    let bytes = fs::read(path).map_err(cannot("read", path))?;
    text::decode(&bytes)
        .and_then(|json| Manifest::parse(&json))
        .map_err(|error| error.context(format!("{path:?}")))
}

fn write_manifest(path: &Path, manifest: &Manifest) -> Result<()> {
    let write = || {
        let mut staged = Staged::create(path)?;
        staged.file.write_all(&serde_json::to_vec_pretty(manifest)?)?;
        staged.persist(path)
    };
    write().map_err(cannot("write", path))
}

fn is_shard(name: &str) -> bool {
    name.starts_with("table") && name.contains("-rows") && name.ends_with(".safetensors")
}

/// The names in `directory` that are UTF-8, or none if there is no such directory.
pub(super) fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(directory) {
        Ok(entries) => {
            Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
        }
        Err(error) if is_absent(&error) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Servers that share a directory all remove the same files, so one that has gone is no error.
fn remove_file(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

pub(super) fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::io(format!("cannot {verb} {path:?}"), error)
}
