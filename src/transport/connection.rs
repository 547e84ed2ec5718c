//! One QUIC connection: its packets, timers and events.

use std::{
    future::poll_fn,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use quinn_proto::{
    ConnectionError, ConnectionEvent, ConnectionHandle, Dir, EndpointEvent, StreamEvent, Transmit,
    TransportErrorCode,
};
use rustls::pki_types::CertificateDer;
use tokio::time::Sleep;

use super::{
    Port, Stream, congestion::Hints, liveness::Liveness, port::Inbox, tuning::MAX_BATCH_BYTES,
};
use crate::{Error, ErrorKind, Identity, Result, sync::lock, wire::Reason};

/// The bytes read, and the bytes sent, in one turn. Other tasks wait no longer than this takes,
/// and the packets stay in the core's cache from decryption to their last copy.
const TURN_BYTES: usize = 256 << 10;

/// A connection, owned by the task that polls it.
///
/// A turn is [`receive`](Self::receive), then [`accept`](Self::accept) and [`event`](Self::event) until there are none, then
/// writes, then [`transmit`](Self::transmit).
pub(crate) struct Connection {
    pub(super) quic: quinn_proto::Connection,
    port: Arc<Port>,
    /// `None` once the port has forgotten this connection.
    handle: Option<ConnectionHandle>,
    inbox: Arc<Mutex<Inbox>>,
    batch: Vec<ConnectionEvent>,
    buffer: Vec<u8>,
    /// What the socket had no room for, and the wait for room.
    blocked: Option<(Transmit, BoxFuture<'static, ()>)>,
    timer: Option<(Instant, Pin<Box<Sleep>>)>,
    evicted: bool,
    liveness: Liveness,
    lapsed: bool,
    buffers: (usize, usize),
    hints: Arc<Hints>,
}

#[derive(Debug)]
pub(crate) enum Event {
    /// TLS has finished at this end.
    Connected,
    Readable(Stream),
    /// The peer acknowledged all of a finished stream.
    Acknowledged(Stream),
    /// The peer wants no more of a stream.
    Stopped(Stream),
    Lost(Error),
}

/// What a connection knows of its path.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PathStats {
    pub(crate) rtt: Duration,
    pub(crate) min_rtt: Duration,
    pub(crate) mtu: u16,
    pub(crate) window: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) acks_received: u64,
    pub(crate) packets_sent: u64,
    pub(crate) packets_lost: u64,
    pub(crate) send_buffer: usize,
    pub(crate) receive_buffer: usize,
}

impl PathStats {
    /// With the window and the counts of `other` added.
    pub(crate) fn plus(self, other: &Self) -> Self {
        Self {
            window: self.window + other.window,
            bytes_sent: self.bytes_sent + other.bytes_sent,
            bytes_received: self.bytes_received + other.bytes_received,
            packets_sent: self.packets_sent + other.packets_sent,
            packets_lost: self.packets_lost + other.packets_lost,
            ..self
        }
    }
}

impl Connection {
    pub(super) fn new(
        port: Arc<Port>,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        inbox: Arc<Mutex<Inbox>>,
        hints: Arc<Hints>,
    ) -> Self {
        let settings = &port.transport.settings;
        Self {
            liveness: Liveness::new(settings.liveness, settings.network.now()),
            lapsed: false,
            quic,
            buffers: port.socket.buffers(),
            port,
            handle: Some(handle),
            inbox,
            batch: Vec::new(),
            buffer: Vec::new(),
            blocked: None,
            timer: None,
            evicted: false,
            hints,
        }
    }

    /// Takes in waiting packets and expired timers. Returns whether more packets are waiting.
    pub(crate) fn receive(&mut self, cx: &mut Context<'_>) -> bool {
        let mut inbox = lock(&self.inbox);
        let more = inbox.take(cx, TURN_BYTES, &mut self.batch);
        self.evicted = inbox.evicted;
        drop(inbox);
        for event in self.batch.drain(..) {
            self.quic.handle_event(event);
        }
        // Packets come first: they may be the very acknowledgements that a timer waits for.
        let now = self.now();
        if self.quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.quic.handle_timeout(now);
        }
        if now >= self.liveness.next_check {
            let frames = self.quic.stats().frame_rx;
            let lapsed = self.liveness.has_lapsed(frames.acks + frames.stream + frames.ping, now);
            self.lapsed |= lapsed && !self.quic.is_handshaking() && !self.quic.is_closed();
        }
        self.report();
        more
    }

    pub(crate) fn event(&mut self) -> Option<Event> {
        use quinn_proto::Event as Quic;
        loop {
            if self.evicted {
                let text = "the handshake gave way to newer ones";
                return Some(Event::Lost(Error::new(ErrorKind::Overloaded, text)));
            }
            let Some(event) = self.quic.poll() else {
                return self.lapsed.then(|| Event::Lost(self.explain(ConnectionError::TimedOut)));
            };
            return Some(match event {
                Quic::Connected => Event::Connected,
                Quic::ConnectionLost { reason } => Event::Lost(self.explain(reason)),
                Quic::Stream(StreamEvent::Readable { id }) => Event::Readable(Stream(id)),
                Quic::Stream(StreamEvent::Finished { id }) => Event::Acknowledged(Stream(id)),
                Quic::Stream(StreamEvent::Stopped { id, .. }) => Event::Stopped(Stream(id)),
                _ => continue,
            });
        }
    }

    /// Sends packets and sets the timer. Returns whether another turn is due at once.
    pub(crate) fn transmit(&mut self, cx: &mut Context<'_>) -> bool {
        let check = self.liveness.next_check;
        self.send(cx)
            || self
                .quic
                .poll_timeout()
                .is_some_and(|deadline| self.wake_at(cx, deadline.min(check)))
    }

    /// Sends one turn's packets. Returns whether there may be more.
    pub(crate) fn send(&mut self, cx: &mut Context<'_>) -> bool {
        let now = self.now();
        let mut sent = 0;
        while sent < TURN_BYTES {
            let transmit = match self.blocked.take() {
                Some((transmit, mut room)) => match room.as_mut().poll(cx) {
                    Poll::Ready(()) => transmit,
                    Poll::Pending => {
                        self.blocked = Some((transmit, room));
                        break;
                    }
                },
                None => {
                    let fit = MAX_BATCH_BYTES / usize::from(self.quic.current_mtu());
                    let segments = fit.min(self.port.socket.max_segments()).max(1);
                    self.buffer.clear();
                    match self.quic.poll_transmit(now, segments, &mut self.buffer) {
                        Some(transmit) => transmit,
                        None => break,
                    }
                }
            };
            // A system call costs about as much as this many bytes.
            sent += transmit.size.max(8 << 10);
            if !self.port.socket.try_send(&transmit, &self.buffer) {
                let socket = self.port.socket.clone();
                self.blocked = Some((transmit, Box::pin(async move { socket.writable().await })));
            } else if self.hints.repeats(transmit.size) && !self.quic.is_handshaking() {
                self.port.socket.try_send(&transmit, &self.buffer);
            }
        }
        self.report();
        sent >= TURN_BYTES
    }

    /// Asks for a turn no later than `deadline`. Returns whether it is due at once.
    fn wake_at(&mut self, cx: &mut Context<'_>, deadline: Instant) -> bool {
        let network = &self.port.transport.settings.network;
        let (armed, sleep) = self.timer.get_or_insert_with(|| {
            (deadline, Box::pin(tokio::time::sleep_until(network.timer(deadline))))
        });
        // Deadlines move later with almost every packet. Waking early once is cheaper than
        // moving the timer each time.
        if deadline < *armed || sleep.is_elapsed() {
            *armed = deadline;
            sleep.as_mut().reset(network.timer(deadline));
        }
        sleep.as_mut().poll(cx).is_ready()
    }

    /// Tells the peer why the connection ends, unless it has ended, and stays to repeat that for
    /// a few round trips in case the packet is lost.
    pub(crate) async fn close(mut self, reason: &Reason) {
        let text = Bytes::copy_from_slice(reason.text().as_bytes());
        self.quic.close(self.now(), reason.code().into(), text);
        self.drive_until(|this| (this.quic.is_drained() || this.evicted).then_some(())).await;
    }

    /// Waits for any sign of the peer.
    pub(crate) async fn answered(&mut self) {
        self.drive_until(|this| {
            (this.stats().bytes_received > 0 || this.is_closed()).then_some(())
        })
        .await;
    }

    /// Takes turns until `done`, which runs between receiving and transmitting, has an answer.
    pub(crate) async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> T {
        loop {
            let turn = poll_fn(|cx| {
                let more = self.receive(cx);
                let answer = done(self);
                let more = self.transmit(cx) || more;
                if more || answer.is_some() { Poll::Ready(answer) } else { Poll::Pending }
            });
            match turn.await {
                Some(answer) => return answer,
                None => tokio::task::yield_now().await,
            }
        }
    }

    /// Lets the peer open `two_way` and `one_way` streams at once, now that it is trusted.
    pub(crate) fn admit(&mut self, two_way: u32, one_way: u32) -> Result<()> {
        if !self.port.admit(&self.inbox) {
            return Err(port_is_full());
        }
        for (dir, count) in [(Dir::Bi, two_way), (Dir::Uni, one_way)] {
            // quinn reports closed streams only once they are an eighth of the limit.
            let count = if count == 0 { 0 } else { count.saturating_add(count / 7 + 2) };
            self.quic.set_max_concurrent_streams(dir, count.into());
        }
        Ok(())
    }

    /// Tells congestion control how much the peer's socket can hold.
    pub(crate) fn set_peer_buffer(&self, bytes: u32) {
        self.hints.set_peer_buffer(bytes.into());
    }

    /// Who the peer proved to be. Known after [`Event::Connected`].
    pub(crate) fn identity(&self) -> Result<Identity> {
        let chain = self.quic.crypto_session().peer_identity();
        let chain = chain.and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
        self.port.transport.credentials.identify(chain.as_deref().map_or(&[], Vec::as_slice))
    }

    pub(crate) fn remote_addr(&self) -> SocketAddr {
        let mut addr = self.quic.remote_address();
        addr.set_ip(addr.ip().to_canonical());
        addr
    }

    /// Makes the peer acknowledge a packet.
    pub(crate) fn ping(&mut self) {
        self.quic.ping();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.quic.is_closed()
    }

    fn now(&self) -> Instant {
        self.port.transport.settings.network.now()
    }

    pub(crate) fn stats(&self) -> PathStats {
        let stats = self.quic.stats();
        PathStats {
            rtt: stats.path.rtt,
            min_rtt: stats.path.min_rtt,
            mtu: stats.path.current_mtu,
            window: stats.path.cwnd,
            bytes_sent: stats.udp_tx.bytes,
            bytes_received: stats.udp_rx.bytes,
            acks_received: stats.frame_rx.acks,
            packets_sent: stats.udp_tx.datagrams,
            packets_lost: stats.path.lost_packets,
            send_buffer: self.buffers.0,
            receive_buffer: self.buffers.1,
        }
    }

    fn report(&mut self) {
        while let Some(event) = self.quic.poll_endpoint_events() {
            let Some(handle) = self.handle else { continue };
            if event.is_drained() {
                self.handle = None;
            }
            if let Some(answer) = self.port.report(handle, event) {
                self.quic.handle_event(answer);
            }
        }
    }

    fn explain(&self, reason: ConnectionError) -> Error {
        let transport = &self.port.transport;
        let failure = |code: TransportErrorCode, detail: &str, by_peer| match u64::from(code) {
            // RFC 9001, section 4.8: these codes carry a TLS alert.
            code @ 0x100..0x200 => {
                transport.credentials.explain_failure(code as u8, detail, by_peer)
            }
            _ if code == TransportErrorCode::CONNECTION_REFUSED => port_is_full(),
            _ if code == TransportErrorCode::APPLICATION_ERROR => {
                Error::new(ErrorKind::Closed, "the peer closed the connection during the handshake")
            }
            _ => Error::protocol(format!("QUIC failed: {code}: {detail}")),
        };
        let lost = |text: &str| Error::new(ErrorKind::PeerLost, text);
        match reason {
            ConnectionError::TransportError(error) => failure(error.code, &error.reason, false),
            ConnectionError::ConnectionClosed(close) => {
                failure(close.error_code, &String::from_utf8_lossy(&close.reason), true)
            }
            ConnectionError::ApplicationClosed(close) => {
                let text = String::from_utf8_lossy(&close.reason);
                Reason::from_code(close.error_code.into_inner(), &text).to_error()
            }
            ConnectionError::Reset => {
                lost("the peer has restarted, or has forgotten the connection")
            }
            ConnectionError::TimedOut => lost(&format!(
                "the peer stopped answering (the liveness timeout is {:?}): it died, is frozen, \
                 or the network is down",
                transport.settings.liveness
            )),
            other => Error::protocol(format!("QUIC failed: {other}")),
        }
    }
}

fn port_is_full() -> Error {
    Error::new(ErrorKind::Overloaded, "the server is at its limit of connections")
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Its task was dropped, perhaps with the whole runtime. One packet spares the peer its
        // liveness timeout.
        if !self.quic.is_closed() && !self.evicted {
            let reason = Reason::new(ErrorKind::Aborted, "the peer exited without shutting down");
            let (now, text) = (self.now(), Bytes::copy_from_slice(reason.text().as_bytes()));
            self.quic.close(now, reason.code().into(), text);
            self.buffer.clear();
            if let Some(transmit) = self.quic.poll_transmit(now, 1, &mut self.buffer) {
                self.port.socket.try_send(&transmit, &self.buffer);
            }
        }
        if let Some(handle) = self.handle {
            self.port.report(handle, EndpointEvent::drained());
        }
    }
}
