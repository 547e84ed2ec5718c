//! The KV store's server. It runs wholly on the network's threads.

use std::{collections::BTreeMap, path::PathBuf};

use pyo3::{prelude::*, types::PyDict};
use tensorduct::{
    Error,
    kv::{Access, Server, ServerConfig, StartSnapshot},
};

use crate::{
    arguments::Settings, closable::Closable, cluster::is_known_as, endpoint::Endpoint,
    future::Future, handle::Handle, kv_spec::TableSpec, shared_tensor::SharedTensor,
};

#[pyclass(frozen, weakref)]
pub struct KvServer {
    server: Handle<Closable<Server>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl KvServer {
    #[staticmethod]
    fn serve(
        endpoint: &Endpoint,
        address: String,
        clients: u32,
        restore: Option<String>,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Future> {
        let mut config = Settings { keywords, builder: ServerConfig::new(clients) }
            .set("memory_limit", ServerConfig::memory_limit)?
            .set("call_memory", ServerConfig::call_memory)?
            .set("snapshot_dir", |config, path: PathBuf| config.snapshot_directory(path))?
            .set("keep_snapshots", ServerConfig::keep_snapshots)?
            .set("allow_shutdown", ServerConfig::allow_shutdown)?
            .set("access", restrict)?
            .builder;
        if let Some(name) = restore {
            let snapshot = Settings { keywords, builder: StartSnapshot::new(name) }
                .set("server_id", StartSnapshot::server_id)?
                .set("servers", StartSnapshot::servers)?;
            config = config.restore(snapshot.builder);
        }
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let server = Server::serve(&endpoint, address, config).await?;
            let address = server.local_addr().to_string();
            Ok(Self { server: Handle::new(Closable::new("server", server), network), address })
        })
    }

    /// `shard` is this server's id, and how many there are.
    fn create(&self, spec: &TableSpec, shard: Option<(u32, u32)>) -> PyResult<Future> {
        let spec = spec.0.clone();
        self.server.run(|server| {
            server.shared(move |server| async move {
                let memory = match shard {
                    Some((id, servers)) => server.create_shard(spec, id, servers).await,
                    None => server.create(spec).await,
                };
                memory.map(|memory| memory.map(SharedTensor))
            })
        })
    }

    fn shutdown_requested(&self) -> PyResult<Future> {
        self.server.run(|server| {
            server.shared(|server| async move {
                server.shutdown_requested().await;
                Ok::<_, Error>(())
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.server.run(|server| async move {
            let Some(server) = server.take().await else { return Ok(()) };
            Ok(server.shutdown().await?)
        })
    }
}

/// `levels` has 0 for a name that may read, 1 if it may also write, and 2 if it may do anything.
fn restrict(config: ServerConfig, levels: BTreeMap<String, u8>) -> ServerConfig {
    config.authorize(move |peer, access, _| {
        let needed = match access {
            Access::Read => 0,
            Access::Write => 1,
            _ => 2,
        };
        levels.iter().any(|(name, &level)| level >= needed && is_known_as(peer, name))
    })
}
