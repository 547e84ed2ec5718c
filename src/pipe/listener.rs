//! Accepting the pipes of one service.

use std::{fmt, net::SocketAddr, sync::Arc};

use super::{
    connect::{Node, Service},
    context::shut_down,
    duplex::Pipe,
};
use crate::Result;

/// The pipes that clients open to one service. Made by [`Endpoint::listen`](crate::Endpoint::listen).
///
/// Dropping it withdraws the service, and leaves the pipes that it accepted running.
///
/// [`Endpoint`](crate::Endpoint) has an example.
pub struct Listener {
    service: Service,
    endpoint: Arc<Node>,
}

impl Listener {
    pub(super) fn new(service: Service, endpoint: Arc<Node>) -> Self {
        Self { service, endpoint }
    }

    /// Waits for the next pipe. Fails only once the endpoint has shut down.
    ///
    /// Handshakes run by themselves, so a slow or unwelcome client never delays this.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no pipe.
    pub async fn accept(&mut self) -> Result<Pipe> {
        let stopped = || self.endpoint.context.stop_reason().unwrap_or_else(shut_down);
        let pipe = self.service.next_pipe().await.ok_or_else(stopped)?;
        Ok(Pipe::new(pipe, &self.endpoint))
    }

    /// The address that the port is bound to. Listen on it again to add a service to the port.
    pub fn local_addr(&self) -> SocketAddr {
        self.service.addr()
    }

    #[cfg(feature = "rpc")]
    pub(crate) fn health_board(&self) -> Arc<super::HealthBoard> {
        self.service.health.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.service.withdraw();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("addr", &self.service.addr())
            .field("service", &self.service.name())
            .finish()
    }
}
