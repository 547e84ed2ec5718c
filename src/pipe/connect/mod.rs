//! From an address or a first packet to a running session, and from a new pipe to its service.

mod accept;
mod client;
mod client_sessions;
mod dial;
mod health;
mod hello;
mod lane_search;
mod lanes;
mod node;
#[cfg_attr(not(target_os = "linux"), path = "same_host_unsupported.rs")]
mod same_host;
mod services;
mod tcp_fallback;

#[cfg(feature = "rpc")]
pub(super) use health::HEALTH_PREFIX;
pub use health::Health;
#[cfg(feature = "rpc")]
pub(crate) use health::HealthBoard;
pub(super) use node::Node;
pub(super) use services::{PING_SERVICE, Service};
