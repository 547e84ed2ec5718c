//! Graphs, neighbour sampling, streams of subgraphs, and a graph store in shared memory.
//!
//! A [`Sampler`] cuts [`Subgraph`]s from a [`Graph`], and a [`Sender`] streams them to the
//! [`Receiver`]s of trainers. Processes on one host share one copy of a graph through a [`Store`].
//!
//! ```
//! use tensorduct::graph::{Event, Graph, Receiver, Sampler, Sender};
//! use tensorduct::{ClusterKey, Credentials, Endpoint};
//!
//! # #[tokio::main] async fn main() -> tensorduct::Result<()> {
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! let mut trainer = Receiver::listen(&endpoint, "127.0.0.1:0", 1).await?;
//! let mut sender = Sender::connect(&endpoint, 0, [(0, trainer.local_addr())]).await?;
//!
//! let graph = Graph::from_edges(4, &[0, 0, 1, 2], &[1, 2, 3, 3])?;
//! let mut sampler = Sampler::new(&graph, &[10, 10], 7);
//! sender.send(0, &sampler.sample(&[3])?).await?;
//! sender.end_epoch().await?;
//!
//! while let Some(Event::Subgraph { subgraph, .. }) = trainer.recv().await? {
//!     assert_eq!((subgraph.inputs(), subgraph.seeds()), (&[0][..], &[3][..]));
//! }
//! # Ok(()) }
//! ```

mod block;
mod csr;
mod draw;
mod edge_list;
mod ids;
mod pairs;
mod receiver;
mod sampler;
mod sender;
mod stamp;
mod store;
mod subgraph;
mod weighted;

pub use block::Block;
pub use csr::Graph;
pub use edge_list::{EdgeList, EdgeListOptions};
pub use receiver::{Event, Receiver};
pub use sampler::Sampler;
pub use sender::Sender;
pub use store::{Domain, Store, StoreServer, StoreSpec};
pub use subgraph::Subgraph;
pub use weighted::WeightedGraph;

const SERVICE: &str = "tensorduct.graph";
