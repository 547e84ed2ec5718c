//! One QUIC connection: its packets, timers and events.

mod explain;
mod liveness;
mod output;
mod start;
mod stats;
mod streams;

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use liveness::{Liveness, Verdict};
use output::{Copies, Output};
use quinn_proto::{
    ConnectionError, ConnectionHandle, DatagramEvent, Endpoint, StreamEvent, Transmit,
};
use rustls::pki_types::CertificateDer;
pub(crate) use stats::PathStats;
pub(crate) use streams::{Read, Stream, Written};
use tokio::time::Sleep;

use super::{
    Carrier, Tls,
    congestion::Hints,
    datagram::Datagram,
    port::{Purpose, Registration, Remainder},
    tuning::{INITIAL_ROUND_TRIP, Transport},
};
use crate::{Error, ErrorKind, Identity, Result, wire::Reason};

/// The bytes read, and the bytes sent, in one turn. Other tasks wait no longer than this takes,
/// and the packets stay in the core's cache from decryption to their last copy.
const TURN_BYTES: usize = 256 << 10;

/// A system call costs about as much as sending this many bytes.
const CALL_BYTES: usize = 8 << 10;

/// A smoothed round trip that more than doubles in one turn, and gains this much besides, has taken
/// in a sample of about a second or more. That is a pause, since no queue grows so suddenly.
const SUDDEN_GAIN: Duration = Duration::from_millis(100);

/// quinn holds acknowledgements behind a full congestion window, so two ends that both have a full
/// one wait for each other. After this long, RFC 9000's default limit, one packet goes regardless.
const LONGEST_ACK_DELAY: Duration = Duration::from_millis(25);

/// A connection, owned by the task that polls it.
///
/// A turn is [`receive`](Self::receive), then [`accept`](Self::accept) and [`event`](Self::event)
/// until there are none, then writes, then [`transmit`](Self::transmit).
pub(crate) struct Connection {
    quic: quinn_proto::Connection,
    /// Decodes this connection's packets and issues its ids.
    endpoint: Endpoint,
    handle: ConnectionHandle,
    registration: Registration,
    /// The limit on each kind of the peer's streams, while it has been told of fewer.
    withheld_streams: [Option<u32>; 2],
    /// Datagrams for QUIC, and whether the last turn left others unread.
    batch: Vec<(Datagram, Instant)>,
    more_waiting: bool,
    output: Output,
    timer: Option<(Instant, Pin<Box<Sleep>>)>,
    hints: Arc<Hints>,
    tls: Arc<Tls>,
    liveness: Liveness,
    /// Whether the next packet leaves even if the congestion window is full.
    bypass_window: bool,
    /// How many frames have come that the peer wants acknowledged, and by when a packet must leave
    /// for the newest of them.
    frames_to_acknowledge: u64,
    ack_deadline: Option<Instant>,
    /// Whether packets may carry ECN marks at all.
    may_mark: bool,
    /// The network's last report about our packets, since the peer was last heard.
    report: Option<Error>,
    /// How many of our probes were refused; how many of the session's lanes', and how many of those
    /// are counted already.
    refusals: u64,
    lane_refusals: u64,
    lane_refusals_counted: u64,
    loss: Loss,
    socket_buffers: (usize, usize),
}

/// Whether the connection is lost, as far as [`Event::Lost`] goes.
enum Loss {
    NotYet,
    /// For a cause that QUIC does not know of.
    Pending(Error),
    Reported,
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
    /// It comes once, and no event follows it.
    Lost(Error),
}

/// Taking turns.
impl Connection {
    /// Takes in waiting packets and expired timers.
    pub(crate) fn receive(&mut self, cx: &Context<'_>) {
        let remainder = self.registration.take(cx, TURN_BYTES, &mut self.batch);
        if remainder == Remainder::Evicted {
            self.lose(explain::evicted());
        }
        // Packets come first: they may be the very acknowledgements that a timer waits for.
        let round_trip = self.quic.rtt();
        let any_packets = self.take_in_batch();
        if let Some(error) = self.output.socket.take_ending() {
            self.lose(explain::tcp_ended(error));
        }
        let now = self.now();
        if any_packets {
            let frames = self.quic.stats().frame_rx;
            let to_acknowledge = frames.stream + frames.ping;
            self.liveness.on_frames(frames.acks + to_acknowledge, self.hints.acknowledged(), now);
            if to_acknowledge > std::mem::replace(&mut self.frames_to_acknowledge, to_acknowledge) {
                self.ack_deadline.get_or_insert(now + LONGEST_ACK_DELAY);
            }
            self.report = None;
            self.forget_pause(round_trip, now);
            self.registration.follow(self.quic.remote_address());
        }
        if self.quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.quic.handle_timeout(now);
        }
        if self.is_established() && self.liveness.take_probe(now) {
            self.probe(now);
        }
        if self.ack_deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.bypass_window = true;
        }
        self.serve_endpoint();
        self.more_waiting = remainder == Remainder::More;
    }

    pub(crate) fn event(&mut self) -> Option<Event> {
        use quinn_proto::Event as Quic;
        if matches!(self.loss, Loss::Reported) {
            return None;
        }
        while let Some(event) = self.quic.poll() {
            return Some(match event {
                Quic::Connected => Event::Connected,
                Quic::ConnectionLost { reason } => {
                    self.loss = Loss::Reported;
                    Event::Lost(self.explain_ending(reason))
                }
                Quic::Stream(StreamEvent::Readable { id }) => Event::Readable(Stream(id)),
                Quic::Stream(StreamEvent::Finished { id }) => Event::Acknowledged(Stream(id)),
                Quic::Stream(StreamEvent::Stopped { id, .. }) => Event::Stopped(Stream(id)),
                _ => continue,
            });
        }
        let Loss::Pending(error) = &self.loss else { return None };
        let event = Event::Lost(error.clone());
        self.loss = Loss::Reported;
        Some(event)
    }

    /// Sends packets, and returns whether another turn is due at once. If not, the task is woken when
    /// one is.
    pub(crate) fn transmit(&mut self, cx: &mut Context<'_>) -> bool {
        if self.send(cx) || self.more_waiting {
            self.registration.stop_watching();
            return true;
        }
        if self.registration.watch(cx, &mut self.batch) {
            return true;
        }
        let Some(mut deadline) = self.quic.poll_timeout() else { return false };
        if self.is_established() {
            deadline = deadline.min(self.liveness.next_probe());
            deadline = deadline.min(self.ack_deadline.unwrap_or(deadline));
        }
        self.wake_at(cx, deadline)
    }

    /// Sends one turn's packets. Returns whether there may be more.
    pub(crate) fn send(&mut self, cx: &mut Context<'_>) -> bool {
        let now = self.now();
        let mut sent = 0;
        while sent < TURN_BYTES
            && let Poll::Ready(blocked) = self.output.poll_blocked(cx)
            && let Some(transmit) = blocked.or_else(|| self.next_batch(now))
        {
            sent += transmit.size.max(CALL_BYTES);
            let copies = self.copies_of(&transmit);
            self.output.send(transmit, copies, now);
        }
        self.serve_endpoint();
        sent >= TURN_BYTES
    }

    /// Takes turns until `done`, which runs between receiving and transmitting, has an answer.
    pub(crate) async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> T {
        loop {
            let turn = poll_fn(|cx| {
                self.receive(cx);
                let answer = done(self);
                let more = self.transmit(cx);
                if more || answer.is_some() { Poll::Ready(answer) } else { Poll::Pending }
            });
            match turn.await {
                Some(answer) => return answer,
                None => tokio::task::yield_now().await,
            }
        }
    }

    /// Gives QUIC the datagrams that were taken from the inbox. Returns whether there were any.
    fn take_in_batch(&mut self) -> bool {
        let any = !self.batch.is_empty();
        // What the endpoint would answer to a stray datagram is not sent. The port answers those.
        let mut unsent = Vec::new();
        for (Datagram { from, to, ecn, bytes }, time) in self.batch.drain(..) {
            unsent.clear();
            self.hints.count_received(bytes.len());
            if let Some(DatagramEvent::ConnectionEvent(_, event)) =
                self.endpoint.handle(time, from, to, ecn, bytes, &mut unsent)
            {
                self.quic.handle_event(event);
            }
        }
        any
    }

    /// Writes the next batch of packets to the output's buffer.
    fn next_batch(&mut self, now: Instant) -> Option<Transmit> {
        let urgent = std::mem::take(&mut self.bypass_window) || self.quic.is_closed();
        let segments = if urgent { 1 } else { self.output.segments(self.quic.current_mtu(), now) };
        self.output.buffer.clear();
        // TCP has congestion control of its own, and a socket without room holds packets back.
        let is_tcp = self.carrier() == Carrier::Tcp;
        self.hints.set_bypass(urgent || is_tcp);
        let transmit = self.quic.poll_transmit(now, segments, &mut self.output.buffer);
        self.hints.set_bypass(false);
        let mut transmit = transmit?;
        self.ack_deadline = None;
        let stuck = self.quic.is_handshaking() && self.liveness.handshake_is_stuck(now);
        if stuck || is_tcp || !self.may_mark {
            transmit.ecn = None;
        }
        Some(transmit)
    }

    fn copies_of(&self, transmit: &Transmit) -> Copies {
        if self.quic.is_handshaking() || self.carrier() == Carrier::Tcp {
            Copies::One
        } else if transmit.ecn.is_some() && self.liveness.is_repeating_probes() {
            Copies::SecondUnmarked
        } else if self.hints.repeats(transmit.size) {
            Copies::Two
        } else {
            Copies::One
        }
    }

    /// Asks for a turn no later than `deadline`. Returns whether it is due at once.
    fn wake_at(&mut self, cx: &mut Context<'_>, deadline: Instant) -> bool {
        let network = &self.registration.port.transport.settings.network;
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

    /// Passes the connection's requests, such as for new ids, to its endpoint.
    fn serve_endpoint(&mut self) {
        while let Some(event) = self.quic.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(self.handle, event) {
                self.quic.handle_event(answer);
            }
        }
    }
}

/// Outages and dead peers.
impl Connection {
    /// Makes the peer acknowledge a packet, even if the congestion window is full.
    pub(crate) fn ping(&mut self) {
        self.quic.ping();
        self.bypass_window = true;
    }

    /// Whether the peer has left a probe unanswered.
    pub(crate) fn is_probing(&self) -> bool {
        self.liveness.is_probing()
    }

    /// Counts the refusals of the session's lanes, `total` in all, as this connection's too. A host
    /// sends few, and whichever connection probes first gets them.
    pub(crate) fn set_lane_refusals(&mut self, total: u64) {
        self.lane_refusals = total;
    }

    /// What this host or the network has said against reaching the peer since it was last heard.
    pub(crate) fn obstacle(&mut self) -> Option<Error> {
        self.read_report();
        self.last_obstacle().cloned()
    }

    /// No acknowledgement has come for a while: asks for one, or gives the peer up.
    fn probe(&mut self, now: Instant) {
        let refused = self.read_report() == Some(io::ErrorKind::ConnectionRefused);
        self.refusals += u64::from(refused);
        if refused || self.lane_refusals > self.lane_refusals_counted {
            self.lane_refusals_counted = self.lane_refusals;
            self.liveness.on_refusal(now);
        }
        match self.liveness.verdict(now) {
            None => self.ping(),
            Some(Verdict::PortClosed) => self.lose(explain::port_closed()),
            Some(Verdict::Silent) => {
                self.lose(explain::silence(self.transport(), self.last_obstacle()));
            }
        }
    }

    /// Takes the socket's newest report about the peer, if there is one, and returns its kind.
    fn read_report(&mut self) -> Option<io::ErrorKind> {
        let peer = self.quic.remote_address();
        let report = self.registration.take_report(peer)?;
        let kind = report.kind();
        self.report = Some(explain::report(report, peer.port()));
        Some(kind)
    }

    fn explain_ending(&self, reason: ConnectionError) -> Error {
        let error = explain::ending(self.transport(), &self.tls, reason, self.last_obstacle());
        // A peer that gives this end up says so with the code for an abort.
        if error.kind() == ErrorKind::Aborted && self.liveness.is_unheard() {
            return explain::one_way(self.last_obstacle());
        }
        error
    }

    fn last_obstacle(&self) -> Option<&Error> {
        self.output.failure.as_ref().or(self.report.as_ref())
    }

    /// Starts the estimate of the round trip afresh, if it has just leapt from `before`.
    ///
    /// The first acknowledgement after an outage may be of a packet sent before it, and quinn takes
    /// that whole time for a round trip. It then paces and retransmits at a crawl for seconds.
    fn forget_pause(&mut self, before: Duration, now: Instant) {
        // With no estimate yet, the first sample is believed however long it is.
        if before != INITIAL_ROUND_TRIP && self.quic.rtt() > before * 2 + SUDDEN_GAIN {
            // This also makes a new controller, which is given the old one's state.
            self.hints.keep_controller(self.quic.congestion_state().clone_box());
            self.quic.path_changed(now);
        }
    }

    fn lose(&mut self, error: Error) {
        if matches!(self.loss, Loss::NotYet) {
            self.loss = Loss::Pending(error);
        }
    }
}

/// Starting, ending, and what there is to know.
impl Connection {
    fn new(
        registration: Registration,
        endpoint: Endpoint,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        hints: Arc<Hints>,
        tls: Arc<Tls>,
    ) -> Self {
        let settings = &registration.port.transport.settings;
        Self {
            liveness: Liveness::new(settings.liveness, settings.network.now()),
            output: Output::new(registration.socket().clone()),
            socket_buffers: registration.socket().buffers(),
            quic,
            endpoint,
            handle,
            registration,
            withheld_streams: [None; 2],
            batch: Vec::new(),
            more_waiting: false,
            timer: None,
            hints,
            tls,
            bypass_window: false,
            frames_to_acknowledge: 0,
            ack_deadline: None,
            may_mark: true,
            report: None,
            refusals: 0,
            lane_refusals: 0,
            lane_refusals_counted: 0,
            loss: Loss::NotYet,
        }
    }

    /// Waits for any sign of the peer.
    pub(crate) async fn answered(&mut self) {
        self.drive_until(|this| {
            (this.stats().bytes_received > 0 || this.is_closed()).then_some(())
        })
        .await;
    }

    /// Lets the peer open `two_way` and `one_way` streams at once, now that it is trusted.
    pub(crate) fn admit(&mut self, purpose: Purpose, two_way: u32, one_way: u32) -> Result<()> {
        if !self.registration.admit(purpose, self.quic.local_ip(), self.quic.remote_address()) {
            return Err(explain::port_is_full());
        }
        self.output.socket = self.registration.socket().clone();
        self.hints.join(&self.transport().company);
        self.allow_streams(two_way, one_way);
        Ok(())
    }

    /// Tells the peer why the connection ends, unless it has ended, and stays to repeat that for
    /// a few round trips in case the packet is lost. An evicted handshake does not stay.
    pub(crate) async fn close(mut self, reason: &Reason) {
        self.start_closing(reason);
        let done = |this: &mut Self| this.quic.is_drained() || this.registration.is_evicted();
        self.drive_until(|this| done(this).then_some(())).await;
    }

    /// Tells congestion control how much the peer's socket can hold.
    pub(crate) fn set_peer_buffer(&self, bytes: u32) {
        self.hints.set_peer_buffer(bytes.into());
    }

    /// Who the peer proved to be. Known after [`Event::Connected`].
    pub(crate) fn identity(&self) -> Result<Identity> {
        self.tls.material.identify(&self.peer_chain())
    }

    /// The certificates that the peer showed. Known after [`Event::Connected`].
    pub(crate) fn peer_chain(&self) -> Vec<CertificateDer<'static>> {
        let chain = self.quic.crypto_session().peer_identity();
        chain.and_then(|chain| chain.downcast().ok()).map_or_else(Vec::new, |chain| *chain)
    }

    /// The credentials of its handshake.
    pub(crate) fn tls(&self) -> &Arc<Tls> {
        &self.tls
    }

    pub(crate) fn remote_addr(&self) -> SocketAddr {
        let mut addr = self.quic.remote_address();
        addr.set_ip(addr.ip().to_canonical());
        addr
    }

    pub(crate) fn carrier(&self) -> Carrier {
        self.output.socket.carrier()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.quic.is_closed()
    }

    /// This end's port, if the peer's address is one of this host's.
    #[cfg(target_os = "linux")]
    pub(crate) fn port_if_local(&self) -> Option<u16> {
        let route = self.transport().settings.network.route(self.remote_addr());
        route.local.then(|| self.registration.port.local_addr().port())
    }

    /// Whether no other connection's datagrams fill the buffer of its socket.
    pub(crate) fn has_own_socket(&self) -> bool {
        self.registration.has_own_socket()
    }

    /// Whether the port that accepted it has as many connections as it may.
    pub(crate) fn port_is_full(&self) -> bool {
        self.registration.port.is_full()
    }

    pub(crate) fn stats(&self) -> PathStats {
        let stats = self.quic.stats();
        PathStats {
            carrier: self.carrier(),
            rtt: stats.path.rtt,
            min_rtt: stats.path.min_rtt,
            mtu: stats.path.current_mtu,
            window: stats.path.cwnd,
            bytes_sent: stats.udp_tx.bytes,
            bytes_received: stats.udp_rx.bytes,
            acks_received: self.hints.acknowledged(),
            packets_sent: stats.udp_tx.datagrams,
            packets_lost: stats.path.lost_packets,
            bytes_acknowledged: self.hints.acknowledged_bytes(),
            refusals: self.refusals,
            send_buffer: self.socket_buffers.0,
            receive_buffer: self.socket_buffers.1,
        }
    }

    fn start_closing(&mut self, reason: &Reason) {
        let text = Bytes::copy_from_slice(reason.text().as_bytes());
        self.quic.close(self.now(), reason.code().into(), text);
    }

    fn is_established(&self) -> bool {
        !self.quic.is_handshaking() && !self.quic.is_closed() && matches!(self.loss, Loss::NotYet)
    }

    fn transport(&self) -> &Transport {
        &self.registration.port.transport
    }

    fn now(&self) -> Instant {
        self.transport().settings.network.now()
    }
}

impl Drop for Connection {
    /// Its task was dropped, perhaps with the whole runtime. One packet spares the peer its
    /// liveness timeout.
    fn drop(&mut self) {
        if self.quic.is_closed() {
            return;
        }
        let text = "the peer exited without shutting down";
        self.start_closing(&Reason::new(ErrorKind::Aborted, text));
        let now = self.now();
        if let Some(transmit) = self.next_batch(now) {
            self.registration.socket().send(&transmit, &self.output.buffer);
        }
    }
}
