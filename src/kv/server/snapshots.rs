//! A server's part of saving and restoring. Everything here blocks.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::Path,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use super::{
    config::StartSnapshot,
    shard::Shard,
    shard_files::{fill_shard, write_shard},
    tables::{Entry, Tables},
};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        Init, SnapshotDirectory,
        protocol::{Origin, Stage, TableRef, Written},
        snapshot::{Folder, Format, Manifest, Parent, file_name},
    },
    sync::lock,
    text::list,
};

/// A server's snapshots.
pub(super) struct Snapshots {
    tables: Arc<Tables>,
    /// Held while a manifest is replaced or a version deleted, so that saves which overlap do not
    /// undo each other.
    changing: Mutex<()>,
}

/// Shards that are built and checked, and not yet served.
pub(super) struct Loaded {
    name: String,
    versions: Vec<Parent>,
    entries: Vec<Arc<Entry>>,
}

/// Saving.
impl Snapshots {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        Self { tables, changing: Mutex::new(()) }
    }

    /// Does one stage of a save, and returns the version.
    pub(super) fn do_stage(&self, name: &str, stage: Stage) -> Result<u64> {
        let folder = self.folder(name)?;
        match stage {
            Stage::Begin => {
                let _turn = lock(&self.changing);
                folder.begin()
            }
            Stage::Write { version, tables } => {
                self.write(name, version, Format::FIRST, &tables).map(|_| version)
            }
            Stage::Commit(manifest) => self.commit(name, manifest).map(|manifest| manifest.version),
            Stage::Prune(version) => self.prune(name, version, None).map(|_| version),
            Stage::Discard(version) => {
                // The empty directory keeps the number from being used again, which would let the
                // stragglers of this save spoil the next.
                let _turn = lock(&self.changing);
                if lock(&self.tables.history).forget(name, version)
                    && folder.manifest_of(version).is_err()
                {
                    folder.remove_shards(version)?;
                }
                Ok(version)
            }
        }
    }

    /// Writes this server's shard of each table, by its index in the manifest.
    pub(super) fn write(
        &self,
        name: &str,
        version: u64,
        format: Format,
        tables: &[(usize, TableRef)],
    ) -> Result<Written> {
        let folder = self.folder(name)?;
        // Noted first, so that a table which is replaced from now on takes this version with it.
        self.tables.note_save(name, version);
        let mut files = Vec::new();
        for (index, table) in tables {
            let entry = self.tables.get(table)?;
            let path = folder.path(&file_name(version, *index, &entry.info.rows));
            // Server 0 picks the number from its own disk, which may have been replaced.
            if path.is_file() {
                lock(&self.tables.history).forget(name, version);
                let text =
                    format!("{path:?} is from an earlier save, which server 0 does not have");
                return Err(Error::new(ErrorKind::AlreadyExists, text));
            }
            files.push((entry, path));
        }
        folder.make_directory(version)?;
        let files = files.iter().map(|(entry, path)| write_shard(entry, path, format));
        let files = files.collect::<Result<_>>()?;
        Ok(Written { files, sources: lock(&self.tables.history).before(name, version) })
    }

    /// Of the versions before `version`, the rows of all servers came only from `sources`.
    pub(super) fn keep_common(&self, name: &str, version: u64, sources: &BTreeSet<u64>) {
        lock(&self.tables.history).keep_common(name, version, sources);
    }

    /// Completes `manifest` and makes it the newest, at server 0.
    pub(super) fn commit(&self, name: &str, mut manifest: Manifest) -> Result<Manifest> {
        let folder = self.folder(name)?;
        manifest.check_tables()?;
        let _turn = lock(&self.changing);
        if let Some(old) = folder.committed() {
            self.check_may_replace(&old, &manifest)?;
        }
        manifest.saved_at = SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs());
        manifest.parents = lock(&self.tables.history).parents(name, manifest.version);
        manifest.checksum = (manifest.format != Format::FIRST).then(|| manifest.fingerprint());
        folder.publish(&manifest)?;
        lock(&self.tables.history).note_committed(
            name,
            manifest.version,
            Some(manifest.fingerprint()),
        );
        Ok(manifest)
    }

    /// Records a version that server 0 has committed, and then does as [`prune`](Self::prune).
    pub(super) fn finish(&self, name: &str, manifest: &Manifest) -> Result<Vec<u64>> {
        manifest.check()?;
        let turn = lock(&self.changing);
        self.folder(name)?.publish(manifest)?;
        drop(turn);
        self.prune(name, manifest.version, Some(manifest.fingerprint()))
    }

    /// Deletes the versions that the tables came from, but for the last few. Returns the others
    /// that are older than `version`, which has just been committed.
    fn prune(&self, name: &str, version: u64, fingerprint: Option<u32>) -> Result<Vec<u64>> {
        let folder = self.folder(name)?;
        let _turn = lock(&self.changing);
        self.tables.note_committed(name, version, fingerprint);
        let keep = self.tables.config.keep_snapshots;
        let expired = lock(&self.tables.history).expired(name, version, keep);
        for old in expired {
            // Someone may have put another version under that number since.
            let is_same = !folder.has_manifest(old.version)
                || folder.manifest_of(old.version).is_ok_and(|found| {
                    old.fingerprint.is_none_or(|known| known == found.fingerprint())
                });
            if is_same {
                folder.delete(old.version)?;
            }
            lock(&self.tables.history).forget(name, old.version);
        }
        let mut unrelated = Vec::new();
        for &other in folder.versions()?.range(..version) {
            if lock(&self.tables.history).contains(name, other) {
                continue;
            }
            if folder.has_files(other) {
                unrelated.push(other);
            } else {
                folder.remove_if_empty(other);
            }
        }
        if !unrelated.is_empty() {
            let versions = list(&unrelated);
            tracing::warn!(
                name,
                versions,
                "kept versions of a snapshot that the tables did not come from"
            );
        }
        Ok(unrelated)
    }

    fn check_may_replace(&self, old: &Manifest, new: &Manifest) -> Result<()> {
        if old.version >= new.version {
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                "a later save of this name finished first",
            ));
        }
        // Servers that restarted empty must not hide the version that would refill them.
        let is_kept = |name: &str| new.tables.iter().any(|table| table.definition.name == name);
        let mut names = old.tables.iter().map(|table| &table.definition.name);
        match names.find(|name| !is_kept(name) && !self.tables.was_deleted(name)) {
            Some(name) => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!(
                    "the snapshot holds table {name:?}, which this save lacks; restore it first, or save under another name"
                ),
            )),
            None => Ok(()),
        }
    }
}

/// Restoring, listing and deleting.
impl Snapshots {
    pub(super) fn manifest(&self, name: &str, version: Option<u64>) -> Result<Manifest> {
        self.folder(name)?.manifest(version)
    }

    /// Builds this server's shard of each table, from whichever files hold its `rows`.
    pub(super) fn load(
        &self,
        name: &str,
        mut manifest: Manifest,
        rows: Vec<Range<usize>>,
    ) -> Result<Loaded> {
        let folder = self.folder(name)?;
        // A client of the first release passes a manifest on without the fields that it lacks.
        if manifest.format != Format::FIRST && manifest.checksum.is_none() {
            manifest = folder.manifest_of(manifest.version)?;
        }
        manifest.check()?;
        folder.check_lists_all(&manifest)?;
        if rows.len() != manifest.tables.len() {
            return Err(Error::invalid("the restore does not give rows for each table"));
        }
        let fingerprint = manifest.fingerprint();
        let mut entries = Vec::new();
        for (index, (table, rows)) in manifest.tables.iter().zip(rows).enumerate() {
            let fill = |shard: &mut Shard| fill_shard(shard, &folder, &manifest, index);
            let built = self.tables.build(table.definition.clone(), rows, Init::Zeros, fill);
            let entry = built.map_err(|error| self.explain_no_room(error, &manifest))?;
            *lock(&entry.origin) = Some(Origin { fingerprint, restored: true });
            entries.push(entry);
        }
        // The manifest that came may lack fields, and then its fingerprint is not the file's.
        let on_disk = folder.manifest_of(manifest.version).ok();
        let fingerprint = on_disk.as_ref().map(Manifest::fingerprint);
        let mut versions = on_disk.map_or(manifest.parents, |on_disk| on_disk.parents);
        versions.push(Parent { version: manifest.version, fingerprint });
        Ok(Loaded { name: name.to_owned(), versions, entries })
    }

    /// Serves what was loaded, in place of any tables of the same names. It does not block.
    pub(super) fn install(&self, Loaded { name, versions, entries }: Loaded) {
        self.tables.install_restored(&name, versions, entries);
    }

    /// Restores this server's own part, before it serves anyone.
    pub(super) fn start_from(&self, start: &StartSnapshot) -> Result<()> {
        let manifest = self.manifest(&start.name, start.version)?;
        let servers = start.servers.map_or(manifest.servers, |servers| servers as usize);
        let id = start.server_id.or((servers == 1).then_some(0)).ok_or_else(|| {
            Error::invalid(format!("it is split over {servers} servers; say which this is with StartSnapshot::server_id"))
        })?;
        if id as usize >= servers || servers > 1 << 16 {
            return Err(Error::invalid(format!(
                "there is no server {id} among {servers}; if the store has more now, say how many with StartSnapshot::servers"
            )));
        }
        let rows = manifest.place(servers)?.swap_remove(id as usize);
        self.install(self.load(&start.name, manifest, rows)?);
        Ok(())
    }

    pub(super) fn directory(&self) -> Result<SnapshotDirectory> {
        SnapshotDirectory::open(self.root()?)
    }

    pub(super) fn delete(&self, name: &str, version: u64) -> Result<()> {
        let _turn = lock(&self.changing);
        lock(&self.tables.history).forget(name, version);
        self.directory()?.delete(name, version)
    }

    /// Adds to an error for lack of memory that the live tables are in the way, if they are.
    fn explain_no_room(&self, error: Error, manifest: &Manifest) -> Error {
        let names = manifest.tables.iter().map(|table| &table.definition.name);
        let live = list(names.filter(|name| self.tables.has(name)).map(|name| format!("{name:?}")));
        if live.is_empty() || !matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::OutOfMemory)
        {
            return error;
        }
        error.note(&format!(
            "a restore keeps the live tables until all is loaded, so verify the snapshot, delete {live} and restore again, or raise the memory limit"
        ))
    }

    fn folder(&self, name: &str) -> Result<Folder> {
        Folder::new(self.root()?, name)
    }

    fn root(&self) -> Result<&Path> {
        let none = || {
            Error::new(
                ErrorKind::Refused,
                "the server has no snapshot directory; start it with one",
            )
        };
        self.tables.config.snapshots.as_deref().ok_or_else(none)
    }
}
