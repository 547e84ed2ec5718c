//! A running server.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::dispatch::Dispatcher;
use crate::{
    Endpoint, Error, ErrorKind, Health, Listener, Result,
    pipe::{HealthBoard, ServiceTasks},
};

/// How long a shutdown waits for clients of replicas to say that they have moved. One that is frozen
/// never does.
const MOVING_TIME: Duration = Duration::from_secs(1);

/// Serves a [`Router`](super::Router)'s methods until it, or its endpoint, is shut down. Dropping
/// it cancels every call at once.
#[derive(Debug)]
#[must_use = "dropping a server stops it"]
pub struct Server {
    addr: SocketAddr,
    grace: Duration,
    health: Arc<HealthBoard>,
    stop: oneshot::Sender<Duration>,
    /// Ends with the number of calls that had to be cancelled.
    task: AbortOnDropHandle<usize>,
}

impl Server {
    pub(super) fn start(listener: Listener, dispatcher: Dispatcher, endpoint: &Endpoint) -> Self {
        let (stop, stopped) = oneshot::channel();
        let addr = listener.local_addr();
        let grace = endpoint.config().shutdown_grace;
        let health = listener.health_board();
        let tasks = endpoint.service_tasks();
        let serve = serve(listener, Arc::new(dispatcher), stopped, tasks.clone());
        let task = tasks.handler_runtime().spawn(tasks.track(serve));
        Self { addr, grace, health, stop, task: AbortOnDropHandle::new(task) }
    }

    /// The address that clients call.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Tells every client of [`Replicas`](crate::rpc::Replicas) at once, and each later
    /// [ping](Endpoint::ping). The server goes on taking any call that comes.
    pub fn set_health(&self, health: Health) {
        self.health.set(health);
    }

    /// What the server says of itself now.
    pub fn health(&self) -> Health {
        self.health.get()
    }

    /// Turns new calls away, tells clients of replicas to move, and waits for the calls in flight. After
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

/// Runs each call in a task of its own until it is told to stop. Returns how many it cancelled.
async fn serve(
    mut listener: Listener,
    dispatcher: Arc<Dispatcher>,
    mut stopped: oneshot::Receiver<Duration>,
    tasks: ServiceTasks,
) -> usize {
    let mut calls = JoinSet::new();
    let grace = loop {
        tokio::select! {
            biased;
            grace = &mut stopped => break Some(grace.unwrap_or_default()),
            pipe = listener.accept() => match pipe {
                // Boxed, since spawning copies its future ten times.
                Ok(pipe) => drop(calls.spawn(Box::pin(tasks.track(dispatcher.clone().serve(pipe))))),
                // The endpoint has shut down, which ends the calls that still have a caller.
                Err(_) => break None,
            },
        }
        while calls.try_join_next().is_some() {}
    };
    let health = listener.health_board();
    drop(listener);

    let drained = async {
        // Until a client has moved, a call of its own may be on the way. If the connection closed
        // before that call was turned away, the client could not know that it did not run.
        let _ = timeout(MOVING_TIME, health.unwatched()).await;
        while calls.join_next().await.is_some() {}
    };
    let own_grace_over = async {
        match grace {
            Some(grace) => sleep(grace).await,
            None => sleep(stopped.await.unwrap_or_default()).await,
        }
    };
    tokio::select! {
        biased;
        () = drained => {}
        () = own_grace_over => {}
        () = tasks.grace_over() => {}
    }
    while calls.try_join_next().is_some() {}
    let cancelled = calls.len();
    calls.shutdown().await;
    cancelled
}
