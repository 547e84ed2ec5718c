//! One file for each subcommand.

pub mod pipes;
pub mod rpc;
