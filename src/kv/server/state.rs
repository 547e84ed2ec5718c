//! What all calls to a KV server share.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{
    config::ServerConfig, ledgers::Sessions, sharing::Sharing, snapshots::Snapshots, tables::Tables,
};
use crate::{
    Error, ErrorKind, Result,
    budget::Budget,
    per_process::random_id,
    pipe::ServiceTasks,
    telemetry::catalog::{KV_CALLS_LIMIT, KV_CALLS_USED},
};

pub(super) struct State {
    /// Random for each life of a server, so that a restart is never mistaken for a reconnect.
    pub(super) incarnation: u64,
    pub(super) tables: Arc<Tables>,
    pub(super) snapshots: Arc<Snapshots>,
    pub(super) sessions: Sessions,
    pub(super) sharing: Sharing,
    /// The memory for calls is in two parts, since a request is held while its reply waits for room.
    /// The second has the rows of pushes and of replies.
    pub(super) request_memory: Arc<Budget>,
    pub(super) row_memory: Arc<Budget>,
    pub(super) asked_to_stop: CancellationToken,
    pub(super) closing: CancellationToken,
}

impl State {
    pub(super) fn new(config: ServerConfig, call_memory: u64, tasks: ServiceTasks) -> Self {
        let sessions = Sessions::new(config.clients);
        let tables = Arc::new(Tables::new(config));
        let levels = [&KV_CALLS_LIMIT, &KV_CALLS_USED];
        Self {
            incarnation: random_id(),
            snapshots: Arc::new(Snapshots::new(tables.clone())),
            tables,
            sessions,
            sharing: Sharing::new(tasks),
            request_memory: Budget::reported(call_memory / 8, levels),
            row_memory: Budget::reported(call_memory - call_memory / 8, levels),
            asked_to_stop: CancellationToken::new(),
            closing: CancellationToken::new(),
        }
    }

    pub(super) fn check_incarnation(&self, known: u64) -> Result<()> {
        if known != self.incarnation {
            let text = "the KV server has restarted, and lost its tables; connect again, then create or restore them";
            return Err(Error::new(ErrorKind::PeerLost, text));
        }
        Ok(())
    }
}
