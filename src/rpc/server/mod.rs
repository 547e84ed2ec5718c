//! Serving calls.

mod admission;
mod context;
mod dispatch;
mod layer;
mod line;
mod replies;
mod router;
mod running;
mod stream;

pub use context::Context;
pub use layer::{Handlers, Request, Response};
#[cfg(feature = "kv")]
pub(crate) use replies::SMALL_BYTES;
pub use router::Router;
pub use running::Server;
pub use stream::{Inputs, Outputs};
