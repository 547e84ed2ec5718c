//! A server's limit on the memory of replies.
//!
//! A call may wait for room for its reply, even though calls nest: replies that have been built
//! leave without any handler's help.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::ready,
    time::Duration,
};

use futures::{FutureExt, future::join_all};
use tokio::time::timeout;

use crate::{
    ErrorKind, Message, Released,
    budget::{Budget, Share},
    pipe::Watch,
    sync::lock,
    wire::{MAX_INLINE_BYTES, Reason},
};

/// A request or a reply of at most this size never waits. The number of calls bounds those.
pub(crate) const SMALL_BYTES: u64 = MAX_INLINE_BYTES;

/// How long a handler keeps room that was only guessed to be needed. It may be waiting for another
/// call that waits for that room.
const GUESS_LASTS: Duration = Duration::from_secs(1);

/// How long a reply that its caller has not asked for may keep other calls waiting.
const UNWANTED_LASTS: Duration = Duration::from_secs(30);

/// All replies of one server.
#[derive(Debug)]
pub(super) struct Replies {
    /// Those that are guessed, reserved or built.
    all: Arc<Budget>,
    /// Only those that are built.
    built: Arc<Budget>,
}

/// How large one method's replies have been.
#[derive(Debug)]
pub(super) struct RecentSize(AtomicU64);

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

/// A large reply that is built. It counts against the limit until this is dropped.
pub(super) struct Unsent {
    tensors: Vec<Released>,
    _shares: [Share; 2],
}

impl Replies {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self { built: Budget::new(budget.limit()), all: budget }
    }

    pub(super) fn new_room(&self) -> ReplyRoom {
        ReplyRoom { budget: self.all.clone(), held: Mutex::new(Held::Nothing) }
    }

    /// Runs a `handler` that may not say how large its reply is, once there is room for one like its
    /// method's `recent` ones.
    pub(super) async fn run_with_room<F: Future>(
        &self,
        room: &ReplyRoom,
        recent: &RecentSize,
        handler: F,
    ) -> F::Output {
        let expected = recent.get();
        if expected.is_some_and(|bytes| bytes <= SMALL_BYTES) {
            return handler.await;
        }
        // Boxed, so that small calls do not carry this future's size.
        let mut run = Box::pin(self.pause_while_full(handler));
        if let Some(bytes) = expected {
            room.hold(Held::Guessed { _share: self.all.take(bytes).await });
            if let Ok(result) = timeout(GUESS_LASTS, &mut run).await {
                return result;
            }
            room.drop_guess();
        }
        run.await
    }

    /// Runs `handler` only while built replies leave some room. This bounds the replies that no
    /// guess covers: a method's first, and those of slow handlers.
    async fn pause_while_full<F: Future>(&self, handler: F) -> F::Output {
        let mut handler = pin!(handler);
        let mut pause = None;
        poll_fn(|cx| {
            while pause.is_some() || self.built.is_full() {
                drop(ready!(
                    pause.get_or_insert_with(|| self.built.take(1).boxed()).poll_unpin(cx)
                ));
                pause = None;
            }
            handler.as_mut().poll(cx)
        })
        .await
    }

    /// Counts `reply`, if it is large.
    pub(super) fn count(&self, reply: Message) -> (Message, Option<Unsent>) {
        let size = reply.descriptor().byte_len();
        if size <= SMALL_BYTES {
            return (reply, None);
        }
        let _shares = [self.all.force(size), self.built.force(size)];
        let mut tracked = Message::new().with_metadata(reply.metadata().clone());
        let mut tensors = Vec::new();
        for (name, tensor) in reply.into_tensors() {
            let (tensor, released) = tensor.track();
            tracked = tracked.with_tensor(name, tensor);
            tensors.push(released);
        }
        (tracked, Some(Unsent { tensors, _shares }))
    }

    /// Waits until a reply has left this process. A caller that does not ask for its reply, while
    /// other calls wait for that room, loses it.
    pub(super) async fn see_off(&self, mut reply: Unsent, watch: &Watch) {
        while timeout(UNWANTED_LASTS, join_all(&mut reply.tensors)).await.is_err() {
            if watch.waits_for_reader() && (self.all.has_waiters() || self.built.has_waiters()) {
                let text = "the reply was not taken, and other calls were waiting for its memory";
                return watch.abort(Reason::new(ErrorKind::Aborted, text));
            }
        }
    }
}

impl RecentSize {
    const UNKNOWN: u64 = u64::MAX;

    pub(super) fn new() -> Self {
        Self(AtomicU64::new(Self::UNKNOWN))
    }

    /// Follows a larger reply at once, and smaller ones by an eighth each.
    pub(super) fn note(&self, bytes: u64) {
        let old = self.get().unwrap_or(0);
        let new = bytes.max(old - old / 8);
        // All small sizes mean the same, and writing each would make threads contend.
        if new > SMALL_BYTES || self.0.load(Relaxed) > SMALL_BYTES {
            self.0.store(new, Relaxed);
        }
    }

    fn get(&self) -> Option<u64> {
        Some(self.0.load(Relaxed)).filter(|&bytes| bytes != Self::UNKNOWN)
    }
}

impl ReplyRoom {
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

    fn drop_guess(&self) {
        let mut held = lock(&self.held);
        if matches!(*held, Held::Guessed { .. }) {
            *held = Held::Nothing;
        }
    }

    fn hold(&self, room: Held) {
        let mut held = lock(&self.held);
        if !matches!(*held, Held::Closed) {
            *held = room;
        }
    }
}
