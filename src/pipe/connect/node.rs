//! An endpoint's sessions and ports, which last as long as the application holds any handle.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::time::timeout;

use super::{
    client_sessions::ClientSessions,
    health::Health,
    services::{ListeningPorts, Service},
};
use crate::{
    Address, Credentials, Result,
    pipe::{
        context::{Config, EndpointContext, ServiceTasks, runtime_ended, shut_down},
        session::NewPipe,
    },
    wire::Marker,
};

/// How long past the grace period a shutdown waits for the tasks of services. They end at once if
/// they are polled, but one may be on a runtime that nobody drives.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// What every public handle keeps alive. No task of a connection holds it, so its drop means that
/// nobody is left to use the endpoint, and starts the shutdown.
pub(in crate::pipe) struct Node {
    pub(in crate::pipe) context: Arc<EndpointContext>,
    pub(in crate::pipe) sessions: ClientSessions,
    ports: Arc<ListeningPorts>,
}

/// The task that sees a shutdown through. If it is dropped before one has begun, the runtime has
/// ended, and nothing may be left waiting for the other tasks that ended with it.
struct Supervisor {
    context: Arc<EndpointContext>,
    ports: Arc<ListeningPorts>,
}

impl Node {
    pub(in crate::pipe) fn new(credentials: Credentials, config: Config) -> Result<Self> {
        crate::telemetry::announce();
        let context = Arc::new(EndpointContext::new(&credentials, config)?);
        let ports = Arc::new(ListeningPorts::new());
        let supervisor = Supervisor { context: context.clone(), ports: ports.clone() };
        context.transport.runtime.spawn(supervisor.run());
        // A runtime that has ended drops a new task at once.
        if let Some(error) = context.stop_reason() {
            return Err(error);
        }
        let node = Self { context, sessions: ClientSessions::default(), ports };
        node.context.set_credentials(credentials)?;
        Ok(node)
    }

    /// Opens a pipe. Unless `patient`, a connection that has no room for another is an error.
    pub(in crate::pipe) async fn open(
        &self,
        address: &Address,
        marker: &Marker,
        patient: bool,
    ) -> Result<NewPipe> {
        // A session can end between being found and being used. Then a new one is made.
        loop {
            let session = self.sessions.session(&self.context, address).await?;
            let opened = NewPipe::open(session, marker, patient).await;
            if let Some(pipe) = opened.map_err(|error| error.with_peer(address))? {
                return Ok(pipe);
            }
        }
    }

    /// Offers the service `name` on `address`.
    pub(in crate::pipe) async fn listen(
        &self,
        address: Address,
        name: &str,
        health: Health,
    ) -> Result<Service> {
        let addrs = match address.socket_addr() {
            Some(literal) => vec![literal],
            None => {
                let network = self.context.config.network.clone();
                self.context.run(async move { network.resolve(&address).await }).await?
            }
        };
        let service = self.ports.offer(&self.context, &addrs, name, health)?;
        tracing::debug!(addr = %service.addr(), service = name, "listening");
        Ok(service)
    }

    /// Starts the shutdown, and waits for every task and thread to end.
    pub(in crate::pipe) async fn shut_down(&self) {
        // An RPC handler cannot wait for itself, so it waits for the network alone.
        let from_handler = ServiceTasks(self.context.clone()).includes_caller();
        self.context.stopped_by_service.fetch_or(from_handler, SeqCst);
        self.stop();
        if from_handler {
            return self.context.transport.tasks.wait().await;
        }
        self.context.tasks_gone.cancelled().await;
        if let Some(gone) = &self.context.threads_gone {
            gone.cancelled().await;
        }
    }

    fn stop(&self) {
        self.context.stop(shut_down());
        self.ports.close();
        self.context.transport.tasks.close();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Supervisor {
    async fn run(self) {
        let context = &self.context;
        context.stopping.cancelled().await;
        context.service_tasks.close();
        let limit = context.config.shutdown_grace + LAST_CHANCE;
        let _ = timeout(limit, context.service_tasks.wait()).await;
        context.transport.tasks.wait().await;
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.context.stop(runtime_ended());
        self.ports.close();
        self.context.tasks_gone.cancel();
    }
}
