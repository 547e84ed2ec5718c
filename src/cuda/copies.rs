//! Copies to and from GPUs that are waited for together.

use std::{
    sync::{Arc, Condvar, Mutex, Weak, atomic::AtomicBool},
    task::{Context, Poll, Waker},
};

use super::{
    driver::{BUFFER_BYTES, Direction},
    engine::{Access, Job},
    memory::DeviceBytes,
};
use crate::{Error, Result, sync::lock};

/// Clones count the same copies. Dropping it stops none, and each keeps its memory until it ends.
#[derive(Debug, Clone, Default)]
pub(crate) struct Copies(Arc<Shared>);

/// Refers to [`Copies`] for as long as anything can start one, or one is under way.
#[derive(Debug)]
pub(crate) struct WeakCopies(Weak<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
    gives_up: Arc<AtomicBool>,
}

#[derive(Debug, Default)]
struct State {
    under_way: usize,
    first_failure: Option<Error>,
    /// Woken each time that the last copy under way ends.
    waker: Option<Waker>,
}

impl Copies {
    pub(crate) fn waking(waker: &Waker) -> Self {
        let copies = Self::default();
        lock(&copies.0.state).waker = Some(waker.clone());
        copies
    }

    /// Brings one of the [pieces](DeviceBytes::pieces) to the host. `take` gets it, aligned for every
    /// dtype, on another thread.
    pub(crate) fn download(
        &self,
        from: DeviceBytes,
        take: impl FnOnce(&[u8]) -> Result<()> + Send + 'static,
    ) {
        self.start(from, Direction::ToHost, Box::new(|bytes| take(bytes)));
    }

    /// The reverse, where `fill` writes the bytes that are to go to the GPU.
    pub(crate) fn upload(
        &self,
        to: DeviceBytes,
        fill: impl FnOnce(&mut [u8]) -> Result<()> + Send + 'static,
    ) {
        self.start(to, Direction::ToDevice, Box::new(fill));
    }

    /// `None` while any is under way, and otherwise the first failure.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        lock(&self.0.state).outcome()
    }

    pub(crate) fn poll(&self, cx: &Context<'_>) -> Poll<Result<()>> {
        let waker = cx.waker().clone();
        let mut state = lock(&self.0.state);
        let outcome = state.outcome();
        let displaced = state.waker.replace(waker);
        drop(state);
        drop(displaced);
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Has those that wait for a stream's work fail, so that all end soon.
    pub(crate) fn stop_waiting(&self) {
        self.0.gives_up.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    /// Blocks until none is under way, but for no kernel: a copy that waits for one fails.
    pub(crate) fn end(&self) {
        self.stop_waiting();
        let waited = self.0.ended.wait_while(lock(&self.0.state), |state| state.under_way > 0);
        drop(waited.unwrap_or_else(std::sync::PoisonError::into_inner));
    }

    pub(crate) fn downgrade(&self) -> WeakCopies {
        WeakCopies(Arc::downgrade(&self.0))
    }

    fn start(&self, bytes: DeviceBytes, direction: Direction, access: Access) {
        assert!((1..=BUFFER_BYTES).contains(&bytes.len()), "a copy fits a pinned buffer");
        lock(&self.0.state).under_way += 1;
        let copies = self.clone();
        let on_end = Box::new(move |result| copies.end_one(result));
        let gives_up = self.0.gives_up.clone();
        bytes.device().clone().submit(Job {
            bytes,
            direction,
            access: Some(access),
            gives_up,
            on_end,
        });
    }

    fn end_one(&self, result: Result<()>) {
        let mut state = lock(&self.0.state);
        if let Err(error) = result {
            state.first_failure.get_or_insert(error);
        }
        state.under_way -= 1;
        if state.under_way > 0 {
            return;
        }
        let waker = state.waker.clone();
        drop(state);
        self.0.ended.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl WeakCopies {
    pub(crate) fn upgrade(&self) -> Option<Copies> {
        self.0.upgrade().map(Copies)
    }
}

impl State {
    fn outcome(&self) -> Option<Result<()>> {
        (self.under_way == 0).then(|| self.first_failure.clone().map_or(Ok(()), Err))
    }
}
