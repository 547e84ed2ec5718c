//! The KV server under heavy use, and beside an earlier release.

pub mod keyed;
pub mod load;
pub mod release;
mod server;
