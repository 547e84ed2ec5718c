//! Endpoints, listeners and pipes: ordered, two-way messages.
//!
//! ```text
//!  Pipe handles ──lock──▶ Session ◀──lock── Driver task ──owns──▶ transport::Connection
//!                          │  ▲─────lock── Lane tasks ──own───▶ more connections, for stripes
//!                          └ PipeState: Outbound + Inbound, for each pipe
//! ```
//!
//! All progress lives in the session, none in a future, which is why every future here is safe
//! to drop. The state machines do no I/O; the driver moves bytes between them and the network.

mod config;
mod credit;
mod dial;
mod driver;
mod endpoint;
mod halves;
mod handle;
mod handshake;
mod inbound;
mod lane;
mod lanes;
mod listener;
mod offer;
mod outbound;
mod peer;
mod reorder;
#[cfg(all(test, feature = "sim"))]
mod scripted;
mod session;
mod state;
mod stats;
mod streams;
mod stripes_in;
mod stripes_out;
mod threads;

pub use config::Config;
pub use endpoint::Endpoint;
pub(crate) use endpoint::shut_down;
pub use halves::{RecvHalf, SendHalf};
pub use handle::Pipe;
pub(crate) use handle::Watch;
pub use listener::Listener;
pub use offer::Offer;
pub use peer::Peer;
pub use stats::{Ping, Stats};

/// The service of [`Endpoint::connect`] and [`Endpoint::listen`].
const DEFAULT_SERVICE: &str = "";

/// The service that every port answers by itself, by finishing the pipe.
const PING_SERVICE: &str = "tensorduct.ping";
