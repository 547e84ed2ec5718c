//! The session: its lock, and the work that is done after the lock is released.

use std::{
    sync::{Arc, Mutex},
    task::Context,
    time::Duration,
};

use tokio::{
    sync::{Semaphore, TryAcquireError},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{lanes::Lanes, peer::Peer};
use crate::{
    Error, ErrorKind, Limits, Result,
    pipe::proto::{ConnectionState, Effects, MemoryUsage, PipeTable},
    sync::{Waiter, lock},
    transport::PathStats,
    wire::{Hello, Marker},
};

/// All that one client and one server share: a primary connection, its lanes and their pipes.
#[derive(Debug)]
pub(in crate::pipe) struct Session {
    pub(in crate::pipe) peer: Peer,
    /// What the peer accepts.
    pub(in crate::pipe) limits: Limits,
    /// A permit for each further pipe that the server allows. Closed when the session ends.
    slots: Semaphore,
    closed: CancellationToken,
    state: Mutex<State>,
}

#[derive(Debug)]
pub(in crate::pipe) struct State {
    pub(in crate::pipe) table: PipeTable,
    /// The task of the primary connection, and what it is asked to do.
    driver: Waiter,
    request: Option<Request>,
    /// The primary connection's path.
    path: PathStats,
    lanes: Lanes,
}

/// What the primary connection's task is asked to do besides moving frames.
#[derive(Debug)]
pub(in crate::pipe) enum Request {
    Ping,
    /// End the session with this error.
    Disconnect(Error),
}

impl Session {
    /// `budget` is the one in our hello, `endpoint` counts our endpoint's memory, and `theirs` is
    /// the peer's hello.
    pub(in crate::pipe) fn new(
        peer: Peer,
        budget: u64,
        endpoint: Arc<MemoryUsage>,
        theirs: &Hello,
        path: PathStats,
    ) -> Self {
        Self {
            peer,
            limits: theirs.limits,
            slots: Semaphore::new(theirs.pipes.clamp(1, 1 << 16) as usize),
            closed: CancellationToken::new(),
            state: Mutex::new(State {
                table: PipeTable::new(ConnectionState::new(budget, endpoint, theirs)),
                driver: Waiter::default(),
                request: None,
                path,
                lanes: Lanes::default(),
            }),
        }
    }

    /// Runs `work` under the lock, and carries out its [`Effects`] after releasing it.
    pub(in crate::pipe) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = work(&mut state);
        let Some(effects) = state.take_effects() else { return result };
        drop(state);
        if effects.ended_pipes > 0 {
            self.slots.add_permits(effects.ended_pipes);
        }
        effects.run();
        result
    }

    /// Opens a pipe once the server has room for one, and returns its number. Unless `patient`, no
    /// room is an error. `None` if the session is ending.
    pub(super) async fn open(&self, marker: &Marker, patient: bool) -> Result<Option<u64>> {
        let permit = match self.slots.try_acquire() {
            Ok(permit) => Some(permit),
            Err(TryAcquireError::Closed) => None,
            Err(TryAcquireError::NoPermits) if patient => self.slots.acquire().await.ok(),
            Err(TryAcquireError::NoPermits) => {
                let text = "the connection has as many pipes as the server allows; try again later";
                return Err(Error::new(ErrorKind::Overloaded, text));
            }
        };
        let Some(permit) = permit else { return Ok(None) };
        // It comes back through `Effects::ended_pipes`.
        permit.forget();
        Ok(self.with(|state| state.table.open(marker)))
    }

    /// Checks now, instead of at the liveness timeout, whether the peer still answers. If it does
    /// not, the session ends.
    pub(super) async fn probe(&self) -> bool {
        let before = self.with(|state| state.path);
        self.request(Request::Ping);
        // Time for a few lost packets, or for a busy runtime at the other end.
        let limit = (before.min_rtt * 10).max(Duration::from_secs(2));
        // Counted in steps, so that time in which our own runtime is blocked does not count.
        for _ in 0..limit.as_millis() / 10 {
            sleep(Duration::from_millis(10)).await;
            let answered = self.with(|state| state.path.acks_received) > before.acks_received;
            if answered || !self.is_open() {
                return self.is_open();
            }
        }
        let text = format!("the peer did not answer within {limit:?}, and another took its place");
        self.request(Request::Disconnect(Error::new(ErrorKind::PeerLost, text)));
        false
    }

    /// Asks the primary connection's task to do something. Nothing replaces a `Disconnect`.
    pub(in crate::pipe) fn request(&self, request: Request) {
        self.with(|state| {
            if !matches!(state.request, Some(Request::Disconnect(_))) {
                state.request = Some(request);
            }
            state.table.connection.effects.wake_driver = true;
        });
    }

    #[cfg(feature = "kv")]
    pub(in crate::pipe) fn traffic(&self) -> super::traffic::Traffic {
        let (path, _) = self.with(|state| state.total_path());
        super::traffic::Traffic(path.bytes_sent + path.bytes_received)
    }

    /// Whether pipes can still be opened.
    pub(in crate::pipe) fn is_open(&self) -> bool {
        !self.slots.is_closed()
    }

    /// Runs `work`, unless the session stops being open first.
    pub(in crate::pipe) async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.closed.run_until_cancelled(work).await
    }

    /// Lets each pipe deliver what it has committed, and nothing more.
    pub(in crate::pipe) fn shut_down(&self, error: &Error) {
        self.refuse_new_pipes();
        self.with(|state| state.table.shut_down(error));
    }

    /// Gives `error` to every waiter, and ends the lanes.
    pub(in crate::pipe) fn disconnect(&self, error: &Error) {
        self.refuse_new_pipes();
        self.with(|state| state.table.disconnect(error));
    }

    /// Stops new pipes from opening if `is_due` says so, and returns whether it did. `is_due` gets
    /// [`PipeTable::pipes_so_far_if_idle`]. It is all one step, so no pipe opens in between.
    pub(in crate::pipe) fn close_if(
        &self,
        error: &Error,
        is_due: impl FnOnce(Option<u64>) -> bool,
    ) -> bool {
        let closed = self.with(|state| {
            let due = is_due(state.table.pipes_so_far_if_idle());
            if due {
                state.table.shut_down(error);
            }
            due
        });
        if closed {
            self.refuse_new_pipes();
        }
        closed
    }

    fn refuse_new_pipes(&self) {
        self.slots.close();
        self.closed.cancel();
    }
}

impl State {
    /// Has the primary connection's task woken when there is more for it to do.
    pub(in crate::pipe) fn register_driver(&mut self, cx: &Context<'_>) {
        // The task is running, and has seen to all that was asked of it so far.
        self.table.connection.effects.wake_driver = false;
        self.driver.register(cx);
    }

    /// The primary connection's task is running and will write later in its turn, so it needs no
    /// waking until it registers again.
    pub(in crate::pipe) fn unregister_driver(&mut self) {
        self.driver.take();
    }

    pub(in crate::pipe) fn take_request(&mut self) -> Option<Request> {
        self.request.take()
    }

    /// Records the primary connection's path.
    pub(in crate::pipe) fn set_path(&mut self, path: PathStats) {
        self.path = path;
        self.table.connection.set_congestion_window(self.lanes.total(path).window);
    }

    /// The path summed over all lanes, and how many those are.
    pub(super) fn total_path(&self) -> (PathStats, usize) {
        (self.lanes.total(self.path), self.lanes.count())
    }

    /// How many probes of the lanes the peer's host has refused, in all.
    pub(in crate::pipe) fn lane_refusals(&self) -> u64 {
        self.lanes.total(PathStats::default()).refusals
    }

    /// The new lane's id, if there is room for it.
    pub(in crate::pipe) fn add_lane(&mut self) -> Option<u64> {
        let id = self.lanes.add()?;
        self.table.connection.expect_lanes();
        Some(id)
    }

    pub(in crate::pipe) fn remove_lane(&mut self, id: u64) {
        self.lanes.remove(id);
    }

    /// Records a lane's path, and has its task woken when there is more for it to do.
    pub(in crate::pipe) fn register_lane(&mut self, id: u64, path: PathStats, cx: &Context<'_>) {
        self.lanes.register(id, path, cx);
    }

    /// What is to be done once the lock is released, if anything.
    fn take_effects(&mut self) -> Option<Effects> {
        let effects = &mut self.table.connection.effects;
        if std::mem::take(&mut effects.wake_driver) {
            effects.wake(&mut self.driver);
        }
        if std::mem::take(&mut effects.wake_lanes) {
            self.lanes.wake(effects);
        }
        if effects.is_empty() && effects.ended_pipes == 0 {
            return None;
        }
        Some(std::mem::take(effects))
    }
}
