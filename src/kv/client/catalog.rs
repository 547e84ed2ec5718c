//! Creating, finding and deleting tables.

use std::{collections::BTreeMap, ops::Range};

use futures::{
    FutureExt,
    future::{join_all, try_join_all},
};

use super::{Client, Table, link::Patience};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        Init, TableSpec,
        protocol::{Create, Delete, Describe, ShardInfo, TableRef},
    },
    text::list,
};

impl Client {
    /// Creates a table. If one of that name, dtype, shape, rule and placement exists, this opens
    /// it and keeps its data, so every client may create the same table. Any other is an error.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some shards may exist. Creating the table again completes it.
    pub async fn create(&self, spec: TableSpec) -> Result<Table> {
        let shards = spec.shards(self.num_servers() as usize)?;
        if spec.definition.refuse_non_finite || !spec.definition.suits_first_release() {
            self.links().iter().try_for_each(|link| link.check_recent())?;
        }
        let name = &spec.definition.name;
        let found = self.describe(Some(name)).await?.remove(name).unwrap_or_default();
        // Once a table has been whole, a missing shard is lost data, and is not made afresh.
        if !found.iter().any(|(_, info)| info.complete) {
            self.make_shards(&spec, shards.clone()).await?;
        }
        let confirms = self.links().iter().zip(shards).map(|(link, (rows, _))| {
            link.call(
                Create { definition: spec.definition.clone(), rows, init: None },
                Patience::UNLIMITED,
            )
        });
        let confirmed = try_join_all(confirms.collect::<Vec<_>>()).await?;
        Table::new(self, confirmed.into_iter().map(|(info, _)| info).enumerate().collect())
    }

    async fn make_shards(&self, spec: &TableSpec, shards: Vec<(Range<usize>, Init)>) -> Result<()> {
        let create = |(server, (rows, init))| {
            let create = Create { definition: spec.definition.clone(), rows, init: Some(init) };
            self.link(server).call(create, Patience::UNLIMITED).map(move |result| (server, result))
        };
        // Every server records the name, and the first decides between rival definitions.
        let mut creates: Vec<_> = shards.into_iter().enumerate().map(create).collect();
        let first = creates.remove(0).await;
        first.1.as_ref().map_err(Error::clone)?;
        let mut results = join_all(creates).await;
        results.push(first);

        if let Some(error) = results.iter().find_map(|(_, result)| result.as_ref().err()) {
            // Only a refusal that every creator will meet is undone. After any other failure,
            // another client may have completed the table and begun to use it.
            let lasting = matches!(
                error.kind(),
                ErrorKind::TooLarge
                    | ErrorKind::OutOfMemory
                    | ErrorKind::AlreadyExists
                    | ErrorKind::NotFound
            );
            let made = results.iter().filter_map(|(server, result)| match result {
                Ok((info, true)) if lasting => Some(self.delete_shard(*server, info, true)),
                _ => None,
            });
            join_all(made.collect::<Vec<_>>()).await;
            return Err(error.clone());
        }
        Ok(())
    }

    /// Opens the table called `name`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn table(&self, name: &str) -> Result<Table> {
        Table::new(self, self.find(name).await?)
    }

    /// Opens every table that this client may read, in the order of their names.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn tables(&self) -> Result<Vec<Table>> {
        self.describe(None).await?.into_values().map(|shards| Table::new(self, shards)).collect()
    }

    /// Deletes the table called `name`, after this client's earlier pushes to it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some shards may be left. Deleting again removes them.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let shards = self.find(name).await?;
        let deletes: Vec<_> =
            shards.iter().map(|(server, info)| self.delete_shard(*server, info, false)).collect();
        join_all(deletes).await.into_iter().collect()
    }

    async fn delete_shard(
        &self,
        server: usize,
        info: &ShardInfo,
        unless_complete: bool,
    ) -> Result<()> {
        let table = TableRef { name: info.definition.name.clone(), generation: info.generation };
        self.link(server).call(Delete { table, unless_complete }, self.patience).await
    }

    pub(super) async fn find(&self, name: &str) -> Result<Vec<(usize, ShardInfo)>> {
        if let Some(shards) = self.describe(Some(name)).await?.remove(name) {
            return Ok(shards);
        }
        let known = list(self.describe(None).await?.keys().map(|name| format!("{name:?}")));
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no table {name:?}; the servers have [{known}]"),
        ))
    }

    async fn describe(
        &self,
        name: Option<&str>,
    ) -> Result<BTreeMap<String, Vec<(usize, ShardInfo)>>> {
        let calls = self
            .links()
            .iter()
            .map(|link| link.call(Describe { name: name.map(str::to_owned) }, self.patience));
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        for (server, shards) in try_join_all(calls).await?.into_iter().enumerate() {
            for info in shards {
                tables.entry(info.definition.name.clone()).or_default().push((server, info));
            }
        }
        Ok(tables)
    }
}
