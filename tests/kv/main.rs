//! The KV store over real sockets and over the simulated network.
#![cfg(all(feature = "kv", feature = "sim"))]

#[path = "../common/mod.rs"]
pub mod common;
#[cfg(feature = "cli")]
#[path = "../process/mod.rs"]
pub mod process;

mod access;
mod barriers;
#[cfg(feature = "cli")]
mod commands;
mod damage;
mod faults;
mod keyed;
mod load;
mod model;
mod precision;
mod processes;
mod rules;
mod settings;
mod snapshots;
mod tables;
mod versions;

use std::net::SocketAddr;

use common::{Cluster, fails, ms};
use tensorduct::{
    DType, Endpoint, Error, ErrorKind, Role, Tensor,
    kv::{
        Access, Client, Init, Outcome, Placement, PushError, Rule, Server, ServerConfig, Table,
        TableSpec,
    },
};
use tokio::time::sleep;

/// The host of the client of rank 0. A server's host is its id plus one.
const CLIENT: u8 = 100;

/// Milliseconds of darkness that break a connection, and end while a client is still retrying.
const BREAK: u64 = 21_000;

/// Servers on a simulated network.
struct Rig {
    cluster: Cluster,
    servers: Vec<(Endpoint, Server)>,
}

impl Rig {
    async fn new(servers: u8, clients: u32) -> Self {
        Self::with(&Cluster::simulated(1, 0.0), servers, |_| ServerConfig::new(clients)).await
    }

    async fn with(cluster: &Cluster, count: u8, config: impl Fn(u8) -> ServerConfig) -> Self {
        let mut servers = Vec::new();
        for id in 0..count {
            let endpoint = cluster.endpoint(id + 1);
            let server = Server::serve(&endpoint, cluster.any_port(id + 1), config(id)).await;
            servers.push((endpoint, server.unwrap()));
        }
        Self { cluster: cluster.clone(), servers }
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(|(_, server)| server.local_addr()).collect()
    }

    async fn client(&self, rank: u8) -> Client {
        self.client_on(CLIENT + rank, rank.into()).await.unwrap()
    }

    async fn client_on(&self, host: u8, rank: u32) -> Result<Client, Error> {
        Client::connect(&self.cluster.endpoint(host), rank, self.addresses()).await
    }

    /// Kills a server, with no word to its clients, and starts an empty one on its port.
    async fn restart(&mut self, id: u8, config: ServerConfig) {
        let (endpoint, server) = self.servers.remove(id.into());
        let address = server.local_addr();
        self.cluster.set_dark(id + 1, true);
        drop(server);
        endpoint.shutdown().await;
        let endpoint = self.cluster.endpoint(id + 1);
        let server = Server::serve(&endpoint, address, config).await.unwrap();
        self.servers.insert(id.into(), (endpoint, server));
        self.cluster.set_dark(id + 1, false);
    }
}

/// A table of one f32 a row.
fn column(name: &str, rows: usize) -> TableSpec {
    TableSpec::new(name, DType::F32, &[rows])
}

fn floats(values: &[f32]) -> Tensor {
    values.to_vec().into()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.as_slice().unwrap().to_vec()
}

async fn all(table: &Table) -> Vec<f32> {
    values(&table.pull_all().await.unwrap())
}

/// Pushes to a table of one f32 a row, and waits for the outcome.
async fn apply(table: &Table, ids: &[i64], rows: &[f32]) -> Result<(), PushError> {
    table.push(ids, &floats(rows)).await.unwrap().await
}

fn outcomes(error: &PushError) -> Vec<(u32, &'static str)> {
    let word = |outcome: &Outcome| match outcome {
        Outcome::Applied => "applied",
        Outcome::NotApplied(_) => "not applied",
        Outcome::Unknown(_) => "unknown",
        other => panic!("{other:?} is a new outcome"),
    };
    error.shards().iter().map(|(server, outcome)| (*server, word(outcome))).collect()
}

/// Registers "picky", which adds, and panics at a negative number.
fn picky(config: ServerConfig) -> ServerConfig {
    config.function("picky", |row: &mut [f32], update: &[f32]| {
        row[0] += update[0];
        assert!(update[0] >= 0.0, "a negative update");
    })
}

fn picky_column(rows: usize) -> TableSpec {
    column("t", rows).rule(Rule::Function("picky".into()))
}
