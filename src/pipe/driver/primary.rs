//! The task that runs a session's primary connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout_at};

use super::{
    frames::FrameStreams,
    idle::IdleClock,
    meter::Meter,
    notices::Notices,
    stripes_in::StripeReceiver,
    stripes_out::StripeSender,
    yielding::{Deferral, Delivered, Yielding},
};
use crate::{
    Error, ErrorKind, Result,
    pipe::{
        context::{EndpointContext, Lease, Listed, runtime_ended, shut_down},
        session::{NewPipe, Request, Session},
    },
    transport::{Connection, Event, Stream},
    wire::{Marker, Reason},
};

/// How often a session is checked for idleness, and for credit that it no longer needs. Credit is
/// kept for two to three of these, which outlasts the pauses of a busy connection.
const UPKEEP: Duration = Duration::from_secs(5);

/// Takes each pipe that a client opens, with the marker that names its service.
pub(in crate::pipe) type OnNewPipe = Box<dyn Fn(&Marker, NewPipe) + Send + Sync>;

pub(in crate::pipe) struct PrimaryDriver {
    /// `None` only once it has been taken to be closed.
    conn: Option<Connection>,
    streams: Streams,
}

/// The streams of the connection, and what is known of each between turns.
struct Streams {
    context: Arc<EndpointContext>,
    session: Arc<Session>,
    /// `None` at a client, whose peer opens no pipes.
    on_new_pipe: Option<OnNewPipe>,
    frames: FrameStreams,
    stripes_out: StripeSender,
    stripes_in: StripeReceiver,
    notices: Notices,
    upkeep: Pin<Box<Sleep>>,
    idle: IdleClock,
    meter: Meter,
    _listed: Listed,
    /// Streams that have news, and pipes whose marker came, in this turn.
    readable: Vec<Stream>,
    new_pipes: Vec<(u64, Marker)>,
    /// Pipes whose marker did not come with their first bytes, each with its time limit.
    unmarked: VecDeque<(u64, Pin<Box<Sleep>>)>,
    deferral: Deferral,
}

impl PrimaryDriver {
    pub(in crate::pipe) fn new(
        context: Arc<EndpointContext>,
        conn: Connection,
        session: Arc<Session>,
        lease: Lease,
        listed: Listed,
        on_new_pipe: Option<OnNewPipe>,
    ) -> Self {
        let reorder_room = context.transport.settings.window;
        let streams = Streams {
            frames: FrameStreams::new(context.config.limits, reorder_room, lease.usage()),
            notices: Notices::new(lease),
            upkeep: Box::pin(sleep(Duration::ZERO)),
            idle: IdleClock::default(),
            deferral: Deferral::new(&context.transport.runtime),
            meter: Meter::new(on_new_pipe.is_none()),
            _listed: listed,
            context,
            session,
            on_new_pipe,
            stripes_out: StripeSender::default(),
            stripes_in: StripeReceiver::default(),
            readable: Vec::new(),
            new_pipes: Vec::new(),
            unmarked: VecDeque::new(),
        };
        Self { conn: Some(conn), streams }
    }

    /// Runs until the connection fails or the endpoint shuts down.
    pub(in crate::pipe) async fn run(mut self) {
        let context = self.streams.context.clone();
        let session = self.streams.session.clone();
        let peer = &session.peer;
        tracing::debug!(%peer, "connected");
        let mut stopping = pin!(context.stopping.cancelled());
        let failure = tokio::select! {
            biased;
            () = &mut stopping => None,
            result = self.drive_until(|_, _| false) => result.err(),
        };
        let grace = context.config.shutdown_grace;
        let deadline = Instant::now() + grace;
        let (error, reason) = match failure {
            Some(error) => (error.clone(), Reason::from(&error)),
            None => {
                session.shut_down(&shut_down());
                // The last of the grace period is kept for the close, which a full queue on the
                // path may drop. It is repeated for each packet that comes in that time.
                let round_trip = self.conn.as_ref().map_or(Duration::ZERO, |conn| conn.stats().rtt);
                let for_closing = (round_trip * 3).min(grace / 4);
                let flushed = self
                    .drive_until(|streams, conn| streams.frames.all_ended() && conn.is_flushed());
                if timeout_at(deadline - for_closing, flushed).await.is_err() {
                    tracing::warn!(%peer, "shutting down with messages undelivered");
                }
                (shut_down(), Reason::new(ErrorKind::Closed, "the peer has shut down"))
            }
        };
        match error.kind() {
            ErrorKind::Closed => tracing::debug!(%peer, %error, "disconnected"),
            _ => tracing::info!(%peer, %error, "connection lost"),
        }
        session.disconnect(&error);
        self.streams.meter.report_end(&session, &error);
        let conn = self.conn.take().expect("only this function takes the connection");
        drop(self);
        let _ = timeout_at(deadline, conn.close(&reason)).await;
    }

    /// Takes turns until `done` or an error.
    async fn drive_until(
        &mut self,
        done: impl Fn(&Streams, &mut Connection) -> bool,
    ) -> Result<()> {
        let conn = self.conn.as_mut().expect("the connection is taken after the last turn");
        let mut yielding = Yielding::new(&self.streams.context.transport.runtime);
        loop {
            let turn = poll_fn(|cx| match self.streams.turn(conn, cx) {
                Ok(false) if done(&self.streams, conn) => Poll::Ready(Ok(false)),
                Ok(false) => Poll::Pending,
                more => Poll::Ready(more),
            });
            if !turn.await? {
                return Ok(());
            }
            yielding.after_turn_with(&self.streams.deferral).await;
        }
    }
}

impl Streams {
    /// Reads, and then writes. Returns whether another turn is due at once.
    fn turn(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<bool> {
        if conn.is_probing() {
            conn.set_lane_refusals(self.session.with(|state| state.lane_refusals()));
        }
        conn.receive(cx);
        let alive = self.take_events(conn);
        // What came before the connection was lost is delivered first.
        let (pipes, delivered) = self.read(conn, cx)?;
        alive?;
        if self.deferral.defers(pipes, delivered) {
            if self.deferral.wants_waking() {
                self.session.with(|state| state.register_driver(cx));
            }
            return Ok(true);
        }
        self.do_upkeep(conn, cx)?;
        self.meter.report_if_due(&self.session);
        self.notices.fetch_terms(&self.session, cx);
        let has_stripes = !(self.stripes_out.is_idle() && self.stripes_in.is_idle());
        let (request, notice) = self.frames.write(conn, &self.session, has_stripes, cx);
        match request {
            Some(Request::Ping) => conn.ping(),
            Some(Request::AskToRenew) => self.notices.ask_to_renew(),
            Some(Request::Disconnect(error)) => return Err(error),
            None => {}
        }
        self.notices.write(conn, notice);
        self.stripes_out.feed(conn, &self.session);
        Ok(conn.transmit(cx))
    }

    /// When its time has come, ages the credit, and ends a session that has long had no pipe.
    fn do_upkeep(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<()> {
        let timeout = self.context.config.idle_timeout;
        // A short timeout needs more looks, but only at a client that is about to reach it.
        let mut period = UPKEEP;
        if timeout / 2 < UPKEEP && self.on_new_pipe.is_none() && self.frames.is_empty() {
            period = timeout / 2;
            let next = self.upkeep.deadline().min(Instant::now() + period);
            self.upkeep.as_mut().reset(next);
        }
        while self.upkeep.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            self.upkeep.as_mut().reset(now + period);
            self.notices.age(&self.session);

            // A client can close unseen, since it knows that it is not opening a pipe. A server
            // cannot know that, so it closes only to make room, and only if the client has not.
            let limit = match self.on_new_pipe {
                None => timeout,
                Some(_) if conn.port_is_full() => timeout * 2,
                Some(_) => Duration::MAX,
            };
            let idle =
                Error::new(ErrorKind::Closed, "the connection was closed, as it had no pipes");
            // Its last receipts must have arrived, as those of an idle session long have.
            let is_unwanted =
                (self.session.is_retired() || self.session.is_distrusted()) && conn.is_flushed();
            let is_due = |pipes: Option<u64>| {
                self.idle.idle_for(pipes, now) >= limit || (is_unwanted && pipes.is_some())
            };
            if self.session.close_if(&idle, is_due) {
                return Err(idle);
            }
        }
        Ok(())
    }

    /// Notes the peer's new streams and the connection's events. An error ends the connection.
    fn take_events(&mut self, conn: &mut Connection) -> Result<()> {
        while let Some(stream) = conn.accept() {
            if stream.is_two_way() {
                self.frames.accept(stream);
            } else if stream != conn.first_one_way() {
                self.stripes_in.accept(stream);
            }
            self.readable.push(stream);
        }
        while let Some(event) = conn.event() {
            match event {
                Event::Readable(stream) => self.readable.push(stream),
                Event::Stopped(stream) if stream.is_two_way() => self.frames.stopped(conn, stream),
                Event::Stopped(stream) => self.stripes_out.stopped(conn, stream),
                Event::Acknowledged(stream) => self.stripes_out.retire(stream),
                Event::Lost(error) => return Err(error),
                Event::Connected => {}
            }
        }
        Ok(())
    }

    /// Reads every stream that has news. Returns how many of them are pipes, and what came of that.
    fn read(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<(usize, Delivered)> {
        self.readable.sort_unstable();
        self.readable.dedup();
        let mut readable = std::mem::take(&mut self.readable);
        let mut pipes = 0;
        for stream in readable.drain(..) {
            if stream.is_two_way() {
                pipes += 1;
                self.frames.read(conn, stream)?;
                self.limit_wait_for_marker(stream.index());
            } else if let Some(notice) = self.stripes_in.read(conn, &self.session, stream)? {
                self.notices.on_notice(&self.session, stream, notice);
            }
        }
        self.readable = readable;
        self.notices.apply(&self.session)?;
        self.expire_unmarked(cx);

        let delivered = self.deliver_frames();
        // After the frames, which may hold the descriptors that stripes wait for.
        let patience = self.context.config.descriptor_patience();
        self.stripes_in.start_waiting(conn, &self.session, patience)?;
        if self.stripes_in.has_waiting() {
            // A lane on another thread may free these stripes at any moment, and can wake only a
            // task that is registered. So register, and then look again.
            self.session.with(|state| state.register_driver(cx));
            self.stripes_in.start_waiting(conn, &self.session, patience)?;
        }
        Ok((pipes, delivered))
    }

    /// Gives the frames that were read to the session.
    fn deliver_frames(&mut self) -> Delivered {
        if !self.frames.has_arrivals() {
            return Delivered::Nothing;
        }
        let woke = self.session.with(|state| {
            state.unregister_driver();
            self.frames.deliver(&mut state.table, &mut self.new_pipes);
            state.table.connection.effects.wakes_a_task()
        });
        let mut delivered = if woke { Delivered::ToReader } else { Delivered::Nothing };
        for (id, marker) in self.new_pipes.drain(..) {
            let on_new_pipe = self.on_new_pipe.as_ref().expect("only clients can open pipes");
            on_new_pipe(&marker, NewPipe::counted(self.session.clone(), id));
            delivered = Delivered::NewPipe;
        }
        delivered
    }

    /// Starts the clock on pipe `id`, if its marker has not come and the clock is not running.
    fn limit_wait_for_marker(&mut self, id: u64) {
        let is_new = self.unmarked.back().is_none_or(|(last, _)| *last < id);
        if is_new && self.frames.awaits_marker(id) {
            let deadline = Instant::now() + self.context.config.liveness_timeout;
            self.unmarked.push_back((id, Box::pin(sleep_until(deadline))));
        }
    }

    /// Aborts each pipe whose marker is overdue.
    fn expire_unmarked(&mut self, cx: &mut Context<'_>) {
        self.unmarked.retain(|(id, _)| self.frames.awaits_marker(*id));
        while let Some((id, limit)) = self.unmarked.front_mut()
            && limit.as_mut().poll(cx).is_ready()
        {
            let waited = self.context.config.liveness_timeout;
            let text = format!("the pipe's marker did not come within {waited:?}");
            self.frames.abort(*id, Error::new(ErrorKind::TimedOut, text));
            self.unmarked.pop_front();
        }
    }
}

impl Drop for PrimaryDriver {
    /// The runtime is ending under a live connection. Last receipts get one chance to leave, and
    /// no handle on another runtime is left waiting.
    fn drop(&mut self) {
        let Some(conn) = &mut self.conn else { return };
        if !std::thread::panicking() {
            let cx = &mut Context::from_waker(Waker::noop());
            self.streams.frames.write(conn, &self.streams.session, false, cx);
            conn.send(cx);
        }
        self.streams.session.disconnect(&runtime_ended());
    }
}
