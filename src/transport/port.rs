//! A bound socket, and the task that sorts its datagrams by connection.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use quinn_proto::{
    ConnectionEvent, ConnectionHandle, DatagramEvent, Endpoint, EndpointEvent, Incoming,
};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Connection, Transport,
    congestion::Hints,
    socket::{Datagram, Socket},
    udp,
};
use crate::{
    Error, Result,
    sync::{Waiter, lock},
};

/// With more handshakes than this under way, a client must first prove its address.
const UNPROVEN_HANDSHAKES: usize = 64;

/// With this many under way, a new handshake ends the oldest, so that handshakes left unfinished
/// cannot keep anyone out.
const MAX_HANDSHAKES: usize = 512;

/// What may wait for a connection's task, before and after the peer is admitted. More is dropped,
/// as a full socket buffer would drop it.
const INBOX_BYTES: [usize; 2] = [64 << 10, 16 << 20];

/// What a waiting datagram costs beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 256;

type Acceptor = Arc<dyn Fn(Connection) + Send + Sync>;

/// A socket and its connections. It closes when the last of them and of its handles is gone.
pub(crate) struct Port {
    pub(super) transport: Arc<Transport>,
    pub(super) socket: Arc<Socket>,
    local_addr: SocketAddr,
    state: Mutex<State>,
    _reader: AbortOnDropHandle<()>,
}

struct State {
    endpoint: Endpoint,
    routes: FxHashMap<ConnectionHandle, Arc<Mutex<Inbox>>>,
    acceptor: Option<Acceptor>,
    /// Incoming connections that are not yet admitted, oldest first.
    handshakes: BTreeMap<u64, ConnectionHandle>,
    next_ticket: u64,
    admitted: usize,
}

/// The datagrams that wait for one connection's task.
#[derive(Default)]
pub(super) struct Inbox {
    events: VecDeque<(ConnectionEvent, usize)>,
    bytes: usize,
    waiter: Waiter,
    /// The key of the connection in `handshakes`.
    ticket: Option<u64>,
    admitted: bool,
    pub(super) evicted: bool,
}

impl Port {
    /// Binds `addr`.
    pub(crate) fn bind(transport: &Arc<Transport>, addr: SocketAddr) -> Result<Arc<Self>> {
        let _runtime = transport.runtime.enter();
        let failed = |error| Error::io(format!("cannot bind UDP address {addr}"), error);
        let settings = &transport.settings;
        let socket = Arc::new(settings.network.bind(addr, settings.socket_buffer).map_err(failed)?);
        let local_addr = socket.local_addr().map_err(failed)?;
        let config = Arc::new(transport.endpoint_config(local_addr));
        let state = State {
            endpoint: Endpoint::new(config, None, true, None),
            routes: FxHashMap::default(),
            acceptor: None,
            handshakes: BTreeMap::new(),
            next_ticket: 0,
            admitted: 0,
        };
        // The reader starts when this is dropped, since it cannot reach a port that is half built.
        let (_building, built) = oneshot::channel();
        Ok(Arc::new_cyclic(|port| Self {
            _reader: AbortOnDropHandle::new(transport.tasks.spawn(read(port.clone(), built))),
            transport: transport.clone(),
            socket,
            local_addr,
            state: Mutex::new(state),
        }))
    }

    /// Starts a connection to `peer` from a port of its own.
    pub(crate) fn dial(
        transport: &Arc<Transport>,
        peer: SocketAddr,
        name: &str,
    ) -> Result<Connection> {
        let port = Self::bind(transport, udp::any_address(peer))?;
        let hints = Arc::<Hints>::default();
        let config = transport.client_config(peer, hints.clone());
        let now = transport.settings.network.now();
        let mut state = lock(&port.state);
        let (handle, quic) = state
            .endpoint
            .connect(now, config, peer, name)
            .map_err(|error| Error::invalid(format!("cannot connect: {error}")))?;
        let inbox = state.routes.entry(handle).or_default().clone();
        drop(state);
        Ok(Connection::new(port, handle, quic, inbox, hints))
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Gives each new connection to `acceptor`. Without one, clients hear nothing and try again.
    pub(crate) fn set_acceptor(&self, acceptor: Option<Acceptor>) {
        let config = acceptor.as_ref().map(|_| self.transport.server_config(None));
        let mut state = lock(&self.state);
        state.endpoint.set_server_config(config);
        let _old = std::mem::replace(&mut state.acceptor, acceptor);
        drop(state);
    }

    /// Stops counting a connection as a handshake. Returns false if others have filled the port
    /// since it began, or have evicted it.
    pub(super) fn admit(&self, inbox: &Mutex<Inbox>) -> bool {
        let mut state = lock(&self.state);
        let mut inbox = lock(inbox);
        let Some(ticket) = inbox.ticket else { return true };
        if inbox.evicted || state.admitted >= self.transport.settings.max_connections {
            return false;
        }
        state.handshakes.remove(&ticket);
        state.admitted += 1;
        (inbox.ticket, inbox.admitted) = (None, true);
        true
    }

    pub(super) fn report(
        &self,
        handle: ConnectionHandle,
        event: EndpointEvent,
    ) -> Option<ConnectionEvent> {
        let mut state = lock(&self.state);
        if event.is_drained()
            && let Some(inbox) = state.routes.remove(&handle)
        {
            let mut inbox = lock(&inbox);
            if let Some(ticket) = inbox.ticket.take() {
                state.handshakes.remove(&ticket);
            }
            state.admitted -= usize::from(inbox.admitted);
        }
        state.endpoint.handle_event(handle, event)
    }

    fn sort(self: &Arc<Self>, datagrams: &mut Vec<Datagram>, wakers: &mut Vec<Waker>) {
        let now = self.transport.settings.network.now();
        let (mut response, mut accepted) = (Vec::new(), Vec::new());
        let mut state = lock(&self.state);
        for Datagram { from, to, ecn, bytes } in datagrams.drain(..) {
            let len = bytes.len();
            response.clear();
            match state.endpoint.handle(now, from, to, ecn, bytes, &mut response) {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    wakers.extend(
                        state.routes.get(&handle).and_then(|inbox| lock(inbox).push(event, len)),
                    );
                }
                Some(DatagramEvent::NewConnection(incoming)) => {
                    accepted.extend(self.accept(&mut state, incoming, now, wakers));
                }
                Some(DatagramEvent::Response(transmit)) => {
                    self.socket.try_send(&transmit, &response);
                }
                None => {}
            }
        }
        let acceptor = if accepted.is_empty() { None } else { state.acceptor.clone() };
        drop(state);
        wakers.drain(..).for_each(Waker::wake);
        if let Some(acceptor) = acceptor {
            accepted.into_iter().for_each(&*acceptor);
        }
    }

    fn accept(
        self: &Arc<Self>,
        state: &mut State,
        incoming: Incoming,
        now: Instant,
        wakers: &mut Vec<Waker>,
    ) -> Option<Connection> {
        let mut response = Vec::new();
        let peer = incoming.remote_address();
        let answer = if state.admitted >= self.transport.settings.max_connections {
            Some(state.endpoint.refuse(incoming, &mut response))
        } else if state.handshakes.len() >= UNPROVEN_HANDSHAKES
            && !incoming.remote_address_validated()
        {
            let retry = state.endpoint.retry(incoming, &mut response);
            retry.map_err(|error| state.endpoint.ignore(error.into_incoming())).ok()
        } else {
            let hints = Arc::<Hints>::default();
            let config = self.transport.server_config(Some((peer, hints.clone())));
            match state.endpoint.accept(incoming, now, &mut response, Some(config)) {
                Ok((handle, quic)) => {
                    let inbox = state.add_handshake(handle, wakers);
                    return Some(Connection::new(self.clone(), handle, quic, inbox, hints));
                }
                Err(error) => error.response,
            }
        };
        if let Some(transmit) = answer {
            self.socket.try_send(&transmit, &response);
        }
        None
    }
}

impl State {
    fn add_handshake(
        &mut self,
        handle: ConnectionHandle,
        wakers: &mut Vec<Waker>,
    ) -> Arc<Mutex<Inbox>> {
        if self.handshakes.len() >= MAX_HANDSHAKES
            && let Some((_, oldest)) = self.handshakes.pop_first()
            && let Some(inbox) = self.routes.get(&oldest)
        {
            let mut inbox = lock(inbox);
            inbox.evicted = true;
            wakers.extend(inbox.waiter.take());
        }
        self.next_ticket += 1;
        self.handshakes.insert(self.next_ticket, handle);
        let inbox = Inbox { ticket: Some(self.next_ticket), ..Inbox::default() };
        self.routes.entry(handle).insert_entry(Arc::new(Mutex::new(inbox))).get().clone()
    }
}

impl Inbox {
    fn push(&mut self, event: ConnectionEvent, len: usize) -> Option<Waker> {
        let cost = len + DATAGRAM_OVERHEAD;
        if self.bytes + cost <= INBOX_BYTES[usize::from(self.ticket.is_none())] {
            self.bytes += cost;
            self.events.push_back((event, cost));
        }
        self.waiter.take()
    }

    /// Moves about `most` bytes of datagrams to `out`, and says whether more are waiting.
    pub(super) fn take(
        &mut self,
        cx: &Context<'_>,
        most: usize,
        out: &mut Vec<ConnectionEvent>,
    ) -> bool {
        let floor = self.bytes.saturating_sub(most);
        while self.bytes > floor
            && let Some((event, cost)) = self.events.pop_front()
        {
            self.bytes -= cost;
            out.push(event);
        }
        self.waiter.register(cx);
        self.bytes > 0
    }
}

/// Holds the port only while it works, so that dropping the port frees its address at once.
async fn read(port: Weak<Port>, built: oneshot::Receiver<()>) {
    let _ = built.await;
    let (mut datagrams, mut wakers) = (Vec::new(), Vec::new());
    loop {
        let batch = poll_fn(|cx| {
            let Some(port) = port.upgrade() else { return Poll::Pending };
            port.socket.poll_recv(cx, &mut datagrams).map_ok(|more| {
                port.sort(&mut datagrams, &mut wakers);
                more
            })
        });
        match batch.await {
            Ok(false) => {}
            Ok(true) => tokio::task::yield_now().await,
            Err(error) => {
                // Such errors pass, or else the connections time out and say so.
                tracing::debug!(%error, "cannot receive");
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }
}
