//! From an address or a first packet to a running session, and from a new pipe to its service.

mod accept;
mod client;
mod client_sessions;
mod dial;
mod hello;
mod node;
mod services;

pub(super) use node::Node;
pub(super) use services::{PING_SERVICE, Service};
