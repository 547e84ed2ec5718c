//! A bound socket, and the task that sorts its datagrams by connection.
//!
//! A client's port has one connection, which reads the socket itself. A listening port's task gets
//! what no connection's own socket takes. It only sorts. Even a new connection's first packet is
//! just screened here, and its TLS handshake runs in the connection's own task, so a crowd of new
//! clients delays no established one.

mod bind;
mod inbox;
mod own_socket;
mod registration;
mod routes;
mod tcp_clients;

use std::{
    future::poll_fn,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, ready},
    time::Instant,
};

use inbox::Inbox;
pub(super) use inbox::Remainder;
use quinn_proto::{ConnectionId, ConnectionIdGenerator, DatagramEvent, Endpoint};
pub(super) use registration::Registration;
pub(crate) use routes::Purpose;
use routes::{IssuedId, Routes, long_header_id, short_header_id};
use tokio::{net::TcpListener, sync::oneshot};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    datagram::Datagram,
    socket::Socket,
    tcp,
    tls::Tls,
    tuning::{PortKeys, Transport},
    udp,
};
use crate::{Error, Result, sync::lock};

/// With more handshakes than this under way, a client must first prove its address.
const UNPROVEN_HANDSHAKES: usize = 64;

/// After so many datagrams for no connection, a turn of the reader takes no further batch. Each may start
/// a handshake, and those must run before newer ones take their places.
const STRANGERS_IN_A_TURN: usize = 32;

/// What the id that a lane makes up for its first packets starts with. It proves nothing.
pub(super) const LANE_ID_PREFIX: &[u8; 8] = b"TDC-lane";

type Acceptor = Arc<dyn Fn(Arrival) + Send + Sync>;

/// A socket and its connections. It closes when the last of them and of its handles is gone.
pub(crate) struct Port {
    pub(super) transport: Arc<Transport>,
    pub(super) socket: Arc<Socket>,
    local_addr: SocketAddr,
    /// For new connections.
    keys: Mutex<PortKeys>,
    role: Role,
    /// Cancelled when it loses its acceptor, which is for good.
    closed: CancellationToken,
}

enum Role {
    /// A client's port has one connection, which gets every datagram.
    Dialling,
    Listening {
        routes: Arc<Mutex<Routes>>,
        screen: Box<Mutex<Screen>>,
        tcp: Option<TcpListener>,
        _tasks: Vec<AbortOnDropHandle<()>>,
    },
}

/// What deals with datagrams that are for no connection.
struct Screen {
    /// It holds no connection. It answers with resets, retries and refusals.
    quic: Endpoint,
    /// The credentials that the port's keys come from.
    tls: Arc<Tls>,
    acceptor: Option<Acceptor>,
    /// Whether only connections that say that they are lanes are answered.
    lanes_only: bool,
}

/// A client's first packet, which has passed the screen. No cryptography is done for it yet.
pub(crate) struct Arrival {
    pub(super) registration: Registration,
    pub(super) first: Datagram,
    pub(super) time: Instant,
}

impl Port {
    /// Binds `addr` to listen on. Clients hear nothing until it has an acceptor.
    pub(crate) fn bind(transport: &Arc<Transport>, addr: SocketAddr) -> Result<Arc<Self>> {
        let _runtime = transport.runtime.enter();
        let (socket, tcp) = bind::to_listen(&transport.settings, addr)?;
        // A process's first random bytes take 35 ms, which the first client would have to wait.
        let _ = aws_lc_rs::rand::fill(&mut [0]);
        // The tasks start when these are dropped, since they cannot reach a port that is half built.
        let (_building, built) = oneshot::channel();
        let (_building_tcp, built_tcp) = oneshot::channel();
        let tls = transport.tls();
        Self::new(transport, socket, |keys, port| {
            let quic = Endpoint::new(Arc::new(transport.endpoint_config(keys)), None, true, None);
            let screen =
                Box::new(Mutex::new(Screen { quic, tls, acceptor: None, lanes_only: false }));
            let mut tasks = vec![transport.tasks.spawn(read(port.clone(), built))];
            if tcp.is_some() {
                tasks.push(transport.tasks.spawn(tcp_clients::accept(port.clone(), built_tcp)));
            }
            let _tasks = tasks.into_iter().map(AbortOnDropHandle::new).collect();
            Role::Listening { routes: Arc::default(), screen, tcp, _tasks }
        })
    }

    /// Binds a port for one connection to `peer`.
    pub(super) fn for_dialling(
        transport: &Arc<Transport>,
        peer: SocketAddr,
    ) -> Result<Registration> {
        let _runtime = transport.runtime.enter();
        Self::around(transport, bind::to_dial(&transport.settings, udp::any_address(peer))?)
    }

    /// The same over TCP, once the server has greeted.
    pub(super) async fn for_dialling_tcp(
        transport: &Arc<Transport>,
        peer: SocketAddr,
    ) -> Result<Registration> {
        let socket = tcp::Socket::connect(peer).await.map_err(|error| {
            let port = peer.port();
            Error::io(format!("no server that accepts TCP is reached on TCP port {port}"), error)
        })?;
        Self::around(transport, Socket::Tcp(socket))
    }

    fn around(transport: &Arc<Transport>, socket: Socket) -> Result<Registration> {
        let port = Self::new(transport, socket, |_, _| Role::Dialling)?;
        Ok(Registration::new(port, Arc::default(), 0))
    }

    fn new(
        transport: &Arc<Transport>,
        socket: Socket,
        role: impl FnOnce(&PortKeys, &Weak<Self>) -> Role,
    ) -> Result<Arc<Self>> {
        let local_addr = socket.local_addr()?;
        let keys = transport.port_keys(local_addr);
        Ok(Arc::new_cyclic(|port| Self {
            transport: transport.clone(),
            socket: Arc::new(socket),
            local_addr,
            closed: CancellationToken::new(),
            role: role(&keys, port),
            keys: Mutex::new(keys),
        }))
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Gives each new connection to `acceptor`. `None` closes the port to new clients for good.
    pub(crate) fn set_acceptor(&self, acceptor: Option<Acceptor>) {
        let Role::Listening { screen, .. } = &self.role else { return };
        if acceptor.is_none() {
            self.closed.cancel();
        }
        let config = acceptor.as_ref().map(|_| self.transport.screening_config());
        let mut screen = lock(screen);
        screen.quic.set_server_config(config);
        screen.lanes_only = false;
        let _old = std::mem::replace(&mut screen.acceptor, acceptor);
        drop(screen);
    }

    /// Makes new clients hear nothing until the next acceptor is set. Lanes can still join.
    pub(crate) fn accept_lanes_only(&self) {
        if let Role::Listening { screen, .. } = &self.role {
            lock(screen).lanes_only = true;
        }
    }

    /// Whether it has as many connections as it may.
    pub(super) fn is_full(&self) -> bool {
        self.admitted() >= self.transport.settings.max_connections
    }

    /// How many connections it has accepted and still has.
    pub(super) fn admitted(&self) -> usize {
        let Role::Listening { routes, .. } = &self.role else { return 0 };
        lock(routes).admitted()
    }

    /// Reads and sorts datagrams. Returns whether more may be waiting.
    ///
    /// Every connection's task may run before the next turn, so a turn reads up to a datagram for each.
    /// With less, a busy server leaves the answers to its probes unread, and only probes the more.
    fn poll_turn(self: &Arc<Self>, cx: &mut Context<'_>, batch: &mut Vec<Datagram>) -> Poll<bool> {
        let mut left = self.admitted();
        let mut strangers = 0;
        loop {
            let more = ready!(self.socket.poll_recv(cx, batch));
            left = left.saturating_sub(batch.len().max(1));
            strangers += self.sort(batch);
            if !more || left == 0 || strangers >= STRANGERS_IN_A_TURN {
                return Poll::Ready(more);
            }
        }
    }

    /// Returns how many of them were for no connection.
    fn sort(self: &Arc<Self>, datagrams: &mut Vec<Datagram>) -> usize {
        let now = self.transport.settings.network.now();
        let Role::Listening { routes, screen, .. } = &self.role else { return 0 };
        let mut strangers = 0;
        let mut datagrams = datagrams.drain(..).peekable();
        while let Some(first) = datagrams.next() {
            let Some(inbox) = lock(routes).find(&first.bytes) else {
                self.screen(routes, screen, first, now);
                strangers += 1;
                continue;
            };
            // Datagrams come in runs for one connection, and a run costs one look-up.
            let id = short_header_id(&first.bytes);
            let in_run = |next: &Datagram| id.is_some() && short_header_id(&next.bytes) == id;
            let rest = std::iter::from_fn(|| datagrams.next_if(in_run));
            inbox.push(std::iter::once(first).chain(rest), now);
        }
        strangers
    }

    /// Answers a datagram that is for no connection, or starts one for it.
    fn screen(
        self: &Arc<Self>,
        routes: &Mutex<Routes>,
        screen: &Mutex<Screen>,
        datagram: Datagram,
        now: Instant,
    ) {
        // Screening consumes a datagram, and a new connection has to read it again.
        let first = long_header_id(&datagram.bytes).map(|_| datagram.clone());
        let full = self.is_full();
        let crowded = lock(routes).handshakes() >= UNPROVEN_HANDSHAKES;
        let Datagram { from, to, ecn, bytes } = datagram;
        let mut response = Vec::new();
        let mut screen = lock(screen);
        self.follow_credentials(&mut screen);
        if screen.lanes_only && long_header_id(&bytes).is_some_and(|id| !self.may_be_lane(id)) {
            return;
        }
        let answer = match screen.quic.handle(now, from, to, ecn, bytes, &mut response) {
            Some(DatagramEvent::Response(transmit)) => Some(transmit),
            Some(DatagramEvent::NewConnection(incoming)) if full => {
                Some(screen.quic.refuse(incoming, &mut response))
            }
            Some(DatagramEvent::NewConnection(incoming))
                if crowded && !incoming.remote_address_validated() =>
            {
                let retry = screen.quic.retry(incoming, &mut response);
                retry.map_err(|error| screen.quic.ignore(error.into_incoming())).ok()
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                screen.quic.ignore(incoming);
                let acceptor = screen.acceptor.clone();
                drop(screen);
                if let Some((acceptor, first)) = acceptor.zip(first) {
                    acceptor(self.register(routes, first, now));
                }
                return;
            }
            Some(DatagramEvent::ConnectionEvent(..)) | None => None,
        };
        drop(screen);
        if let Some(transmit) = answer {
            self.socket.send(&transmit, &response);
        }
    }

    /// Derives the keys again when the credentials have changed, as a restart would. Otherwise the
    /// restarted server could not reset the connections that are made from now on.
    fn follow_credentials(&self, screen: &mut Screen) {
        let tls = self.transport.tls();
        if Arc::ptr_eq(&tls, &screen.tls) {
            return;
        }
        let keys = self.transport.port_keys(self.local_addr);
        let server = screen.acceptor.as_ref().map(|_| self.transport.screening_config());
        screen.quic =
            Endpoint::new(Arc::new(self.transport.endpoint_config(&keys)), server, true, None);
        screen.tls = tls;
        *lock(&self.keys) = keys;
    }

    /// A lane that was asked to prove its address comes back with an id that this port made.
    fn may_be_lane(&self, id: &[u8]) -> bool {
        let is_ours = |id| lock(&self.keys).id_generator().validate(&ConnectionId::new(id)).is_ok();
        id.starts_with(LANE_ID_PREFIX) || (id.len() == size_of::<IssuedId>() && is_ours(id))
    }

    fn register(
        self: &Arc<Self>,
        routes: &Mutex<Routes>,
        first: Datagram,
        time: Instant,
    ) -> Arrival {
        let inbox = Arc::<Inbox>::default();
        let id = long_header_id(&first.bytes).expect("a first packet has a long header");
        let (number, evicted) = lock(routes).add(Some(id), inbox.clone());
        if let Some(evicted) = evicted {
            evicted.evict();
        }
        Arrival { registration: Registration::new(self.clone(), inbox, number), first, time }
    }
}

/// Holds the port only while it works, so that dropping the port frees its address at once.
async fn read(port: Weak<Port>, built: oneshot::Receiver<()>) {
    let _ = built.await;
    let mut datagrams = Vec::new();
    loop {
        let turn = poll_fn(|cx| match port.upgrade() {
            Some(port) => port.poll_turn(cx, &mut datagrams),
            None => Poll::Pending,
        });
        if turn.await {
            tokio::task::yield_now().await;
        }
    }
}
