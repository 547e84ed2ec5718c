//! Listing, verifying and deleting snapshots, with no server.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    folder::{Folder, cannot, names_in},
    shard_file::read_shard,
};
use crate::{Error, ErrorKind, Result};

/// A server's snapshot directory, read directly. Its methods block.
///
/// ```no_run
/// use tensorduct::kv::SnapshotDirectory;
///
/// let directory = SnapshotDirectory::open("/data/snapshots")?;
/// for saved in directory.list()? {
///     directory.verify(saved.name(), Some(saved.version()))?;
/// }
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct SnapshotDirectory {
    root: PathBuf,
    server: Option<u32>,
}

/// One save under a snapshot's name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotVersion {
    name: String,
    version: u64,
    newest: bool,
    checksums: bool,
    tables: Vec<String>,
    saved_at: Option<u64>,
    problem: Option<Error>,
}

impl SnapshotDirectory {
    /// Opens the directory that a server was given for its snapshots.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let root = path.into();
        fs::read_dir(&root).map_err(cannot("read", &root))?;
        Ok(Self { root, server: None })
    }

    /// Makes [`verify`](Self::verify) read only the files that the server `id` wrote, for servers
    /// that do not share a directory.
    #[must_use]
    pub fn server_id(self, id: u32) -> Self {
        Self { server: Some(id), ..self }
    }

    /// Every version of every snapshot, by name and then from the oldest. It reads only manifests.
    pub fn list(&self) -> Result<Vec<SnapshotVersion>> {
        let mut names = names_in(&self.root).map_err(cannot("list", &self.root))?;
        names.sort_unstable();
        let mut all = Vec::new();
        for name in names {
            let Ok(folder) = Folder::new(&self.root, &name) else { continue };
            // A directory of someone else's, such as `lost+found`, may not be readable.
            let Ok(versions) = folder.versions() else { continue };
            let newest = folder.committed().map(|manifest| manifest.version);
            for version in versions.into_iter().filter(|&version| folder.has_files(version)) {
                all.push(SnapshotVersion::read(&folder, &name, version, newest));
            }
        }
        Ok(all)
    }

    /// Reads all of one version, or of the newest, and checks it as a restore would. An error names
    /// the first file that is wrong. A snapshot of the first release has no checksums, so only the
    /// names, shapes and lengths of its files are checked.
    pub fn verify(&self, name: &str, version: Option<u64>) -> Result<SnapshotVersion> {
        let folder = Folder::new(&self.root, name)?;
        let manifest = folder.manifest(version)?;
        folder.check_lists_all(&manifest)?;
        if let Some(id) = self.server.filter(|&id| id as usize >= manifest.servers) {
            return Err(Error::invalid(format!(
                "there is no server {id} among the {} that saved it",
                manifest.servers
            )));
        }
        for (definition, shard, file) in manifest.files() {
            if self.server.is_none_or(|id| id as usize == shard.server) {
                let path = folder.path(&file);
                read_shard(&path, manifest.format, definition, shard, |span| span.read().map(drop))
                    .map_err(|error| match error.kind() {
                        ErrorKind::NotFound => error.note(&format!(
                            "server {} wrote it, perhaps to its own disk",
                            shard.server
                        )),
                        _ => error,
                    })?;
            }
        }
        let newest = folder.committed().map(|manifest| manifest.version);
        Ok(SnapshotVersion::read(&folder, name, manifest.version, newest))
    }

    /// Deletes one version. If it is the newest, the one before takes its place. While a server is
    /// using this directory, use [`Client::delete_snapshot`](crate::kv::Client::delete_snapshot).
    pub fn delete(&self, name: &str, version: u64) -> Result<()> {
        let folder = Folder::new(&self.root, name)?;
        if !folder.has_files(version) && folder.manifest_of(version).is_err() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("the snapshot {name:?} has no version {version}"),
            ));
        }
        folder.delete(version)
    }
}

impl SnapshotVersion {
    fn read(folder: &Folder, name: &str, version: u64, newest: Option<u64>) -> Self {
        let manifest = folder.manifest_of(version);
        let checksums = manifest.as_ref().is_ok_and(|manifest| manifest.checksum.is_some());
        let (tables, saved_at, problem) = match manifest {
            Ok(manifest) => {
                let tables = manifest.tables.into_iter().map(|table| table.definition.name);
                (tables.collect(), manifest.saved_at, None)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let text =
                    "it has no manifest: its save has not finished, or the manifest was lost";
                (Vec::new(), None, Some(Error::new(ErrorKind::NotFound, text)))
            }
            Err(error) => (Vec::new(), None, Some(error)),
        };
        Self {
            name: name.to_owned(),
            version,
            newest: newest == Some(version),
            checksums,
            tables,
            saved_at,
            problem,
        }
    }

    /// The snapshot's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its number, which rises with each save under that name.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether it is the one that is restored when no version is given.
    pub fn is_newest(&self) -> bool {
        self.newest
    }

    /// False if a client or a server of the first release took part in its save. Damage to its
    /// values then cannot be noticed.
    pub fn has_checksums(&self) -> bool {
        self.checksums
    }

    /// The names of its tables.
    pub fn tables(&self) -> &[String] {
        &self.tables
    }

    /// When it was saved, by server 0's clock. The first release did not record it.
    pub fn saved_at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.saved_at?))
    }

    /// Why it cannot be restored, if its manifest is missing or damaged.
    pub fn problem(&self) -> Option<&Error> {
        self.problem.as_ref()
    }
}
