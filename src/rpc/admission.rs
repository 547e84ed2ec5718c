//! A server's limits on calls and bytes in flight.
//!
//! A request over a limit is refused, since a queue would deadlock calls that nest. A call does
//! wait for room for its reply: replies that have been built leave without any handler's help.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    Error, ErrorKind, Result,
    budget::{Budget, Share},
    sync::lock,
    wire::MAX_INLINE_BYTES,
};

/// A request or a reply of at most this size never waits. The number of calls bounds those.
pub(crate) const SMALL_BYTES: u64 = MAX_INLINE_BYTES;

/// How long a handler keeps room that was only guessed to be needed. It may be waiting for another
/// call that waits for that room.
pub(super) const GUESS_LASTS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Admission {
    pub(super) calls: Arc<Budget>,
    /// Requests, and the inputs of streams.
    pub(super) requests: Arc<Budget>,
    /// Replies that are reserved, or built and not yet taken.
    pub(super) replies: Arc<Budget>,
    /// Only for a server whose calls do not nest, and whose handlers all reserve their replies: a
    /// budget for which large requests wait.
    pub(super) request_queue: Option<Arc<Budget>>,
}

/// The room that one call holds for its reply.
#[derive(Debug)]
pub(super) struct ReplyRoom {
    budget: Arc<Budget>,
    held: Mutex<Held>,
}

#[derive(Debug)]
enum Held {
    Nothing,
    Guessed {
        _share: Share,
    },
    Reserved {
        _share: Share,
    },
    /// The call is over, though its handler's context may live on.
    Closed,
}

impl ReplyRoom {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, held: Mutex::new(Held::Nothing) }
    }

    /// Waits for room for a reply like the method's last.
    pub(super) async fn guess(&self, bytes: u64) {
        self.hold(Held::Guessed { _share: self.budget.take(bytes).await });
    }

    pub(super) fn drop_guess(&self) {
        let mut held = lock(&self.held);
        if matches!(*held, Held::Guessed { .. }) {
            *held = Held::Nothing;
        }
    }

    /// Waits for room for `bytes`, in place of any that it held.
    pub(super) async fn reserve(&self, bytes: u64) {
        self.hold(Held::Nothing);
        if bytes > SMALL_BYTES {
            self.hold(Held::Reserved { _share: self.budget.take(bytes).await });
        }
    }

    pub(super) fn close(&self) {
        self.hold(Held::Closed);
    }

    fn hold(&self, room: Held) {
        let mut held = lock(&self.held);
        if !matches!(*held, Held::Closed) {
            *held = room;
        }
    }
}

/// A share of `amount` of `unit`, or the error that refuses the call.
pub(super) fn admit(budget: &Arc<Budget>, amount: u64, unit: &str) -> Result<Share> {
    let limit = budget.limit();
    budget.try_take(amount).map_err(|used| {
        if amount > limit {
            let text =
                format!("the call needs {amount} {unit}, over the server's limit of {limit}");
            return Error::new(ErrorKind::TooLarge, text);
        }
        let text = format!(
            "the server is overloaded, with {used} of {limit} {unit} in flight; try again later"
        );
        Error::new(ErrorKind::Overloaded, text)
    })
}
