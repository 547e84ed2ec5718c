//! An endpoint's sessions and ports, which last as long as the application holds any handle.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{
    dial::ClientSessions,
    services::{ListeningPorts, Service},
};
use crate::{
    Address, Credentials, Error, Result,
    pipe::{
        context::{Config, EndpointContext, IoThreads},
        session::NewPipe,
    },
    transport::Transport,
    wire::Marker,
};

/// What every public handle keeps alive. No task of a connection holds it, so its drop means that
/// nobody is left to use the endpoint, and starts the shutdown.
pub(in crate::pipe) struct Node {
    pub(in crate::pipe) context: Arc<EndpointContext>,
    sessions: ClientSessions,
    ports: ListeningPorts,
    /// Cancelled when the dedicated I/O threads have ended, if there are any.
    threads_gone: Option<CancellationToken>,
}

impl Node {
    pub(in crate::pipe) fn new(credentials: Credentials, config: Config) -> Result<Self> {
        let settings = config.settings()?;
        let current = Handle::try_current()
            .map_err(|_| Error::invalid("make and use the endpoint inside a tokio runtime"))?;
        let threads = match config.io_threads {
            0 => None,
            count => Some(IoThreads::start(count)?),
        };
        let runtime = threads.as_ref().map_or(current, |threads| threads.runtime.clone());
        let transport = Arc::new(Transport::new(credentials, settings, runtime)?);
        let tasks = transport.tasks.clone();
        let threads_gone =
            threads.map(|threads| threads.run_until(async move { tasks.wait().await }));
        let context = EndpointContext { transport, config, stopping: CancellationToken::new() };
        Ok(Self {
            context: Arc::new(context),
            sessions: ClientSessions::default(),
            ports: ListeningPorts::new(),
            threads_gone,
        })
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
    pub(in crate::pipe) async fn listen(&self, address: &Address, name: &str) -> Result<Service> {
        let addrs = self.context.config.network.resolve(address).await?;
        let service = self.ports.offer(&self.context, &addrs, name)?;
        tracing::debug!(addr = %service.addr(), service = name, "listening");
        Ok(service)
    }

    /// Starts the shutdown, and waits for every task and thread to end.
    pub(in crate::pipe) async fn shut_down(&self) {
        self.stop();
        self.context.transport.tasks.wait().await;
        if let Some(gone) = &self.threads_gone {
            gone.cancelled().await;
        }
    }

    fn stop(&self) {
        self.context.stopping.cancel();
        self.ports.close();
        self.context.transport.tasks.close();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop();
    }
}
