//! Leading the servers through a save or a restore.

use std::{collections::BTreeSet, time::Duration};

use futures::future::{join_all, try_join_all};

use super::{
    Client, Table,
    link::{Link, Patience},
};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        SnapshotVersion,
        protocol::{
            Commit, DeleteSnapshot, Finish, ListSnapshots, REVISION, ReadManifest, Restore, Save,
            Stage, TableRef, WriteShards, Written,
        },
        snapshot::{Format, Manifest, SavedShard, SavedTable, file_name},
    },
    text::list,
};

/// How long a failed save waits for its files to be discarded. A later save deletes any that a
/// server which has gone leaves behind.
const DISCARD_PATIENCE: Patience = Patience::Within(Duration::from_secs(2));

/// What a save did.
#[derive(Debug, Clone)]
pub struct SaveReport {
    version: u64,
    unrelated: Vec<u64>,
}

impl SaveReport {
    /// The number of the version that it wrote.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The older versions that the tables did not come from, and that are therefore kept until you
    /// delete them. If you meant to go on from one of these, a restore was missed.
    pub fn unrelated_versions(&self) -> &[u64] {
        &self.unrelated
    }
}

impl Client {
    /// Saves every table, with its optimizer's state and settings, as a new version of the snapshot `name` in
    /// the servers' snapshot directory.
    ///
    /// It includes this client's earlier pushes. It is consistent across servers if no client
    /// pushes meanwhile, as between two barriers.
    ///
    /// Of the versions that these tables came from, the [last few](crate::kv::ServerConfig::keep_snapshots)
    /// are kept. Any other version is kept too, with a warning in the log.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the newest version is the old one or the new one, whole.
    pub async fn save(&self, name: &str) -> Result<()> {
        self.save_with_report(name).await.map(drop)
    }

    /// As [`save`](Self::save), and says what it did.
    ///
    /// # Cancel safety
    ///
    /// As for [`save`](Self::save).
    pub async fn save_with_report(&self, name: &str) -> Result<SaveReport> {
        let tables = self.tables().await?;
        let all_are_recent = self.links().iter().all(|link| link.ends.revision >= REVISION);
        let format = if all_are_recent { Format::CHECKSUMMED } else { Format::FIRST };
        let version = self.link(0).call(stage(name, Stage::Begin), Patience::UNLIMITED).await?;
        let mut manifest = plan(&tables, format, version, self.links().len());

        let writes = self.links().iter().map(|link| write(link, name, &manifest, &tables));
        let written: Result<Vec<_>> =
            join_all(writes.collect::<Vec<_>>()).await.into_iter().collect();
        let written = match written {
            Ok(written) => written,
            Err(error) => return Err(self.discard(name, version, error).await),
        };
        // One server may have restarted and made its rows afresh.
        let mut sources = written[0].sources.clone();
        sources.retain(|source| written.iter().all(|server| server.sources.contains(source)));
        let mut files: Vec<_> =
            written.into_iter().map(|server| server.files.into_iter()).collect();
        for shard in manifest.tables.iter_mut().flat_map(|table| &mut table.shards) {
            if let Some(file) = files[shard.server].next() {
                shard.checksum = Some(file.checksum);
                shard.settings = file.settings;
            }
        }

        let manifest = match commit(self.link(0), name, manifest, &sources).await {
            Ok(manifest) => manifest,
            // After any failure but a refusal, the manifest may name this version.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(self.discard(name, version, error).await);
            }
            Err(error) => return Err(error),
        };
        let finishes: Vec<_> =
            self.links().iter().map(|link| finish(link, name, &manifest, &sources)).collect();
        let mut unrelated = BTreeSet::new();
        for finished in join_all(finishes).await {
            match finished {
                Ok(versions) => unrelated.extend(versions),
                Err(error) => {
                    tracing::warn!(%error, "the snapshot is saved, but a server has not tidied up")
                }
            }
        }
        // A server may have seen the last files of a version that another was deleting.
        unrelated.retain(|version| !sources.contains(version));
        if !unrelated.is_empty() {
            let versions = list(&unrelated);
            tracing::warn!(
                name,
                versions,
                "saved tables that did not come from these versions, which are kept"
            );
        }
        Ok(SaveReport { version, unrelated: unrelated.into_iter().collect() })
    }

    /// Loads the newest version of the snapshot `name`, in place of any tables of the same names,
    /// and opens its tables.
    ///
    /// With as many servers as saved it, each gets its old rows. Otherwise tables are split evenly
    /// anew, and the servers must see each other's files. No table changes until every server has
    /// loaded and checked its part, so both must fit in memory. A damaged file is an error that
    /// names it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped in its last round trip, only some servers may have switched.
    /// Restoring again mends that.
    pub async fn restore(&self, name: &str) -> Result<Vec<Table>> {
        self.load(name, None).await
    }

    /// As [`restore`](Self::restore), for the version with this number. Later versions stay until
    /// you delete them.
    ///
    /// # Cancel safety
    ///
    /// As for [`restore`](Self::restore).
    pub async fn restore_version(&self, name: &str, version: u64) -> Result<Vec<Table>> {
        self.link(0).check_recent()?;
        self.load(name, Some(version)).await
    }

    /// Every version of every snapshot that server 0 has, by name and then from the oldest.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotVersion>> {
        self.link(0).check_recent()?;
        self.link(0).call(ListSnapshots {}, self.patience).await
    }

    /// Deletes one version of the snapshot `name`, on every server. If it is the newest, the one
    /// before takes its place.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some of its files may be left. Deleting again removes them.
    pub async fn delete_snapshot(&self, name: &str, version: u64) -> Result<()> {
        self.links().iter().try_for_each(|link| link.check_recent())?;
        let mut absences = Vec::new();
        // One at a time, since they may share a directory.
        for link in self.links() {
            match link
                .call(DeleteSnapshot { name: name.to_owned(), version }, Patience::UNLIMITED)
                .await
            {
                Err(error) if error.kind() == ErrorKind::NotFound => absences.push(error),
                result => result?,
            }
        }
        if absences.len() == self.links().len() { Err(absences.swap_remove(0)) } else { Ok(()) }
    }

    async fn load(&self, name: &str, version: Option<u64>) -> Result<Vec<Table>> {
        self.settle().await;
        let manifest = self
            .link(0)
            .call(ReadManifest { name: name.to_owned(), version }, self.patience)
            .await?;
        manifest.check()?;
        if manifest.format != Format::FIRST {
            // An older server would not check its files.
            self.links().iter().try_for_each(|link| link.check_recent())?;
        }
        let loads =
            self.links().iter().zip(manifest.place(self.links().len())?).map(|(link, rows)| {
                let request = link.address_after_steps(Restore {
                    name: name.to_owned(),
                    manifest: manifest.clone(),
                    rows,
                });
                async move {
                    let load = async {
                        let (sender, mut receiver) =
                            link.rpc.stream_without_deadline(request).await?;
                        receiver
                            .recv()
                            .await?
                            .ok_or_else(|| Error::protocol("the server loaded nothing"))?;
                        Ok((link, sender, receiver))
                    };
                    load.await.map_err(|error| link.blame(error))
                }
            });
        let loaded = try_join_all(loads.collect::<Vec<_>>()).await?;
        let mut switches = Vec::new();
        for (link, mut sender, mut receiver) in loaded {
            switches.push(async move {
                let sent = sender.send(()).await;
                sent.and(receiver.recv().await.map_err(Error::from))
                    .map_err(|error| link.blame(error))
            });
        }
        join_all(switches).await.into_iter().collect::<Result<Vec<_>>>()?;
        let opens: Vec<_> =
            manifest.tables.iter().map(|table| self.table(&table.definition.name)).collect();
        try_join_all(opens).await
    }

    /// Has the files of a save that failed with `error` removed, and returns `error`.
    async fn discard(&self, name: &str, version: u64, error: Error) -> Error {
        let mut discards = Vec::new();
        for link in self.links() {
            discards.push(link.call(stage(name, Stage::Discard(version)), DISCARD_PATIENCE));
        }
        join_all(discards).await;
        error
    }
}

fn stage(name: &str, stage: Stage) -> Save {
    Save { name: name.to_owned(), stage }
}

/// The manifest of `tables`, without what the servers will add.
fn plan(tables: &[Table], format: Format, version: u64, servers: usize) -> Manifest {
    let saved = tables.iter().enumerate().map(|(index, table)| {
        let shards = table.layout.shards.iter().map(|shard| SavedShard {
            server: shard.server,
            rows: shard.rows.clone(),
            file: file_name(version, index, &shard.rows),
            checksum: None,
            settings: None,
        });
        SavedTable { definition: table.layout.definition.clone(), shards: shards.collect() }
    });
    Manifest {
        format,
        version,
        servers,
        tables: saved.collect(),
        saved_at: None,
        parents: Vec::new(),
        checksum: None,
    }
}

/// Has one server write its shards. In format 1 it tells nothing of them.
async fn write(link: &Link, name: &str, manifest: &Manifest, tables: &[Table]) -> Result<Written> {
    let version = manifest.version;
    let mut here: Vec<(usize, TableRef)> = Vec::new();
    for (index, table) in tables.iter().enumerate() {
        let shard =
            table.layout.shards.iter().find(|shard| shard.server == link.ends.server as usize);
        here.extend(shard.map(|shard| (index, shard.table.clone())));
    }
    if manifest.format == Format::FIRST {
        link.call(stage(name, Stage::Write { version, tables: here }), Patience::UNLIMITED).await?;
        return Ok(Written::default());
    }
    let count = here.len();
    let written = link
        .call(WriteShards { name: name.to_owned(), version, tables: here }, Patience::UNLIMITED)
        .await?;
    if written.files.len() != count {
        return Err(link.blame(Error::protocol("the server did not give a checksum for each file")));
    }
    Ok(written)
}

/// Returns the manifest as server 0 has completed it.
async fn commit(
    link: &Link,
    name: &str,
    manifest: Manifest,
    sources: &BTreeSet<u64>,
) -> Result<Manifest> {
    if manifest.format == Format::FIRST {
        link.call(stage(name, Stage::Commit(manifest.clone())), Patience::UNLIMITED).await?;
        return Ok(manifest);
    }
    link.call(
        Commit { name: name.to_owned(), manifest, sources: sources.clone() },
        Patience::UNLIMITED,
    )
    .await
}

/// Has one server delete what is too old. Returns the versions that the tables did not come from.
async fn finish(
    link: &Link,
    name: &str,
    manifest: &Manifest,
    sources: &BTreeSet<u64>,
) -> Result<Vec<u64>> {
    if manifest.format != Format::FIRST {
        let finish =
            Finish { name: name.to_owned(), manifest: manifest.clone(), sources: sources.clone() };
        return link.call(finish, Patience::UNLIMITED).await;
    }
    // A server of the first release would delete every older version, so it is not asked.
    if link.ends.revision >= REVISION {
        link.call(stage(name, Stage::Prune(manifest.version)), Patience::UNLIMITED).await?;
    } else {
        tracing::warn!(
            name,
            server = link.ends.server,
            "this server keeps every version of the snapshot; upgrade it, or delete old ones by hand"
        );
    }
    Ok(Vec::new())
}
