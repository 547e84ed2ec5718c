//! What all tasks of one endpoint share: its settings, its memory budget, its transport and its runtime.

mod budget;
mod config;
mod runtime;
mod service_tasks;
mod shared;
mod threads;

pub(super) use budget::Lease;
pub use config::Config;
pub(super) use runtime::runtime_ended;
pub(crate) use service_tasks::ServiceTasks;
pub(super) use shared::EndpointContext;
pub(crate) use shared::shut_down;
