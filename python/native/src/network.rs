//! The threads that an endpoint or a graph store runs on.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

use tensorduct::{Error, Result};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::oneshot,
};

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
    _in_use: oneshot::Sender<Infallible>,
}

impl Network {
    pub fn start(threads: usize) -> Result<Self> {
        let mut builder =
            if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime =
            builder.worker_threads(threads).thread_name(THREAD_NAME).enable_all().build()?;
        let handle = runtime.handle().clone();
        let (in_use, dropped) = oneshot::channel();
        let thread = thread::Builder::new().name(THREAD_NAME.into());
        thread.spawn(move || run(runtime, dropped)).map_err(Error::from)?;
        mailbox().running.fetch_add(1, SeqCst);
        mailbox().in_use.fetch_add(1, SeqCst);
        Ok(Self(Arc::new(Inner { runtime: handle, process: std::process::id(), _in_use: in_use })))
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
    }
}

fn run(runtime: Runtime, dropped: oneshot::Receiver<Infallible>) {
    runtime.block_on(async {
        let Err(_) = dropped.await;
        // What was dropped may still be sending its last messages.
        while runtime.metrics().num_alive_tasks() > 0 {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    });
    // A name lookup that hangs must not keep the thread.
    runtime.shutdown_timeout(Duration::from_secs(2));
    mailbox().running.fetch_sub(1, SeqCst);
}
