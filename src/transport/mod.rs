//! Sockets and QUIC connections. No other module names quinn.
//!
//! This drives quinn's state machine itself, without quinn's futures. A [`Port`] has a task that
//! reads its socket and sorts the datagrams. Each [`Connection`] is owned by the one task that
//! polls it, so there is no lock around encryption and no task for each stream, and a batch of
//! packets can be as large as the kernel allows.

mod congestion;
mod connection;
mod liveness;
mod port;
#[cfg(feature = "sim")]
pub mod sim;
mod socket;
mod streams;
mod tuning;
mod udp;

pub use congestion::Congestion;
pub(crate) use connection::{Connection, Event, PathStats};
pub(crate) use port::Port;
pub(crate) use socket::Network;
pub(crate) use streams::{Read, Stream, Written};
pub(crate) use tuning::{Settings, Transport};
