//! The task that runs a lane: a further connection of a session, which carries only stripes.
//!
//! No stripe is lost with a lane. The sender hands back each one that was not acknowledged, and
//! the receiver finishes reading each one that was, even after the connection has ended.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{stripes_in::StripeReceiver, stripes_out::StripeSender, yielding::Yielding};
use crate::{
    Error, ErrorKind, Result,
    pipe::{
        context::EndpointContext,
        session::{Request, Session},
    },
    transport::{Connection, Event, Stream},
    wire::{Layout, Reason},
};

/// The least silence after which a lane's stripes go again on others, long before it times out.
const STALL: Duration = Duration::from_secs(1);

/// Messages are taken in order, so a stripe that is slow to arrive holds up all later ones. A lane that
/// may need several round trips for one, and whose window is this many times smaller than the primary
/// connection's, therefore sends only copies. They let its window grow.
const FAR_SLOWER: u64 = 8;

struct LaneDriver {
    session: Arc<Session>,
    /// The session's number for this lane.
    id: u64,
    stripes_out: StripeSender,
    stripes_in: StripeReceiver,
    /// Streams that have news in this turn.
    readable: Vec<Stream>,
    /// How long a stripe may wait for its descriptor.
    patience: Duration,
    /// The count of acknowledgements, and when it last rose or none was due.
    acks: u64,
    last_heard: Instant,
    phase: Phase,
}

/// ```text
///  Greeting ─ our hello is acknowledged ─▶ Sending ◀──▶ Stalled        any of them ─▶ Lost
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Until the peer has our hello it may drop the lane, with whatever it has acknowledged.
    Greeting,
    Sending,
    /// The peer is silent. The stripes were handed back, and no more are taken until it answers.
    Stalled,
    /// The connection has ended or is to end. It acknowledges nothing more, and only stripes that
    /// have arrived remain to be read.
    Lost,
}

/// Runs until the connection or the session ends, or `unwanted` resolves. `id` is the session's
/// number for this lane.
pub(in crate::pipe) async fn run_lane(
    context: Arc<EndpointContext>,
    session: Arc<Session>,
    id: u64,
    mut conn: Connection,
    unwanted: impl Future<Output = ()>,
) {
    let _listed = context.list_lane(&session, &conn);
    let mut unwanted = pin!(unwanted);
    let mut yielding = Yielding::new(&context.transport.runtime);
    let mut lane = LaneDriver {
        session,
        id,
        stripes_out: StripeSender::default(),
        stripes_in: StripeReceiver::default(),
        readable: Vec::new(),
        patience: context.config.descriptor_patience(),
        acks: 0,
        last_heard: Instant::now(),
        phase: Phase::Greeting,
    };
    loop {
        let turn = poll_fn(|cx| {
            if lane.phase != Phase::Lost && unwanted.as_mut().poll(cx).is_ready() {
                lane.give_up();
            }
            lane.turn(&mut conn, cx)
        });
        match turn.await {
            Ok(true) => yielding.after_turn().await,
            Ok(false) => break,
            Err(error) => {
                // Stripes that were acknowledged are unread, so the session cannot go on.
                lane.session.request(Request::Disconnect(error));
                break;
            }
        }
    }
    drop(lane);
    let reason = Reason::new(ErrorKind::Closed, "the lane is no longer needed");
    let _ = timeout(context.config.shutdown_grace, conn.close(&reason)).await;
}

impl LaneDriver {
    /// Resolves to true if another turn is due at once, and to false if the lane is over.
    fn turn(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        conn.receive(cx);
        let path = conn.stats();
        let had_stripes = self.has_stripes();
        // Registered before anything is looked at, so that no news of the session is missed.
        let (session_ended, primary_window) = self.session.with(|state| {
            state.register_lane(self.id, path, had_stripes, cx);
            (state.table.is_disconnected(), state.primary_window())
        });
        if session_ended {
            return Poll::Ready(Ok(false));
        }
        self.read(conn)?;
        // The next turn may be seconds away.
        if had_stripes && !self.has_stripes() {
            self.session.with(|state| state.register_lane(self.id, path, false, cx));
        }
        if self.phase == Phase::Lost {
            return if self.stripes_in.has_waiting() {
                Poll::Pending
            } else {
                Poll::Ready(Ok(false))
            };
        }
        self.update_phase(conn);
        if self.phase == Phase::Sending {
            self.stripes_out.feed(conn, &self.session);
            if path.window < (primary_window / FAR_SLOWER).min(1 << Layout::SHIFTS.end()) {
                self.stripes_out.hand_back(&self.session);
            }
        }
        if conn.transmit(cx) { Poll::Ready(Ok(true)) } else { Poll::Pending }
    }

    fn has_stripes(&self) -> bool {
        !(self.stripes_out.is_idle() && self.stripes_in.is_idle())
    }

    fn read(&mut self, conn: &mut Connection) -> Result<()> {
        while let Some(stream) = conn.accept() {
            if stream != conn.first_one_way() {
                self.stripes_in.accept(stream);
                self.readable.push(stream);
            }
        }
        while let Some(event) = conn.event() {
            match event {
                Event::Readable(stream) => self.readable.push(stream),
                Event::Stopped(stream) => self.stripes_out.stopped(conn, stream),
                Event::Acknowledged(stream) => self.stripes_out.retire(stream),
                Event::Lost(error) => self.on_lost(&error),
                Event::Connected => {}
            }
        }
        // Every packet is an event.
        self.readable.sort_unstable();
        self.readable.dedup();
        for stream in self.readable.drain(..) {
            if self.stripes_in.read(conn, &self.session, stream)?.is_some() {
                return Err(Error::protocol("a notice came on a lane"));
            }
        }
        self.stripes_in.start_waiting(conn, &self.session, self.patience)
    }

    /// It sets no timer: QUIC's own retries give a silent lane the turns in which this notices.
    fn update_phase(&mut self, conn: &mut Connection) {
        let path = conn.stats();
        let answered = path.acks_received > self.acks;
        if answered || (self.stripes_out.is_idle() && self.phase != Phase::Stalled) {
            self.acks = path.acks_received;
            self.last_heard = Instant::now();
        }
        match self.phase {
            Phase::Greeting if conn.is_flushed() => self.phase = Phase::Sending,
            Phase::Stalled if answered => self.phase = Phase::Sending,
            Phase::Sending if self.last_heard.elapsed() > STALL.max(path.rtt * 8) => {
                self.phase = Phase::Stalled;
                self.stripes_out.hand_back(&self.session);
            }
            _ => {}
        }
    }

    fn on_lost(&mut self, error: &Error) {
        if error.kind() != ErrorKind::Closed {
            tracing::info!(peer = %self.session.peer, %error, "lane lost");
        }
        self.give_up();
    }

    fn give_up(&mut self) {
        self.phase = Phase::Lost;
        self.stripes_out.hand_back(&self.session);
    }
}

impl Drop for LaneDriver {
    fn drop(&mut self) {
        self.session.with(|state| state.remove_lane(self.id));
    }
}
