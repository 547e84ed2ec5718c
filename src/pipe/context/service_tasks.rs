//! Lets what is built on pipes run tasks that end with their endpoint.

use std::{fmt, sync::Arc, sync::atomic::Ordering::SeqCst};

use tokio::{runtime::Handle, task::JoinHandle};

use super::shared::{EndpointContext, shut_down};
use crate::Error;

tokio::task_local! {
    /// The address of the endpoint's context, in a task that the endpoint's shutdown waits for.
    static TRACKED_BY: usize;
}

/// An endpoint's side of the tasks of its RPC servers, queues and KV clients. A shutdown waits for
/// each, so each must end once [`stopping`](Self::stopping) resolves. Holding this does not keep
/// the endpoint running.
#[derive(Clone)]
pub(crate) struct ServiceTasks(pub(in crate::pipe) Arc<EndpointContext>);

// Only an RPC server uses all of these.
#[cfg_attr(not(feature = "rpc"), allow(dead_code))]
impl ServiceTasks {
    /// Makes a shutdown wait for `task`.
    pub(crate) fn track<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        self.0.service_tasks.track_future(TRACKED_BY.scope(self.id(), task))
    }

    /// Runs `task` beside the network's own.
    pub(crate) fn spawn<F>(&self, task: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.network_runtime().spawn(self.track(task))
    }

    pub(crate) fn network_runtime(&self) -> &Handle {
        &self.0.transport.runtime
    }

    /// Where the application's handlers run: on the runtime that it named, or else the current one.
    /// They use the dedicated I/O threads only if there is no other, as they may block.
    pub(crate) fn handler_runtime(&self) -> Handle {
        let chosen = self.0.config.runtime.clone().or_else(|| Handle::try_current().ok());
        chosen.unwrap_or_else(|| self.network_runtime().clone())
    }

    /// Resolves when the endpoint starts to shut down, with the error to give for that.
    pub(crate) async fn stopping(&self) -> Error {
        self.0.stopping.cancelled().await;
        self.0.stop_reason().unwrap_or_else(shut_down)
    }

    /// Resolves when the endpoint has been shutting down for its grace period. If a handler asked
    /// for the shutdown, it never does: that handler must be left to return.
    pub(crate) async fn grace_over(&self) {
        self.stopping().await;
        tokio::time::sleep(self.0.config.shutdown_grace).await;
        if self.0.stopped_by_service.load(SeqCst) {
            std::future::pending().await
        }
    }

    /// Whether the caller is one of the tasks that a shutdown waits for.
    pub(in crate::pipe) fn includes_caller(&self) -> bool {
        TRACKED_BY.try_with(|&id| id == self.id()).unwrap_or(false)
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for ServiceTasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceTasks").finish_non_exhaustive()
    }
}
