//! What all tasks of one endpoint share: its settings, its transport and its runtime.

mod config;
mod shared;
mod threads;

pub use config::Config;
pub(super) use shared::EndpointContext;
pub(crate) use shared::shut_down;
pub(super) use threads::IoThreads;
