//! Sockets and QUIC connections. No other module names quinn.
//!
//! This drives quinn's state machine itself, without quinn's futures. Each [`Connection`] is owned
//! by the one task that polls it, which does all its work from the TLS handshake on, and as a rule
//! has a socket to itself. A listening [`Port`] has a task that sorts all other datagrams. So there
//! is no lock around encryption and no task for each stream, and a batch of packets can be as large
//! as the kernel allows.

mod congestion;
mod connection;
mod datagram;
mod port;
#[cfg(target_os = "linux")]
pub(crate) mod same_host;
#[cfg(feature = "sim")]
pub mod sim;
mod socket;
mod tcp;
mod tls;
mod tuning;
mod udp;
#[cfg_attr(windows, path = "watched_always.rs")]
mod watched;

pub use congestion::Congestion;
pub(crate) use connection::{Connection, Event, PathStats, Read, Stream, Written};
pub(crate) use port::{Arrival, Port, Purpose};
pub use socket::Carrier;
pub(crate) use socket::Network;
#[cfg(feature = "fuzzing")]
pub(crate) use tcp::Frames;
pub(crate) use tls::Tls;
pub(crate) use tuning::{Settings, Transport};
