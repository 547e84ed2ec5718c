//! What becomes of a push.

use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tokio::sync::OwnedSemaphorePermit;

use crate::{
    Error, ErrorKind, Result,
    sync::{Waiter, lock},
};

/// Resolves when every server has answered a push.
///
/// It need not be awaited. The push goes on without it, and a failure that nobody has seen is
/// reported by [`Client::flush`](super::Client::flush).
#[derive(Debug)]
pub struct Ack(pub(super) Arc<Ticket>);

/// A push that failed on some servers. A push is atomic on each server, but not across them.
///
/// `?` turns it into an [`Error`] with the same text.
#[derive(Debug, Clone)]
pub struct PushError {
    table: String,
    shards: Vec<(u32, Outcome)>,
}

/// What one server did with its part of a push.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Outcome {
    /// All of it, once.
    Applied,
    /// None of it, now or later.
    NotApplied(Error),
    /// All of it or none: the server was lost before it answered.
    Unknown(Error),
}

/// A client's failed pushes that nobody has seen, by the order in which they were made.
pub(super) type Unseen = Arc<Mutex<BTreeMap<u64, PushError>>>;

/// One push, shared by its `Ack` and by the links that carry its parts.
#[derive(Debug)]
pub(super) struct Ticket {
    number: u64,
    unseen: Unseen,
    state: Mutex<Progress>,
}

#[derive(Debug)]
struct Progress {
    report: PushError,
    pending: usize,
    room: Option<OwnedSemaphorePermit>,
    waiter: Waiter,
}

impl Ticket {
    pub(super) fn new(
        number: u64,
        table: &str,
        parts: usize,
        room: OwnedSemaphorePermit,
        unseen: Unseen,
    ) -> Arc<Self> {
        let report = PushError { table: table.to_owned(), shards: Vec::with_capacity(parts) };
        let state = Progress {
            report,
            pending: parts,
            room: (parts > 0).then_some(room),
            waiter: Waiter::default(),
        };
        Arc::new(Self { number, unseen, state: Mutex::new(state) })
    }

    pub(super) fn settle(&self, server: u32, outcome: Outcome) {
        let mut state = lock(&self.state);
        state.report.shards.push((server, outcome));
        state.pending -= 1;
        if state.pending > 0 {
            return;
        }
        state.report.shards.sort_by_key(|(server, _)| *server);
        if state.report.cause().is_some() {
            lock(&self.unseen).insert(self.number, state.report.clone());
        }
        // Both wake tasks, so they wait until the lock is released.
        let room = state.room.take();
        let waker = state.waiter.take();
        drop(state);
        drop(room);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Future for Ack {
    type Output = Result<(), PushError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = lock(&self.0.state);
        if state.pending > 0 {
            let displaced = state.waiter.replace(cx);
            drop(state);
            drop(displaced);
            return Poll::Pending;
        }
        if state.report.cause().is_none() {
            return Poll::Ready(Ok(()));
        }
        lock(&self.0.unseen).remove(&self.0.number);
        Poll::Ready(Err(state.report.clone()))
    }
}

impl PushError {
    /// The table that was pushed to.
    pub fn table(&self) -> &str {
        &self.table
    }

    /// The id and outcome of each server that had a part of the push.
    pub fn shards(&self) -> &[(u32, Outcome)] {
        &self.shards
    }

    fn cause(&self) -> Option<&Error> {
        self.shards.iter().find_map(|(_, outcome)| match outcome {
            Outcome::Applied => None,
            Outcome::NotApplied(error) | Outcome::Unknown(error) => Some(error),
        })
    }
}

impl fmt::Display for PushError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a push to table {:?} failed", self.table)?;
        self.shards.iter().try_for_each(|(server, outcome)| match outcome {
            Outcome::Applied => write!(f, "; applied on server {server}"),
            Outcome::NotApplied(error) => write!(f, "; not applied on {error}"),
            Outcome::Unknown(error) => write!(f, "; unknown on {error}"),
        })
    }
}

impl std::error::Error for PushError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.cause()?)
    }
}

impl From<PushError> for Error {
    fn from(error: PushError) -> Self {
        let summary = match error.cause() {
            Some(cause) => Self::new(cause.kind(), &error).about_same_as(cause),
            None => Self::new(ErrorKind::Aborted, &error),
        };
        summary.with_source(error)
    }
}
