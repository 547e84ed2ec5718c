//! What all tasks of one endpoint share: its settings, credentials, memory budget, transport and runtime.

mod budget;
mod config;
mod open_sessions;
mod renewal;
mod runtime;
mod service_tasks;
mod shared;
mod threads;

pub(super) use budget::Lease;
pub use config::Config;
pub(super) use open_sessions::Listed;
pub(super) use runtime::runtime_ended;
pub(crate) use service_tasks::ServiceTasks;
pub(super) use shared::EndpointContext;
pub(crate) use shared::shut_down;
