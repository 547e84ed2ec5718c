//! One file for each subcommand.

pub mod dgl;
pub mod pipes;
pub mod rpc;
