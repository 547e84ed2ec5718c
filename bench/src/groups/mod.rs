//! Collective operations: beside gloo on emulated sites, on the simulated network, and their memory.

pub mod kill;
pub mod memory;
pub mod one_host;
pub mod simulated;
pub mod sites;
