//! The task that runs a session's primary connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::time::{Instant, Sleep, sleep_until, timeout_at};

use super::{frames::FrameStreams, stripes_in::StripeReceiver, stripes_out::StripeSender};
use crate::{
    Error, ErrorKind, Result,
    pipe::{
        context::{EndpointContext, shut_down},
        session::{NewPipe, Request, Session},
    },
    transport::{Connection, Event, Stream},
    wire::{Marker, Reason},
};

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
    /// Streams that have news, and pipes whose marker came, in this turn.
    readable: Vec<Stream>,
    new_pipes: Vec<(u64, Marker)>,
    /// Pipes whose marker did not come with their first bytes, each with its time limit.
    unmarked: VecDeque<(u64, Pin<Box<Sleep>>)>,
    /// Whether the last turn left its output to the next.
    deferred: bool,
}

impl PrimaryDriver {
    pub(in crate::pipe) fn new(
        context: Arc<EndpointContext>,
        conn: Connection,
        session: Arc<Session>,
        on_new_pipe: Option<OnNewPipe>,
    ) -> Self {
        let reorder_room = context.transport.settings.window;
        let streams = Streams {
            frames: FrameStreams::new(context.config.limits, reorder_room),
            context,
            session,
            on_new_pipe,
            stripes_out: StripeSender::default(),
            stripes_in: StripeReceiver::default(),
            readable: Vec::new(),
            new_pipes: Vec::new(),
            unmarked: VecDeque::new(),
            deferred: false,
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
        let deadline = Instant::now() + context.config.shutdown_grace;
        let (error, reason) = match failure {
            Some(error) => (error.clone(), Reason::from(&error)),
            None => {
                session.shut_down(&shut_down());
                let flushed = self
                    .drive_until(|streams, conn| streams.frames.all_ended() && conn.is_flushed());
                if timeout_at(deadline, flushed).await.is_err() {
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
        loop {
            let turn = poll_fn(|cx| match self.streams.turn(conn, cx) {
                Ok(false) if done(&self.streams, conn) => Poll::Ready(Ok(false)),
                Ok(false) => Poll::Pending,
                more => Poll::Ready(more),
            });
            if !turn.await? {
                return Ok(());
            }
            // Unlike waking ourselves, this lets the runtime look at its sockets first.
            tokio::task::yield_now().await;
        }
    }
}

impl Streams {
    /// Reads, and then writes. Returns whether another turn is due at once.
    fn turn(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<bool> {
        let more_packets = conn.receive(cx);
        let alive = self.take_events(conn);
        // What came before the connection was lost is delivered first.
        let woke_application = self.read(conn, cx)?;
        alive?;
        // A task that was just given a message often answers at once. Letting it run first puts
        // the answer, the receipt and the acknowledgement in one packet.
        self.deferred = woke_application && !self.deferred;
        if self.deferred {
            self.session.with(|state| state.register_driver(cx));
            return Ok(true);
        }
        match self.frames.write(conn, &self.session, cx) {
            Some(Request::Ping) => conn.ping(),
            Some(Request::Disconnect(error)) => return Err(error),
            None => {}
        }
        self.stripes_out.feed(conn, &self.session);
        Ok(conn.transmit(cx) || more_packets)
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

    /// Reads every stream that has news. Returns whether that woke the application.
    fn read(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<bool> {
        self.readable.sort_unstable();
        self.readable.dedup();
        let mut readable = std::mem::take(&mut self.readable);
        for stream in readable.drain(..) {
            if stream.is_two_way() {
                self.frames.read(conn, stream)?;
                self.limit_wait_for_marker(stream.index());
            } else {
                self.stripes_in.read(conn, &self.session, stream)?;
            }
        }
        self.readable = readable;
        self.expire_unmarked(cx);

        let woke_application = self.deliver_frames();
        // After the frames, which may hold the descriptors that stripes wait for.
        let patience = self.context.config.descriptor_patience();
        self.stripes_in.start_waiting(conn, &self.session, patience)?;
        Ok(woke_application)
    }

    /// Gives the frames that were read to the session. Returns whether that woke the application.
    fn deliver_frames(&mut self) -> bool {
        if !self.frames.has_arrivals() {
            return false;
        }
        let woke = self.session.with(|state| {
            state.unregister_driver();
            self.frames.deliver(&mut state.table, &mut self.new_pipes);
            state.table.connection.effects.wakes_a_task()
        });
        let opened = !self.new_pipes.is_empty();
        for (id, marker) in self.new_pipes.drain(..) {
            let on_new_pipe = self.on_new_pipe.as_ref().expect("only clients can open pipes");
            on_new_pipe(&marker, NewPipe::counted(self.session.clone(), id));
        }
        woke || opened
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
            self.streams.frames.write(conn, &self.streams.session, cx);
            conn.send(cx);
        }
        let error = Error::new(ErrorKind::Closed, "the runtime of this endpoint has ended");
        self.streams.session.disconnect(&error);
    }
}
