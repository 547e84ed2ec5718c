//! One file for each subcommand.

pub mod dgl;
pub mod encodings;
pub mod graph;
pub mod links;
pub mod pipes;
pub mod rpc;
pub mod sweep;
pub mod train;
pub mod wan;
