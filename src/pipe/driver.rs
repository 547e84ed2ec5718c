//! The task that runs an established connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::time::{Instant, Sleep, sleep_until, timeout_at};

use super::{
    Pipe,
    endpoint::{Shared, shut_down},
    listener::Site,
    session::{Order, Session},
    streams::PipeStreams,
    stripes_in::StripeReceiver,
    stripes_out::StripeSender,
};
use crate::{
    Error, ErrorKind, Result,
    transport::{Connection, Event, Stream},
    wire::{Marker, Reason},
};

pub(super) struct Driver {
    /// `None` only once the driver has handed it over to close.
    conn: Option<Connection>,
    work: Work,
}

struct Work {
    shared: Arc<Shared>,
    session: Arc<Session>,
    /// Where a server's new pipes go.
    site: Option<Arc<Site>>,
    pipes: PipeStreams,
    sender: StripeSender,
    receiver: StripeReceiver,
    readable: Vec<Stream>,
    new: Vec<(u64, Marker)>,
    /// Pipes whose marker did not come with their first bytes, each with its time limit.
    silent: VecDeque<(u64, Pin<Box<Sleep>>)>,
    /// Whether the last turn left its output to the next.
    deferred: bool,
}

impl Driver {
    pub(super) fn new(
        shared: Arc<Shared>,
        conn: Connection,
        session: Arc<Session>,
        site: Option<Arc<Site>>,
    ) -> Self {
        let room = shared.transport.settings.window;
        let work = Work {
            pipes: PipeStreams::new(shared.config.limits, room),
            shared,
            session,
            site,
            sender: StripeSender::default(),
            receiver: StripeReceiver::default(),
            readable: Vec::new(),
            new: Vec::new(),
            silent: VecDeque::new(),
            deferred: false,
        };
        Self { conn: Some(conn), work }
    }

    /// Runs until the connection fails or the endpoint shuts down.
    pub(super) async fn run(mut self) {
        let (shared, session) = (self.work.shared.clone(), self.work.session.clone());
        let peer = &session.peer;
        tracing::debug!(%peer, "connected");
        let mut stopping = pin!(shared.stopping.cancelled());
        let failed = tokio::select! {
            biased;
            () = &mut stopping => None,
            result = self.drive(|_, _| false) => result.err(),
        };
        let deadline = Instant::now() + shared.config.shutdown_grace;
        let (error, reason) = match failed {
            Some(error) => (error.clone(), Reason::from(&error)),
            None => {
                session.wind_down(&shut_down());
                let flushed = self.drive(|work, conn| work.pipes.is_ended() && conn.is_flushed());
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
    async fn drive(&mut self, done: impl Fn(&Work, &mut Connection) -> bool) -> Result<()> {
        let conn = self.conn.as_mut().expect("the connection is taken after the last turn");
        loop {
            let turn = poll_fn(|cx| match self.work.turn(conn, cx) {
                Ok(false) if done(&self.work, conn) => Poll::Ready(Ok(false)),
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

impl Work {
    /// Returns whether another turn is due at once.
    fn turn(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Result<bool> {
        let more = conn.receive(cx);
        let lost = self.sort_events(conn);
        // What came before a loss is delivered first.
        let woke = self.read(conn, cx)?;
        lost?;
        // A task that was just given a message often answers at once. Letting it run first puts
        // the answer, the receipt and the acknowledgement in one packet.
        self.deferred = woke && !self.deferred;
        if self.deferred {
            self.session.with(|state| state.driver.register(cx));
            return Ok(true);
        }
        match self.pipes.write(conn, &self.session, cx) {
            Some(Order::Ping) => conn.ping(),
            Some(Order::GiveUp(error)) => return Err(error),
            None => {}
        }
        self.sender.feed(conn, &self.session);
        Ok(conn.transmit(cx) || more)
    }

    fn sort_events(&mut self, conn: &mut Connection) -> Result<()> {
        while let Some(stream) = conn.accept() {
            if stream.is_two_way() {
                self.pipes.accept(stream);
            } else if stream != conn.first_one_way() {
                self.receiver.accept(stream);
            }
            self.readable.push(stream);
        }
        while let Some(event) = conn.event() {
            match event {
                Event::Readable(stream) => self.readable.push(stream),
                Event::Stopped(stream) if stream.is_two_way() => self.pipes.stopped(conn, stream),
                Event::Stopped(stream) => self.sender.stopped(conn, stream),
                Event::Acknowledged(stream) => self.sender.retire(stream),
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
            if !stream.is_two_way() {
                self.receiver.read(conn, &self.session, stream)?;
                continue;
            }
            self.pipes.read(conn, stream)?;
            let id = stream.index();
            if self.pipes.awaits_marker(id) && self.silent.back().is_none_or(|(last, _)| *last < id)
            {
                let deadline = Instant::now() + self.shared.config.liveness_timeout;
                self.silent.push_back((id, Box::pin(sleep_until(deadline))));
            }
        }
        self.readable = readable;
        self.expire_silent(cx);

        let mut woke = false;
        if self.pipes.has_arrivals() {
            self.session.with(|state| {
                // This turn writes whatever the arrivals call for.
                state.driver.take();
                let before = state.woken();
                self.pipes.deliver(state, &mut self.new);
                if std::mem::take(&mut state.awaited) {
                    state.wake_lanes();
                }
                woke = state.woken() > before || !self.new.is_empty();
            });
        }
        for (id, marker) in self.new.drain(..) {
            let site = self.site.as_ref().expect("only a server lets its peer open pipes");
            site.dispatch(marker.service(), Pipe::new(&self.session, id));
        }
        self.receiver.place(conn, &self.session, self.shared.config.descriptor_patience())?;
        Ok(woke)
    }

    fn expire_silent(&mut self, cx: &mut Context<'_>) {
        self.silent.retain(|(id, _)| self.pipes.awaits_marker(*id));
        while let Some((id, limit)) = self.silent.front_mut()
            && limit.as_mut().poll(cx).is_ready()
        {
            let waited = self.shared.config.liveness_timeout;
            let text = format!("the pipe's marker did not come within {waited:?}");
            self.pipes.break_off(*id, Error::new(ErrorKind::TimedOut, text));
            self.silent.pop_front();
        }
    }
}

impl Drop for Driver {
    /// The runtime is ending under a live connection. Last receipts get one chance to leave, and
    /// no handle on another runtime is left waiting.
    fn drop(&mut self) {
        let Some(conn) = &mut self.conn else { return };
        if !std::thread::panicking() {
            let cx = &mut Context::from_waker(Waker::noop());
            self.work.pipes.write(conn, &self.work.session, cx);
            conn.send(cx);
        }
        let error = Error::new(ErrorKind::Closed, "the runtime of this endpoint has ended");
        self.work.session.disconnect(&error);
    }
}
