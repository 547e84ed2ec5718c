//! Typed async calls that carry tensors. `docs/rpc.md` is the manual.
//!
//! A method is an ordinary serde type. Any [`Tensor`](crate::Tensor) inside it, or inside its
//! reply, travels beside the body without being copied.
//!
//! ```
//! use serde::{Deserialize, Serialize};
//! use tensorduct::rpc::{Client, Method, Router};
//! use tensorduct::{ClusterKey, Credentials, Endpoint, Tensor};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Sum {
//!     values: Tensor,
//! }
//!
//! impl Method for Sum {
//!     const NAME: &str = "sum";
//!     type Reply = f32;
//!     type Error = tensorduct::Error;
//! }
//!
//! # #[tokio::main] async fn main() -> tensorduct::Result<()> {
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! let server = Router::new(())
//!     .method(|_, sum: Sum| async move { Ok(sum.values.as_slice::<f32>()?.iter().sum()) })
//!     .serve(&endpoint, "127.0.0.1:0")
//!     .await?;
//!
//! let client = Client::new(&endpoint, server.local_addr())?;
//! assert_eq!(client.call(Sum { values: vec![1.0f32, 2.0].into() }).await?, 3.0);
//! # Ok(()) }
//! ```

pub(crate) mod body;
mod client;
pub(crate) mod envelope;
mod error;
mod headers;
mod meter;
mod method;
mod server;

pub use client::{
    CallReceiver, CallSender, Client, ClientRequest, ClientResponse, ClientService, ReplicaState,
    ReplicaStatus, Replicas, gather,
};
pub use error::CallError;
pub use headers::Headers;
pub use method::{Method, Payload, StreamingMethod};
#[cfg(feature = "kv")]
pub(crate) use server::SMALL_BYTES;
pub use server::{Context, Handlers, Inputs, Outputs, Request, Response, Router, Server};

/// The service that clients and routers use unless told otherwise.
const SERVICE: &str = "tensorduct.rpc";
