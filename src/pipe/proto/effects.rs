//! What a change of state asks its caller to do.

use std::{fmt, task::Waker};

use smallvec::SmallVec;

use crate::sync::Waiter;

/// Work that the protocol leaves for after the session's lock is released.
///
/// Wakers and the owners of tensors are the application's code. Run under the lock, they could
/// take it again, or wait for a lock of their own whose holder waits for ours.
#[derive(Default)]
pub(crate) struct Effects {
    wakers: SmallVec<[Waker; 2]>,
    garbage: Vec<Box<dyn Send>>,
    /// There are new frames or stripes for the primary connection to send.
    pub(crate) wake_driver: bool,
    /// There are new stripes for the lanes to send, or news for a stripe that they hold.
    pub(crate) wake_lanes: bool,
    /// How many pipes have ended, each of which leaves room to open another.
    pub(crate) ended_pipes: usize,
}

impl Effects {
    /// Wakes the task in `waiter`, if there is one.
    pub(crate) fn wake(&mut self, waiter: &mut Waiter) {
        if let Some(waker) = waiter.take() {
            self.wakers.push(waker);
        }
    }

    /// Drops `value`.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.garbage.push(Box::new(value));
    }

    /// Whether some task is to be woken.
    pub(crate) fn wakes_a_task(&self) -> bool {
        !self.wakers.is_empty()
    }

    /// Whether [`run`](Self::run) has nothing to do.
    pub(crate) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.garbage.is_empty()
    }

    /// Does the wake-ups and the drops.
    pub(crate) fn run(self) {
        for waker in self.wakers {
            waker.wake();
        }
    }
}

impl fmt::Debug for Effects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Effects").finish_non_exhaustive()
    }
}
