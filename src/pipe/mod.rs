//! Endpoints, listeners and pipes: ordered, two-way messages.
//!
//! Each row uses only those below it. `docs/architecture.md` follows a tensor through them.
//!
//! | Part | Its job |
//! |---|---|
//! | The files here | The public handles |
//! | `connect/` | Dialling, accepting, the hellos, and services |
//! | `driver/` | One task for each connection, which moves bytes between it and the session |
//! | `session/`, `context/` | A connection's state behind a lock; an endpoint's settings and runtime |
//! | `proto/` | The protocol's state machines, with no I/O or clock |
//!
//! All progress lives in the session and none in a future, which is why every future here is safe
//! to drop.

mod connect;
mod context;
mod driver;
mod duplex;
mod endpoint;
mod listener;
mod offer;
mod proto;
mod recv_half;
mod send_half;
#[cfg(feature = "rpc")]
mod server_link;
mod session;
mod stats;
#[cfg(all(test, feature = "sim"))]
mod tests;

pub use connect::Health;
#[cfg(feature = "rpc")]
pub(crate) use connect::HealthBoard;
pub use context::Config;
#[cfg(any(feature = "rpc", feature = "transfer"))]
pub(crate) use context::ServiceTasks;
pub(crate) use context::shut_down;
pub use duplex::Pipe;
pub use endpoint::Endpoint;
pub use listener::Listener;
pub use offer::Offer;
#[cfg(feature = "fuzzing")]
pub(crate) use proto::harness;
pub use recv_half::RecvHalf;
pub use send_half::SendHalf;
#[cfg(feature = "rpc")]
pub(crate) use server_link::ServerLink;
pub use session::Peer;
#[cfg(feature = "kv")]
pub(crate) use session::Traffic;
pub(crate) use session::Watch;
pub use stats::{DataPath, Ping, Stats};
