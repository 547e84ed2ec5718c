//! A running server.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::dispatch::Dispatcher;
use crate::{Error, ErrorKind, Listener, Result};

/// Serves a [`Router`](super::Router)'s methods until it is shut down. Dropping it cancels every
/// call at once.
#[derive(Debug)]
#[must_use = "dropping a server stops it"]
pub struct Server {
    addr: SocketAddr,
    grace: Duration,
    stop: oneshot::Sender<Duration>,
    /// Ends with the number of calls that had to be cancelled.
    task: AbortOnDropHandle<usize>,
}

impl Server {
    pub(super) fn start(listener: Listener, dispatcher: Dispatcher, grace: Duration) -> Self {
        let (stop, stopped) = oneshot::channel();
        let addr = listener.local_addr();
        let task = tokio::spawn(accept(listener, Arc::new(dispatcher), stopped));
        Self { addr, grace, stop, task: AbortOnDropHandle::new(task) }
    }

    /// The address that clients call.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Turns new calls away, and waits for those in flight. After
    /// [`Config::shutdown_grace`](crate::Config::shutdown_grace) it cancels the rest, and
    /// the error says how many. Then [`Endpoint::shutdown`](crate::Endpoint::shutdown) sees the
    /// last replies out.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels every call at once.
    pub async fn shutdown(self) -> Result<()> {
        let grace = self.grace;
        self.shutdown_within(grace).await
    }

    /// As [`shutdown`](Self::shutdown), with this `grace`.
    ///
    /// # Cancel safety
    ///
    /// As for [`shutdown`](Self::shutdown).
    pub async fn shutdown_within(self, grace: Duration) -> Result<()> {
        let _ = self.stop.send(grace);
        match self.task.await.unwrap_or(0) {
            0 => Ok(()),
            cut => Err(Error::new(
                ErrorKind::TimedOut,
                format!("{cut} calls were cancelled after {grace:?}"),
            )),
        }
    }
}

async fn accept(
    mut listener: Listener,
    dispatcher: Arc<Dispatcher>,
    mut stopped: oneshot::Receiver<Duration>,
) -> usize {
    let mut calls = JoinSet::new();
    let grace = loop {
        tokio::select! {
            biased;
            grace = &mut stopped => break grace.unwrap_or_default(),
            pipe = listener.accept() => match pipe {
                Ok(pipe) => drop(calls.spawn(dispatcher.clone().serve(pipe))),
                // The endpoint has shut down, which ends the calls that still have a caller.
                Err(_) => break stopped.await.unwrap_or_default(),
            },
        }
        while calls.try_join_next().is_some() {}
    };
    drop(listener);
    let _ = timeout(grace, async { while calls.join_next().await.is_some() {} }).await;
    while calls.try_join_next().is_some() {}
    let cut = calls.len();
    calls.shutdown().await;
    cut
}
