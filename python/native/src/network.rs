//! The threads that an endpoint or a graph store runs on.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

use tensorduct::{Endpoint, Error, Result};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use crate::mailbox::mailbox;

const THREAD_NAME: &str = "tensorduct-net";

/// How often a network that has no handle looks whether its tasks have ended. tokio cannot tell it.
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// Keeps a runtime going. It ends once every clone is dropped and its tasks are done.
#[derive(Clone)]
pub struct Network(Arc<Inner>);

struct Inner {
    runtime: Handle,
    process: u32,
    dropped: CancellationToken,
}

impl Network {
    pub fn start(threads: usize) -> Result<Self> {
        let mut builder =
            if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime =
            builder.worker_threads(threads).thread_name(THREAD_NAME).enable_all().build()?;
        let handle = runtime.handle().clone();
        let dropped = CancellationToken::new();
        let watched = dropped.clone();
        let thread = thread::Builder::new().name(THREAD_NAME.into());
        thread.spawn(move || run(runtime, watched)).map_err(Error::from)?;
        mailbox().running.fetch_add(1, SeqCst);
        mailbox().in_use.fetch_add(1, SeqCst);
        Ok(Self(Arc::new(Inner { runtime: handle, process: std::process::id(), dropped })))
    }

    /// Keeps `endpoint` for as long as this network is in use, and closes it if the program exits.
    pub fn close_at_exit(&self, endpoint: Endpoint) {
        let mailbox = mailbox();
        let exiting = mailbox.close_endpoints.clone().notified_owned();
        let dropped = self.0.dropped.clone();
        mailbox.open_endpoints.fetch_add(1, SeqCst);
        self.runtime().spawn(async move {
            if dropped.run_until_cancelled(exiting).await.is_some() {
                endpoint.shutdown().await;
            }
            mailbox.open_endpoints.fetch_sub(1, SeqCst);
        });
    }

    pub fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    /// True in a forked child, which has none of its threads.
    pub fn is_inherited(&self) -> bool {
        self.0.process != std::process::id()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        mailbox().in_use.fetch_sub(1, SeqCst);
        self.dropped.cancel();
    }
}

fn run(runtime: Runtime, dropped: CancellationToken) {
    runtime.block_on(async {
        dropped.cancelled().await;
        // What was dropped may still be sending its last messages.
        while runtime.metrics().num_alive_tasks() > 0 {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    });
    // A name lookup that hangs must not keep the thread.
    runtime.shutdown_timeout(Duration::from_secs(2));
    mailbox().running.fetch_sub(1, SeqCst);
}
