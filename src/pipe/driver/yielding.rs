//! How a busy task lets others run between its turns.

use std::{future::poll_fn, task::Poll};

use tokio::{runtime::Handle, task::yield_now};

/// On a runtime with several threads, every yield wakes one that is idle, only for it to find no
/// work. Other tasks have other threads there, so a task yields after this many turns, which take
/// about a millisecond.
const TURNS_WITH_THREADS: u32 = 4;

pub(super) struct Yielding {
    has_threads: bool,
    turns: u32,
}

impl Yielding {
    pub(super) fn new(runtime: &Handle) -> Self {
        Self { has_threads: runtime.metrics().num_workers() > 1, turns: 0 }
    }

    /// For a task that has another turn due at once.
    pub(super) async fn after_turn(&mut self) {
        self.turns += 1;
        if !self.has_threads || self.turns >= TURNS_WITH_THREADS {
            self.turns = 0;
            // Unlike waking ourselves, this lets the runtime look at its sockets first.
            yield_now().await;
        }
    }

    /// Lets a task that has just been woken run first.
    pub(super) async fn after_waking_a_task(&mut self) {
        self.turns = 0;
        if self.has_threads {
            return yield_now().await;
        }
        // With one thread this is next in line after it, and saves a system call.
        let mut waited = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut waited, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}
