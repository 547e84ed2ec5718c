//! Dedicated I/O threads.

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};
use tokio_util::sync::CancellationToken;

use crate::{Error, Result};

/// A runtime that is started, and does not yet know when to end.
pub(super) struct IoThreads {
    pub(super) runtime: Handle,
    /// Cancelled once the runtime and its threads are gone.
    pub(super) gone: CancellationToken,
    until: oneshot::Sender<futures::future::BoxFuture<'static, ()>>,
}

impl IoThreads {
    /// The runtime lives on a thread of its own, since none may be dropped inside another.
    pub(super) fn start(count: usize) -> Result<Self> {
        let (started, handle) = std::sync::mpsc::channel();
        let (until, end) = oneshot::channel::<futures::future::BoxFuture<'static, ()>>();
        let gone = CancellationToken::new();
        let guard = gone.clone().drop_guard();
        let run = move || {
            let _guard = guard;
            let mut builder = match count {
                1 => Builder::new_current_thread(),
                _ => Builder::new_multi_thread(),
            };
            let runtime =
                builder.worker_threads(count).thread_name("tensorduct-io").enable_all().build();
            let (runtime, result) = match runtime {
                Ok(runtime) => {
                    let handle = runtime.handle().clone();
                    (Some(runtime), Ok(handle))
                }
                Err(error) => (None, Err(error)),
            };
            let _ = started.send(result);
            if let Some(runtime) = runtime {
                runtime.block_on(async {
                    if let Ok(end) = end.await {
                        end.await;
                    }
                });
                // A name lookup that hangs must not hold up the shutdown.
                runtime.shutdown_timeout(std::time::Duration::from_millis(100));
            }
        };
        let failed = |error| Error::io("cannot start the I/O threads", error);
        std::thread::Builder::new().name("tensorduct-io".into()).spawn(run).map_err(failed)?;
        let runtime = handle.recv().map_err(std::io::Error::other).and_then(|built| built);
        Ok(Self { runtime: runtime.map_err(failed)?, gone, until })
    }

    /// Keeps the threads until `end`. Without this call they end when `self` is dropped.
    pub(super) fn run_until(
        self,
        end: impl Future<Output = ()> + Send + 'static,
    ) -> CancellationToken {
        let _ = self.until.send(Box::pin(end));
        self.gone
    }
}
