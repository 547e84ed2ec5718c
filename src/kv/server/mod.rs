//! The KV server.

mod apply;
mod column;
mod config;
mod first_values;
#[cfg(test)]
mod gate_tests;
mod handlers;
mod heavy;
mod history;
mod keys;
mod ledgers;
mod lookahead;
mod memory;
mod optimizer;
mod pages;
mod pull;
mod sessions;
pub(crate) mod shard;
mod shard_files;
mod sharing;
mod snapshots;
mod state;
mod tables;
mod update_counts;

use std::{fmt, net::SocketAddr, sync::Arc};

pub use config::{Access, ServerConfig, StartSnapshot};
use state::State;

use super::{SERVICE, TableSpec, protocol::Create};
use crate::{
    Endpoint, Error, Result, SharedTensor, ToAddress, rpc, sync::blocking, tensor::available_memory,
};

/// The default for [`ServerConfig::call_memory`], where memory is plentiful.
const CALL_MEMORY: u64 = 1 << 30;

/// Holds shards of tables, and serves them until it is shut down or dropped. It outlives its
/// clients. The [module](super) has an example.
#[must_use = "dropping a server stops it"]
pub struct Server {
    rpc: rpc::Server,
    state: Arc<State>,
}

impl Server {
    /// Starts to serve on `address`, which other services of `endpoint` may share.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn serve(
        endpoint: &Endpoint,
        address: impl ToAddress,
        config: ServerConfig,
    ) -> Result<Self> {
        if config.clients > 1 << 20 {
            return Err(Error::invalid(format!(
                "{} clients are more than the 1048576 allowed",
                config.clients
            )));
        }
        if let Some(directory) = &config.snapshots {
            let failed =
                |error| Error::io(format!("cannot use {directory:?} for snapshots"), error);
            std::fs::create_dir_all(directory).map_err(failed)?;
        }
        if config.keep_snapshots == 0 {
            return Err(Error::invalid("keep_snapshots must be at least 1"));
        }
        // The default limit on tables leaves this tenth.
        let default =
            || available_memory().map_or(CALL_MEMORY, |bytes| CALL_MEMORY.min(bytes / 10));
        let call_memory = config.call_memory.unwrap_or_else(default);
        let start = config.start_snapshot.clone();
        let state = Arc::new(State::new(config, call_memory, endpoint.service_tasks()));
        if let Some(start) = start {
            let snapshots = state.snapshots.clone();
            let doing = format!("cannot start from the snapshot {:?}", start.name);
            blocking(move || snapshots.start_from(&start))
                .await
                .map_err(|error| error.context(doing))?;
        }
        let rpc = handlers::router(state.clone()).serve_service(endpoint, address, SERVICE).await?;
        Ok(Self { rpc, state })
    }

    /// The address that clients connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.rpc.local_addr()
    }

    /// Creates a table that lives on this server alone, or keeps an equal one. If it is shared,
    /// returns its memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future creates nothing.
    pub async fn create(&self, spec: TableSpec) -> Result<Option<SharedTensor>> {
        let spec = match spec.placement {
            super::Placement::Server(_) => spec.placement(super::Placement::Even),
            _ => spec,
        };
        self.create_shard(spec, 0, 1).await
    }

    /// As [`create`](Self::create), for the rows that `spec` places on server `id` of `servers`.
    /// Each of the other servers must do the same. After a restart this makes the rows afresh,
    /// beside the others' trained rows, so restore a snapshot then.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future creates nothing.
    pub async fn create_shard(
        &self,
        spec: TableSpec,
        id: u32,
        servers: u32,
    ) -> Result<Option<SharedTensor>> {
        let shard = spec.shards(servers as usize)?.into_iter().nth(id as usize);
        let (rows, init) = shard
            .ok_or_else(|| Error::invalid(format!("there is no server {id} among {servers}")))?;
        let TableSpec { definition, init: whole, .. } = spec;
        drop(whole);
        let (entry, _) =
            self.state.tables.create(Create { definition, rows, init: Some(init) }).await?;
        Ok(match entry.shard.read().await.values() {
            column::Column::Shared(segment) => Some(segment.clone()),
            _ => None,
        })
    }

    /// Resolves once a client has asked the server to shut down, and was allowed to. The server
    /// goes on until [`shutdown`](Self::shutdown) is called.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn shutdown_requested(&self) {
        self.state.asked_to_stop.cancelled().await;
    }

    /// Tells every client, and gives calls in flight
    /// [`Config::shutdown_grace`](crate::Config::shutdown_grace) to end.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the server at once.
    pub async fn shutdown(self) -> Result<()> {
        self.state.closing.cancel();
        self.rpc.shutdown().await
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("addr", &self.local_addr()).finish_non_exhaustive()
    }
}
