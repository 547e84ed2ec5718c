//! Where the nodes of a cluster are.

mod address;

pub use address::{Address, ToAddress};
