//! The state that an endpoint's tasks hold.

use std::sync::{Arc, Mutex, OnceLock, atomic::AtomicBool};

use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    budget::Budget,
    config::Config,
    open_sessions::OpenSessions,
    runtime::{self, runtime_ended},
};
use crate::{Credentials, Error, ErrorKind, Result, transport::Transport};

/// Holding it does not keep the endpoint running.
pub(in crate::pipe) struct EndpointContext {
    pub(in crate::pipe) transport: Arc<Transport>,
    pub(in crate::pipe) config: Config,
    pub(in crate::pipe) budget: Arc<Budget>,
    pub(super) open_sessions: OpenSessions,
    /// The task that follows the files of the credentials. The lock orders their changes.
    pub(super) follower: Mutex<CancellationToken>,
    /// The tasks of RPC servers, queues and KV clients. The transport tracks the network's own.
    pub(in crate::pipe) service_tasks: TaskTracker,
    /// Cancelled when the endpoint starts to shut down, and why it did.
    pub(in crate::pipe) stopping: CancellationToken,
    stop_reason: OnceLock<Error>,
    /// Whether one of the service tasks asked for the shutdown.
    pub(in crate::pipe) stopped_by_service: AtomicBool,
    /// Cancelled when the dedicated I/O threads have ended, if there are any.
    pub(in crate::pipe) threads_gone: Option<CancellationToken>,
    /// Cancelled when the last task has ended, which lets those threads end.
    pub(in crate::pipe) tasks_gone: CancellationToken,
    /// For each group that has evicted this endpoint, by its service: the last operation that counted.
    #[cfg(feature = "group")]
    pub(in crate::pipe) evictions: Mutex<std::collections::HashMap<String, u64>>,
}

impl EndpointContext {
    pub(in crate::pipe) fn new(credentials: &Credentials, config: Config) -> Result<Self> {
        let settings = config.settings()?;
        let (runtime, threads) = runtime::choose(&config)?;
        let tasks_gone = CancellationToken::new();
        Ok(Self {
            #[cfg(feature = "group")]
            evictions: Default::default(),
            transport: Arc::new(Transport::new(credentials, settings, runtime)?),
            budget: Arc::new(Budget::new(
                config.total_memory(),
                config.memory_budget,
                config.long_path_budget,
            )),
            config,
            open_sessions: OpenSessions::default(),
            follower: Mutex::default(),
            service_tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            stop_reason: OnceLock::new(),
            stopped_by_service: AtomicBool::new(false),
            threads_gone: threads
                .map(|threads| threads.run_until(tasks_gone.clone().cancelled_owned())),
            tasks_gone,
        })
    }

    /// Starts the shutdown. The first `reason` is what every later use of the endpoint is told.
    pub(in crate::pipe) fn stop(&self, reason: Error) {
        let _ = self.stop_reason.set(reason);
        self.stopping.cancel();
    }

    /// Why the endpoint has stopped, if it has.
    pub(in crate::pipe) fn stop_reason(&self) -> Option<Error> {
        self.stop_reason.get().cloned()
    }

    /// Does `work` on the endpoint's runtime, whose timers and threads the caller's executor may
    /// lack. Dropping the future cancels it.
    pub(in crate::pipe) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let stopping = self.stopping.clone();
        let work = stopping.run_until_cancelled_owned(work);
        let task = self.transport.tasks.spawn_on(work, &self.transport.runtime);
        match AbortOnDropHandle::new(task).await {
            Ok(Some(result)) => result,
            Ok(None) => Err(self.stop_reason().unwrap_or_else(shut_down)),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Err(self.stop_reason().unwrap_or_else(runtime_ended)),
        }
    }
}

/// The error of whatever is tried on an endpoint that has shut down.
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "this endpoint has shut down")
}
