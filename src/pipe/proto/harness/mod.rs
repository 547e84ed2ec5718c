//! Two ends of the protocol joined by queues, for unit tests and the fuzz target.
//!
//! It stands in for the drivers, the network and the application. Nothing moves until the caller
//! says so, which lets a test pick any order of events that a real network could produce.

mod application;
mod network;

pub(crate) use application::Application;
pub(crate) use network::{CLIENT, Network, SERVER};
