//! The task that moves a session's stripes through shared memory, while both ends are on one host.
//!
//! It is like a lane that takes every stripe. A stripe counts as delivered once the peer has emptied
//! all its slots. If the link ends, the others are handed back, and the network carries on.

mod receiving;
mod sending;

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use receiving::SlotReader;
use sending::SlotWriter;
use tokio::time::{Sleep, sleep};

use super::yielding::Yielding;
use crate::{
    Error,
    pipe::{
        context::EndpointContext,
        session::{Request, Session},
    },
    transport::same_host::{Link, Slots},
    wire::SlotRecord,
};

/// The slots that are copied in each direction in one turn, while other tasks wait.
const SLOTS_IN_A_TURN: usize = SlotRecord::SLOTS / 2;

struct SameHostDriver {
    session: Arc<Session>,
    link: Link,
    slots: Slots,
    reader: SlotReader,
    writer: SlotWriter,
    /// Runs until the peer's first record shows that it has taken the memory.
    greeting: Option<Pin<Box<Sleep>>>,
}

/// Why the task ends.
enum End {
    Session,
    /// The session goes on over the network.
    Link(io::Error),
    /// The peer has broken the protocol, and the session ends.
    Protocol(Error),
}

/// From this call on, the session's stripes go through `slots`, once the future is run.
pub(in crate::pipe) fn run_same_host(
    context: &EndpointContext,
    session: Arc<Session>,
    (mut link, slots): (Link, Slots),
) -> impl Future<Output = ()> + use<> {
    session.with(|state| state.start_sharing_memory());
    link.push(SlotRecord::Emptied(0));
    let mut yielding = Yielding::new(&context.transport.runtime);
    let mut driver = SameHostDriver {
        reader: SlotReader::new(context.config.descriptor_patience()),
        writer: SlotWriter::default(),
        greeting: Some(Box::pin(sleep(context.config.liveness_timeout))),
        session,
        link,
        slots,
    };
    async move {
        let end = loop {
            match poll_fn(|cx| driver.turn(cx)).await {
                Ok(()) => yielding.after_turn().await,
                Err(end) => break end,
            }
        };
        driver.finish(end);
    }
}

impl SameHostDriver {
    /// Resolves if another turn is due at once, or the task is over.
    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        // Registered before anything is looked at, so that no news of the session is missed.
        let session_ended = self.session.with(|state| {
            state.register_same_host(cx);
            state.table.is_disconnected()
        });
        if session_ended {
            return Poll::Ready(Err(End::Session));
        }
        self.read_records()?;
        let mut more = false;
        for index in 0..SLOTS_IN_A_TURN {
            let emptied = self.reader.empty_slot(&self.session, &self.slots, cx)?;
            let filled = self.writer.fill_slot(&self.session, &mut self.slots)?;
            if emptied.is_none() && filled.is_none() {
                break;
            }
            more = true;
            if index > 0 {
                self.link.stop_watching();
            }
            emptied.into_iter().chain(filled).for_each(|record| self.link.push(record));
            // The peer can start on a full slot at once. An empty one can wait for the turn's end.
            if filled.is_some() {
                self.link.flush()?;
            }
        }
        self.link.flush()?;
        if more || self.link.poll_readable(cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if self.greeting.as_mut().is_some_and(|wait| wait.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Err(End::Link(io::ErrorKind::TimedOut.into())));
        }
        Poll::Pending
    }

    fn read_records(&mut self) -> Result<(), End> {
        self.link.read()?;
        while let Some(record) = self.link.next_record() {
            self.greeting = None;
            match record? {
                SlotRecord::Filled { header, len, last } => self.reader.add(header, len, last)?,
                SlotRecord::Emptied(count) => self.writer.on_emptied(count)?,
            }
        }
        Ok(())
    }

    fn finish(self, end: End) {
        let Self { session, link, writer, .. } = self;
        link.close();
        match end {
            End::Session => return,
            End::Link(error) => {
                tracing::debug!(peer = %session.peer, %error, "shared memory ended")
            }
            End::Protocol(error) => session.request(Request::Disconnect(error)),
        }
        session.with(|state| state.stop_sharing_memory(writer.into_undelivered()));
    }
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Protocol(error)
    }
}
