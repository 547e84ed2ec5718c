//! Small helpers for state that tasks share.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    task::{Context, Waker},
    time::Duration,
};

/// Locks `mutex`. Poisoning is ignored, so that destructors still run after a panic elsewhere.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The one task that waits for a piece of locked state to change.
#[derive(Debug, Default)]
pub(crate) struct Waiter(Option<Waker>);

impl Waiter {
    /// For a task of this crate, whose waker is the runtime's and does not change.
    pub(crate) fn register(&mut self, cx: &Context<'_>) {
        drop(self.replace(cx));
    }

    /// For the application's tasks. Returns the waker that this one displaces, whose drop is the
    /// application's code, to be dropped once the lock is released.
    #[must_use]
    pub(crate) fn replace(&mut self, cx: &Context<'_>) -> Option<Waker> {
        if self.0.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            return None;
        }
        self.0.replace(cx.waker().clone())
    }

    /// Takes the waker, to be woken once the lock is released.
    pub(crate) fn take(&mut self) -> Option<Waker> {
        self.0.take()
    }
}

/// Caps a caller's timeout at 30 years, so that `Duration::MAX` can be added to a clock.
pub(crate) fn bounded(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(30 * 365 * 24 * 3600))
}

/// Does `work` on a thread for blocking. Once this is polled, the work runs to its end.
#[cfg(any(feature = "graph", feature = "kv", feature = "transfer"))]
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> crate::Result<T> + Send + 'static,
) -> crate::Result<T> {
    start_blocking(work).await
}

/// The same, but the work starts now.
#[cfg(any(feature = "graph", feature = "kv", feature = "transfer"))]
pub(crate) fn start_blocking<T: Send + 'static>(
    work: impl FnOnce() -> crate::Result<T> + Send + 'static,
) -> impl Future<Output = crate::Result<T>> {
    let started = tokio::task::spawn_blocking(work);
    async { started.await.map_err(std::io::Error::other)? }
}

/// A value that tasks can wait on.
///
/// tokio's `watch` wakes its waiters in a random order, so a seeded run would not repeat with it.
#[derive(Debug, Default)]
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: tokio::sync::Notify,
}

impl<T: Clone> Watched<T> {
    pub(crate) fn get(&self) -> T {
        lock(&self.value).clone()
    }

    pub(crate) fn set(&self, value: T) {
        self.change(|old| *old = value);
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut T)) {
        change(&mut lock(&self.value));
        self.changed.notify_waiters();
    }

    /// Waits until the value is `wanted`, and returns it.
    pub(crate) async fn wait_for(&self, wanted: impl Fn(&T) -> bool) -> T {
        loop {
            // Made before the value is read, so that no change falls in between.
            let changed = self.changed.notified();
            let value = self.get();
            if wanted(&value) {
                return value;
            }
            changed.await;
        }
    }
}
