//! A seeded network under the real pipes, for tests. Outside the compatibility promise.
//!
//! Use it on a current-thread runtime whose clock is paused. Time then passes only while every
//! task waits, so minutes take milliseconds and a seed always gives the same run.

mod host;
mod link;
mod network;
mod world;

pub use host::Host;
pub(super) use host::Socket;
pub use link::{Counts, Link};
pub use network::Network;
pub(super) use world::PAYLOAD;
