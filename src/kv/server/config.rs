//! A KV server's settings.

use std::{collections::HashMap, fmt, path::PathBuf, sync::Arc};

use crate::{DType, Element, Error, ErrorKind, Identity, Result};

/// A registered function, on the bytes of a row and of its update.
pub(super) type RowFunction = Arc<dyn Fn(&mut [u8], &[u8]) + Send + Sync>;

type Authorize = Arc<dyn Fn(&Identity, Access, Option<&str>) -> bool + Send + Sync>;

/// Settings for a [`Server`](super::Server).
///
/// ```
/// use tensorduct::kv::{Access, ServerConfig};
///
/// let config = ServerConfig::new(8)
///     .snapshot_directory("/data/snapshots")
///     .function("max", |row: &mut [f32], update: &[f32]| {
///         row.iter_mut().zip(update).for_each(|(old, new)| *old = old.max(*new));
///     })
///     .authorize(|peer, access, _table| access != Access::Admin || peer.has_name("chief"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct ServerConfig {
    pub(super) clients: u32,
    pub(super) memory_limit: Option<u64>,
    pub(super) snapshots: Option<PathBuf>,
    pub(super) keep_snapshots: usize,
    pub(super) start_snapshot: Option<StartSnapshot>,
    pub(super) call_memory: Option<u64>,
    pub(super) allow_shutdown: bool,
    pub(super) functions: HashMap<(String, DType), RowFunction>,
    authorize: Option<Authorize>,
}

/// A snapshot that a server restores by itself, before it serves anyone.
///
/// ```
/// use tensorduct::kv::{ServerConfig, StartSnapshot};
///
/// let start = StartSnapshot::new("latest").server_id(1);
/// let config = ServerConfig::new(8).snapshot_directory("/data/snapshots").restore(start);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct StartSnapshot {
    pub(super) name: String,
    pub(super) version: Option<u64>,
    pub(super) server_id: Option<u32>,
    pub(super) servers: Option<u32>,
}

/// What a client wants to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Pull or describe a table. With no table: connect.
    Read,
    /// Push to a table, or attach its shared memory. With no table: hold a rank.
    Write,
    /// Create or delete a table. With no table: use snapshots, or shut down.
    Admin,
}

impl ServerConfig {
    /// A server whose barriers are over the ranks `0..clients`.
    pub fn new(clients: u32) -> Self {
        Self {
            clients,
            memory_limit: None,
            snapshots: None,
            keep_snapshots: 3,
            start_snapshot: None,
            call_memory: None,
            allow_shutdown: false,
            functions: HashMap::new(),
            authorize: None,
        }
    }

    /// Sets the most bytes of tables and optimizer state. The default is nine tenths of the memory
    /// that is available when the server starts. Whatever the limit, a table is refused if the host
    /// does not have the memory for it when it is created.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Sets where snapshots are kept. Without it, saving and restoring are refused.
    pub fn snapshot_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.snapshots = Some(directory.into());
        self
    }

    /// Sets how many versions of a snapshot are kept, of those that the tables came from. The
    /// default is 3, and the least 1. Versions that they did not come from are always kept.
    pub fn keep_snapshots(mut self, count: usize) -> Self {
        self.keep_snapshots = count;
        self
    }

    /// Has the server start with the tables of a snapshot. It fails to start if it cannot.
    pub fn restore(mut self, snapshot: StartSnapshot) -> Self {
        self.start_snapshot = Some(snapshot);
        self
    }

    /// Sets the most bytes of pushes, requests and replies in flight. A reply counts before it is
    /// built. Calls past the limit wait their turn, one that is larger than it runs alone, and those
    /// of at most 64 KiB never wait. The default is 1 GiB, or a tenth of the available memory if
    /// that is less. Pushes that arrive ahead of their turn count against
    /// [`Config::endpoint_memory_budget`](crate::Config::endpoint_memory_budget) instead.
    pub fn call_memory(mut self, bytes: u64) -> Self {
        self.call_memory = Some(bytes);
        self
    }

    /// Lets a client shut the server down. By default it may not.
    pub fn allow_shutdown(mut self, allow: bool) -> Self {
        self.allow_shutdown = allow;
        self
    }

    /// Registers `update` for tables of `T` whose rule is [`Rule::Function`](crate::kv::Rule::Function)
    /// of `name`. It gets a row and what was pushed for it, for each id in turn. If it panics,
    /// the push changes nothing.
    pub fn function<T: Element>(
        mut self,
        name: impl Into<String>,
        update: impl Fn(&mut [T], &[T]) + Send + Sync + 'static,
    ) -> Self {
        let on_bytes = move |row: &mut [u8], pushed: &[u8]| {
            update(bytemuck::checked::cast_slice_mut(row), bytemuck::checked::cast_slice(pushed));
        };
        self.functions.insert((name.into(), T::DTYPE), Arc::new(on_bytes));
        self
    }

    /// Refuses each request for which `allow` returns false, given the caller, the access and the
    /// table. It must not block. By default every authenticated peer may do everything.
    pub fn authorize(
        mut self,
        allow: impl Fn(&Identity, Access, Option<&str>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.authorize = Some(Arc::new(allow));
        self
    }

    pub(super) fn permit(&self, who: &Identity, access: Access, table: Option<&str>) -> Result<()> {
        if self.authorize.as_ref().is_none_or(|allow| allow(who, access, table)) {
            return Ok(());
        }
        let what = table.map_or("this server".to_owned(), |name| format!("table {name:?}"));
        Err(Error::new(
            ErrorKind::PermissionDenied,
            format!("{who} has no {access:?} access to {what}"),
        ))
    }
}

impl StartSnapshot {
    /// The newest version of the snapshot `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), version: None, server_id: None, servers: None }
    }

    /// Picks another version than the newest.
    pub fn version(mut self, version: u64) -> Self {
        self.version = Some(version);
        self
    }

    /// Says which of the store's servers this is. It is needed unless there is only one.
    pub fn server_id(mut self, id: u32) -> Self {
        self.server_id = Some(id);
        self
    }

    /// Says how many servers the store has now. By default it has as many as saved the snapshot.
    pub fn servers(mut self, count: u32) -> Self {
        self.servers = Some(count);
        self
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerConfig")
            .field("clients", &self.clients)
            .field("memory_limit", &self.memory_limit)
            .field("snapshots", &self.snapshots)
            .field("keep_snapshots", &self.keep_snapshots)
            .field("start_snapshot", &self.start_snapshot)
            .field("call_memory", &self.call_memory)
            .field("allow_shutdown", &self.allow_shutdown)
            .finish_non_exhaustive()
    }
}
