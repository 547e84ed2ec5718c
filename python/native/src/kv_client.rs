//! The KV store's client.

use std::time::{Duration, UNIX_EPOCH};

use pyo3::prelude::*;
use tensorduct::kv::{self, SnapshotVersion};

use crate::{
    arguments::Seconds, close_on_drop::CloseOnDrop, cluster::Target, endpoint::Endpoint,
    future::Future, handle::Handle, kv_spec::TableSpec, kv_table::Table,
};

#[pyclass(frozen, weakref)]
pub struct KvClient(Handle<CloseOnDrop<kv::Client>>);

#[pymethods]
impl KvClient {
    #[staticmethod]
    fn connect(
        endpoint: &Endpoint,
        servers: Vec<Target>,
        rank: Option<u32>,
        timeout: Option<Seconds>,
    ) -> PyResult<Future> {
        let servers = Target::addresses(servers)?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let mut client = match rank {
                Some(rank) => kv::Client::connect(&endpoint, rank, servers).await?,
                None => kv::Client::connect_unranked(&endpoint, servers).await?,
            };
            if let Some(Seconds(timeout)) = timeout {
                client = client.with_timeout(timeout);
            }
            let client = CloseOnDrop::new(client, &network, |client| async {
                if let Err(error) = client.close().await {
                    tracing::warn!(%error, "a KV client was dropped before a failure was seen");
                }
            });
            Ok(Self(Handle::new(client, network)))
        })
    }

    fn create(&self, spec: &TableSpec) -> PyResult<Future> {
        let spec = spec.0.clone();
        let network = self.0.network()?;
        self.0.run(|client| async move { Ok(Table::new(client.create(spec).await?, &network)) })
    }

    fn table(&self, name: String) -> PyResult<Future> {
        let network = self.0.network()?;
        self.0.run(|client| async move { Ok(Table::new(client.table(&name).await?, &network)) })
    }

    fn tables(&self) -> PyResult<Future> {
        let network = self.0.network()?;
        self.0.run(|client| async move { Ok(Table::all(client.tables().await?, &network)) })
    }

    fn delete(&self, name: String) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(client.delete(&name).await?) })
    }

    fn flush(&self) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(client.flush().await?) })
    }

    fn barrier(&self, ranks: Option<Vec<u32>>, timeout: Seconds) -> PyResult<Future> {
        self.0.run(|client| async move {
            match ranks {
                Some(ranks) => Ok(client.barrier_among(ranks, timeout.0).await?),
                None => Ok(client.barrier_within(timeout.0).await?),
            }
        })
    }

    fn save(&self, name: String) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(client.save_with_report(&name).await?.version()) })
    }

    fn restore(&self, name: String, version: Option<u64>) -> PyResult<Future> {
        let network = self.0.network()?;
        self.0.run(|client| async move {
            let tables = match version {
                Some(version) => client.restore_version(&name, version).await?,
                None => client.restore(&name).await?,
            };
            Ok(Table::all(tables, &network))
        })
    }

    fn snapshots(&self) -> PyResult<Future> {
        self.0.run(|client| async move {
            Ok(client.snapshots().await?.iter().map(Snapshot::from).collect::<Vec<_>>())
        })
    }

    fn delete_snapshot(&self, name: String, version: u64) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(client.delete_snapshot(&name, version).await?) })
    }

    fn shutdown_servers(&self) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(client.shutdown_servers().await?) })
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(|client| async move { Ok(kv::Client::clone(&client).close().await?) })
    }
}

/// It becomes a `dict`.
#[derive(IntoPyObject)]
struct Snapshot {
    name: String,
    version: u64,
    is_newest: bool,
    tables: Vec<String>,
    saved_at: Option<f64>,
    problem: Option<String>,
}

impl From<&SnapshotVersion> for Snapshot {
    fn from(snapshot: &SnapshotVersion) -> Self {
        let age = snapshot.saved_at().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            name: snapshot.name().to_owned(),
            version: snapshot.version(),
            is_newest: snapshot.is_newest(),
            tables: snapshot.tables().to_vec(),
            saved_at: age.as_ref().map(Duration::as_secs_f64),
            problem: snapshot.problem().map(ToString::to_string),
        }
    }
}
