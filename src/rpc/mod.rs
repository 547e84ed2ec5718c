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

mod admission;
pub(crate) mod body;
mod client;
mod client_stream;
mod context;
mod dispatch;
pub(crate) mod envelope;
mod error;
mod layer;
mod method;
mod replies;
mod router;
mod server;
mod server_stream;

pub use client::{Client, gather};
pub use client_stream::{CallReceiver, CallSender};
pub use context::Context;
pub use error::CallError;
pub use layer::{Handlers, Request, Response};
pub use method::{Method, Payload, StreamingMethod};
#[cfg(feature = "kv")]
pub(crate) use replies::SMALL_BYTES;
pub use router::Router;
pub use server::Server;
pub use server_stream::{Inputs, Outputs};

/// The service that clients and routers use unless told otherwise.
const SERVICE: &str = "tensorduct.rpc";
