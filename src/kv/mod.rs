//! Sharded tables with push, pull, barriers and snapshots. `docs/kv.md` is the manual.
//!
//! ```
//! use tensorduct::kv::{Client, Server, ServerConfig, TableSpec};
//! use tensorduct::{ClusterKey, Credentials, DType, Endpoint, Tensor};
//!
//! # #[tokio::main] async fn main() -> tensorduct::Result<()> {
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! let server = Server::serve(&endpoint, "127.0.0.1:0", ServerConfig::new(1)).await?;
//!
//! let kv = Client::connect(&endpoint, 0, [server.local_addr()]).await?;
//! let embed = kv.create(TableSpec::new("embed", DType::F32, &[1000, 2])).await?;
//! embed.push(&[7, 7], &Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?).await?;
//! kv.barrier().await?;
//! assert_eq!(embed.pull(&[7]).await?.as_slice::<f32>()?, [4.0, 6.0]);
//! # Ok(()) }
//! ```

mod buckets;
mod client;
mod columns;
#[cfg(test)]
mod golden;
mod number;
pub(crate) mod protocol;
mod rounding;
pub(crate) mod rule;
pub(crate) mod server;
mod snapshot;
pub(crate) mod spec;

pub use client::{Ack, Client, Outcome, PushError, SaveReport, Table};
pub use rule::{OptimizerSettings, Rule, WeightDecay};
pub use server::{Access, Server, ServerConfig, StartSnapshot};
pub use snapshot::{SnapshotDirectory, SnapshotVersion};
pub use spec::{Expiry, Init, Placement, TableSpec};

const SERVICE: &str = "tensorduct.kv";
