//! Where the nodes of a cluster are.

mod address;
mod host_line;
mod hosts;
mod rank;

pub use address::{Address, ToAddress};
pub use hosts::Hosts;
pub use rank::Rank;
