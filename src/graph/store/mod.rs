//! One copy of a graph and its features, for all the workers of a host.
//!
//! A worker holds one connection to the server for as long as it is attached, so the kernel reports
//! its death. Each request has a connection of its own, so that dropping one cancels it.

mod protocol;
mod server;
mod worker;

pub use protocol::Domain;
pub use server::{StoreServer, StoreSpec};
pub use worker::Store;

/// The name of a store's socket.
fn door(name: &str) -> String {
    format!("graph/{name}")
}
