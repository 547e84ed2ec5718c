//! Leading the servers through a save or a restore.

use std::{ops::Range, time::Duration};

use futures::future::{join_all, try_join_all};

use super::{Client, Table};
use crate::{
    Error, Result,
    kv::{
        Placement,
        manifest::{FORMAT, Manifest, SavedShard, SavedTable, file_name},
        protocol::{ReadManifest, Restore, Save, Stage},
    },
};

impl Client {
    /// Saves every table, with its optimizer's state, as the snapshot `name` in the servers'
    /// snapshot directory. An earlier snapshot of that name stays whole until this one is.
    ///
    /// It includes this client's earlier pushes. It is consistent across servers if no client
    /// pushes meanwhile, as between two barriers.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the name holds the old snapshot or the new one, whole.
    pub async fn save(&self, name: &str) -> Result<()> {
        let tables = self.tables().await?;
        let stage = |server, stage| {
            self.link(server).call(Save { name: name.to_owned(), stage }, Duration::MAX)
        };
        let everywhere = |each: &dyn Fn(usize) -> Stage| {
            join_all(
                (0..self.links().len())
                    .map(|server| stage(server, each(server)))
                    .collect::<Vec<_>>(),
            )
        };

        let version = stage(0, Stage::Begin).await?;
        let writes = everywhere(&|server| {
            let here = tables.iter().enumerate().filter_map(|(index, table)| {
                Some((
                    index,
                    table.layout.shards.iter().find(|shard| shard.server == server)?.table.clone(),
                ))
            });
            Stage::Write { version, tables: here.collect() }
        });
        // What a server that has gone cannot discard, the next save prunes.
        let discard = || {
            let discards = everywhere(&|_| Stage::Discard(version));
            tokio::time::timeout(Duration::from_secs(2), discards)
        };
        if let Some(error) = writes.await.into_iter().find_map(Result::err) {
            let _ = discard().await;
            return Err(error);
        }
        let saved = tables.iter().enumerate().map(|(index, table)| saved(version, index, table));
        let manifest = Manifest {
            format: FORMAT,
            version,
            servers: self.links().len(),
            tables: saved.collect(),
        };
        if let Err(error) = stage(0, Stage::Commit(manifest)).await {
            // After any failure but a refusal, the manifest may name this version.
            if error.kind() == crate::ErrorKind::AlreadyExists {
                let _ = discard().await;
            }
            return Err(error);
        }
        let prunes = everywhere(&|_| Stage::Prune(version));
        for error in prunes.await.into_iter().filter_map(Result::err) {
            tracing::warn!(%error, "the snapshot is saved, but an older one is left");
        }
        Ok(())
    }

    /// Loads the snapshot `name`, in place of any tables of the same names, and opens its tables.
    ///
    /// With as many servers as saved it, each gets its old rows. Otherwise tables are split evenly
    /// anew, and the servers must see each other's files. No table changes until every server has
    /// loaded its part, so both must fit in memory.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped in its last round trip, only some servers may have switched.
    /// Restoring again mends that.
    pub async fn restore(&self, name: &str) -> Result<Vec<Table>> {
        self.settle().await;
        let manifest =
            self.link(0).call(ReadManifest { name: name.to_owned() }, self.timeout).await?;
        manifest.check()?;
        let servers = self.links().len();
        let layouts = manifest.tables.iter().map(|table| place(table, manifest.servers, servers));
        let layouts = layouts.collect::<Result<Vec<_>>>()?;

        let loads = self.links().iter().map(|link| {
            let rows = layouts.iter().map(|layout| layout[link.id as usize].clone()).collect();
            let request =
                link.address(Restore { name: name.to_owned(), manifest: manifest.clone(), rows });
            async move {
                let load = async {
                    let (sender, mut receiver) = link.rpc.stream_without_deadline(request).await?;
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
                sender
                    .send(())
                    .await
                    .and(receiver.recv().await.map_err(Error::from))
                    .map_err(|error| link.blame(error))
            });
        }
        join_all(switches).await.into_iter().collect::<Result<Vec<_>>>()?;
        let opens: Vec<_> =
            manifest.tables.iter().map(|table| self.table(&table.definition.name)).collect();
        try_join_all(opens).await
    }
}

fn saved(version: u64, index: usize, table: &Table) -> SavedTable {
    let shards = table.layout.shards.iter().map(|shard| SavedShard {
        server: shard.server,
        rows: shard.rows.clone(),
        file: file_name(version, index, &shard.rows),
    });
    SavedTable { definition: table.layout.definition.clone(), shards: shards.collect() }
}

/// Each server's rows of a table that was saved by `before` servers.
fn place(table: &SavedTable, before: usize, servers: usize) -> Result<Vec<Range<usize>>> {
    let rows = table.definition.shape[0];
    match &table.shards[..] {
        [only] if before > 1 => {
            Placement::Server((only.server % servers) as u32).ranges(rows, servers)
        }
        shards if before == servers => {
            // A server with no rows gets the empty range that creating the table would give it.
            let of = |server, end: &mut usize| {
                let rows = shards
                    .iter()
                    .find(|shard| shard.server == server)
                    .map_or(*end..*end, |shard| shard.rows.clone());
                *end = rows.end;
                rows
            };
            Ok((0..servers).scan(0, |end, server| Some(of(server, end))).collect())
        }
        _ => Placement::Even.ranges(rows, servers),
    }
}
