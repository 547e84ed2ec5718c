//! What a change of state asks its caller to do.

use std::{
    fmt,
    task::{Context, Waker},
};

use smallvec::SmallVec;

use crate::{Error, sync::Waiter};

/// Work that the protocol leaves for after the session's lock is released.
///
/// Wakers, the owners of tensors and the log's subscriber are the application's code. Run under the lock, they could
/// take it again, or wait for a lock of their own whose holder waits for ours.
#[derive(Default)]
pub(crate) struct Effects {
    wakers: SmallVec<[Waker; 2]>,
    garbage: SmallVec<[Box<dyn Send>; 2]>,
    /// There are new frames or stripes for the primary connection to send.
    pub(crate) wake_driver: bool,
    /// There are new stripes for the lanes to send, or news for a stripe that they hold.
    pub(crate) wake_lanes: bool,
    /// How many pipes have ended, each of which leaves room to open another.
    pub(crate) ended_pipes: usize,
}

struct LogOnDrop {
    what: &'static str,
    error: Error,
}

impl Effects {
    /// Wakes the task in `waiter`, if there is one.
    pub(crate) fn wake(&mut self, waiter: &mut Waiter) {
        if let Some(waker) = waiter.take() {
            self.wakers.push(waker);
        }
    }

    /// Makes the application's task in `cx` the one that `waiter` wakes.
    pub(super) fn register(&mut self, waiter: &mut Waiter, cx: &Context<'_>) {
        if let Some(displaced) = waiter.replace(cx) {
            self.discard(displaced);
        }
    }

    /// Logs that `error` caused `what`.
    pub(super) fn log(&mut self, what: &'static str, error: &Error) {
        self.discard(LogOnDrop { what, error: error.clone() });
    }

    /// Drops `value`.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.discard_boxed(Box::new(value));
    }

    pub(super) fn discard_boxed(&mut self, value: Box<dyn Send>) {
        self.garbage.push(value);
    }

    /// Whether some task is to be woken.
    pub(crate) fn wakes_a_task(&self) -> bool {
        !self.wakers.is_empty()
    }

    /// Whether [`run`](Self::run) has nothing to do.
    pub(crate) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.garbage.is_empty()
    }

    /// Does the drops, and then the wake-ups, so that a woken task finds its buffers released.
    pub(crate) fn run(self) {
        drop(self.garbage);
        for waker in self.wakers {
            waker.wake();
        }
    }
}

impl Drop for LogOnDrop {
    fn drop(&mut self) {
        tracing::debug!(error = %self.error, "{}", self.what);
    }
}

impl fmt::Debug for Effects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Effects").finish_non_exhaustive()
    }
}
