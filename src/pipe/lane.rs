//! The task that runs a lane: a further connection of a session, which carries only stripes.
//!
//! No stripe is lost with a lane. The sender hands back each one that was not acknowledged, and
//! the receiver finishes reading each one that was, even after the connection has ended.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{
    endpoint::Shared,
    session::{Order, Session},
    stripes_in::StripeReceiver,
    stripes_out::StripeSender,
};
use crate::{
    Error, ErrorKind, Result,
    transport::{Connection, Event},
    wire::Reason,
};

/// The least silence after which a lane's stripes go again on others, long before it times out.
const STALL: Duration = Duration::from_secs(1);

struct Lane {
    session: Arc<Session>,
    id: u64,
    sender: StripeSender,
    receiver: StripeReceiver,
    patience: Duration,
    /// The count of acknowledgements, and when it last rose or none was due.
    heard: (u64, Instant),
    greeted: bool,
    stalled: bool,
    lost: bool,
}

/// Runs until the connection or the session ends. `id` is the session's number for this lane.
pub(super) async fn run(shared: Arc<Shared>, session: Arc<Session>, id: u64, mut conn: Connection) {
    let mut lane = Lane {
        session,
        id,
        sender: StripeSender::default(),
        receiver: StripeReceiver::default(),
        patience: shared.config.descriptor_patience(),
        heard: (0, Instant::now()),
        greeted: false,
        stalled: false,
        lost: false,
    };
    loop {
        match poll_fn(|cx| lane.turn(&mut conn, cx)).await {
            Ok(true) => tokio::task::yield_now().await,
            Ok(false) => break,
            Err(error) => {
                // Stripes that were acknowledged are unread, so the session cannot go on.
                lane.session.order(Order::GiveUp(error));
                break;
            }
        }
    }
    drop(lane);
    let reason = Reason::new(ErrorKind::Closed, "the lane's first connection has ended");
    let _ = timeout(shared.config.shutdown_grace, conn.close(&reason)).await;
}

impl Lane {
    /// Resolves to true if another turn is due at once, and to false if the lane is over.
    fn turn(&mut self, conn: &mut Connection, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let more = conn.receive(cx);
        // Registered before looking, so that no news of the session is missed.
        if !self.session.with(|state| state.attend(self.id, conn.stats(), cx)) {
            return Poll::Ready(Ok(false));
        }
        while let Some(stream) = conn.accept() {
            if stream != conn.first_one_way() {
                self.receiver.accept(stream);
                self.receiver.read(conn, &self.session, stream)?;
            }
        }
        while let Some(event) = conn.event() {
            match event {
                Event::Readable(stream) => self.receiver.read(conn, &self.session, stream)?,
                Event::Stopped(stream) => self.sender.stopped(conn, stream),
                Event::Acknowledged(stream) => self.sender.retire(stream),
                Event::Lost(error) => {
                    self.lose(&error);
                    break;
                }
                Event::Connected => {}
            }
        }
        self.receiver.place(conn, &self.session, self.patience)?;
        if self.lost {
            return if self.receiver.has_early() { Poll::Pending } else { Poll::Ready(Ok(false)) };
        }
        self.watch(conn);
        // Until the peer has our hello it may drop the lane, with whatever it has acknowledged.
        self.greeted = self.greeted || conn.is_flushed();
        if self.greeted && !self.stalled {
            self.sender.feed(conn, &self.session);
        }
        if conn.transmit(cx) || more { Poll::Ready(Ok(true)) } else { Poll::Pending }
    }

    /// QUIC's own retries give a silent lane the turns in which this notices.
    fn watch(&mut self, conn: &Connection) {
        let path = conn.stats();
        if path.acks_received > self.heard.0 || (self.sender.is_idle() && !self.stalled) {
            (self.heard, self.stalled) = ((path.acks_received, Instant::now()), false);
        } else if !self.stalled && self.heard.1.elapsed() > STALL.max(path.rtt * 8) {
            self.stalled = true;
            self.sender.hand_back(&self.session);
        }
    }

    fn lose(&mut self, error: &Error) {
        if error.kind() != ErrorKind::Closed {
            tracing::info!(peer = %self.session.peer, %error, "lane lost");
        }
        self.lost = true;
        self.sender.hand_back(&self.session);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.session.with(|state| state.lanes.leave(self.id));
    }
}
