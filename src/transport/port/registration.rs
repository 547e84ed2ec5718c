//! One connection's place at its port, and the way in for its datagrams.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use quinn_proto::EndpointConfig;

use super::{
    Port, Purpose, Role,
    inbox::{Inbox, Remainder},
    own_socket::OwnSocket,
    routes::{IssuedId, RoutedIds, short_header_id},
};
use crate::{
    sync::lock,
    transport::{datagram::Datagram, socket::Socket},
};

/// Dropping it frees the place.
pub(in crate::transport) struct Registration {
    /// Before the port, so that the port's address is free once its first socket has closed.
    own: Option<OwnSocket>,
    pub(in crate::transport) port: Arc<Port>,
    /// The socket of a client that came to a listening port over TCP.
    tcp: Option<Arc<Socket>>,
    /// What a listening port's reader has sorted out for this connection.
    inbox: Arc<Inbox>,
    /// The connection's number in a listening port's routes.
    number: u64,
    /// The last id that was found to lead to this connection.
    id: Option<IssuedId>,
    /// What has just been read from the connection's own socket.
    read: Vec<Datagram>,
}

impl Registration {
    pub(super) fn new(port: Arc<Port>, inbox: Arc<Inbox>, number: u64) -> Self {
        Self { own: None, port, tcp: None, inbox, number, id: None, read: Vec::new() }
    }

    pub(super) fn over_tcp(port: Arc<Port>, inbox: Arc<Inbox>, number: u64, tcp: Socket) -> Self {
        let mut registration = Self::new(port, inbox, number);
        registration.tcp = Some(Arc::new(tcp));
        registration
    }

    /// The first datagram of a connection over TCP, unless it ends or is evicted first.
    pub(super) fn poll_first(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Datagram, Instant)>> {
        while self.read.is_empty() {
            let is_evicted = self.inbox.take(cx, 0, &mut Vec::new()) == Remainder::Evicted;
            if is_evicted || self.socket().take_ending().is_some() {
                return Poll::Ready(None);
            }
            ready!(self.socket().clone().poll_recv(cx, &mut self.read));
        }
        let now = self.port.transport.settings.network.now();
        let mut datagrams = self.read.drain(..);
        let first = datagrams.next();
        self.inbox.push(datagrams, now);
        Poll::Ready(first.map(|first| (first, now)))
    }

    /// The configuration of the connection's own QUIC endpoint, whose ids lead to its inbox.
    pub(in crate::transport) fn endpoint_config(&self) -> Arc<EndpointConfig> {
        let port = &self.port;
        let keys = lock(&port.keys).clone();
        let mut config = port.transport.endpoint_config(&keys);
        if let Role::Listening { routes, .. } = &port.role
            && self.tcp.is_none()
        {
            let routes = routes.clone();
            let number = self.number;
            config.cid_generator(move || {
                Box::new(RoutedIds { ids: keys.id_generator(), routes: routes.clone(), number })
            });
        }
        Arc::new(config)
    }

    /// Stops counting the connection as a handshake, and gives it a socket of its own if it can.
    /// Returns false if others have filled the port since it began, or have evicted it.
    pub(in crate::transport) fn admit(
        &mut self,
        purpose: Purpose,
        local_ip: Option<IpAddr>,
        peer: SocketAddr,
    ) -> bool {
        let Role::Listening { routes, .. } = &self.port.role else { return true };
        let transport = &self.port.transport;
        if !lock(routes).admit(self.number, purpose, transport.settings.max_connections) {
            return false;
        }
        self.inbox.admit();
        if self.tcp.is_none() {
            let buffer = transport.settings.socket_buffer;
            self.own = OwnSocket::new(&self.port.socket, local_ip, peer, buffer, purpose);
        }
        true
    }

    /// The socket to send on.
    pub(in crate::transport) fn socket(&self) -> &Arc<Socket> {
        let own = self.own.as_ref().map(|own| &own.socket);
        own.or(self.tcp.as_ref()).unwrap_or(&self.port.socket)
    }

    /// Whether no other connection's datagrams fill the buffer of its socket.
    pub(in crate::transport) fn has_own_socket(&self) -> bool {
        self.own.is_some() || self.tcp.is_some() || matches!(self.port.role, Role::Dialling)
    }

    /// Notes where the peer is now.
    pub(in crate::transport) fn follow(&mut self, peer: SocketAddr) {
        if let Some(own) = &mut self.own {
            own.follow(peer);
        }
    }

    /// The network's latest report about packets to `peer`, since the last call.
    pub(in crate::transport) fn take_report(&self, peer: SocketAddr) -> Option<io::Error> {
        if self.tcp.is_some() {
            return None;
        }
        let own = self.own.as_ref().and_then(|own| own.socket.take_report(peer));
        own.or(self.port.socket.take_report(peer))
    }

    pub(in crate::transport) fn is_evicted(&self) -> bool {
        self.inbox.is_evicted()
    }

    /// Fills `out` with about `most` bytes of datagrams, each with the time at which it was read. The
    /// task is woken when more reach the inbox. For its own socket it must [`watch`](Self::watch).
    pub(in crate::transport) fn take(
        &mut self,
        cx: &Context<'_>,
        most: usize,
        out: &mut Vec<(Datagram, Instant)>,
    ) -> Remainder {
        let watched = !out.is_empty();
        let remainder = self.inbox.take(cx, most, out);
        if remainder == Remainder::Evicted || watched || !self.has_own_socket() {
            return remainder;
        }
        // A task that is woken while it runs is handed to another thread, so this asks for no waking.
        let more = self.socket().clone().try_recv(&mut self.read);
        self.sort_read(out);
        if more { Remainder::More } else { remainder }
    }

    /// Has the task woken when datagrams reach its own socket. Returns true instead if some have.
    pub(in crate::transport) fn watch(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<(Datagram, Instant)>,
    ) -> bool {
        if !self.has_own_socket()
            || self.socket().clone().poll_recv(cx, &mut self.read).is_pending()
        {
            return false;
        }
        self.sort_read(out);
        true
    }

    /// For a task that is busy. It lasts until the next [`watch`](Self::watch).
    pub(in crate::transport) fn stop_watching(&self) {
        if self.has_own_socket() {
            self.socket().stop_watching();
        }
    }

    /// Moves what was read from its own socket to `out`, or to the connection that it is for.
    fn sort_read(&mut self, out: &mut Vec<(Datagram, Instant)>) {
        if self.read.is_empty() {
            return;
        }
        let now = self.port.transport.settings.network.now();
        let mut read = std::mem::take(&mut self.read);
        let mut strays = Vec::new();
        for datagram in read.drain(..) {
            if self.tcp.is_some() || self.is_ours(&datagram.bytes) {
                out.push((datagram, now));
            } else {
                strays.push(datagram);
            }
        }
        self.read = read;
        if !strays.is_empty() {
            self.port.sort(&mut strays);
        }
    }

    /// A new client may have the address of an old one, and so reach the old one's socket.
    fn is_ours(&mut self, packet: &[u8]) -> bool {
        let Role::Listening { routes, .. } = &self.port.role else { return true };
        let Some(id) = short_header_id(packet) else { return false };
        if self.id != Some(id) {
            let found = lock(routes).find(packet);
            if !found.is_some_and(|inbox| Arc::ptr_eq(&inbox, &self.inbox)) {
                return false;
            }
            self.id = Some(id);
        }
        true
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Role::Listening { routes, .. } = &self.port.role {
            lock(routes).remove(self.number);
        }
    }
}
