//! The session: its lock, and the work that is done after the lock is released.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, TryAcquireError},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{
    peer::Peer,
    state::{Request, State},
};
use crate::{
    Error, ErrorKind, Limits, Result,
    pipe::proto::{ConnectionState, MemoryUsage, PipeTable},
    sync::{Watched, lock},
    transport::PathStats,
    wire::{Hello, Marker},
};

/// All that one client and one server share: a primary connection, its lanes and their pipes.
#[derive(Debug)]
pub(in crate::pipe) struct Session {
    pub(in crate::pipe) peer: Peer,
    /// What the peer accepts.
    pub(in crate::pipe) limits: Limits,
    /// The capabilities in the peer's hello, and how many pipes it allows.
    capabilities: u64,
    #[cfg(feature = "rpc")]
    pub(in crate::pipe) most_pipes: u32,
    /// At a server: whether the client's key or CA is no longer trusted.
    distrusted: Watched<bool>,
    /// At a client: cancelled once either end presents other credentials than in the handshake.
    pub(in crate::pipe) outdated: CancellationToken,
    /// At a client: cancelled once new pipes are to go on another session.
    retired: CancellationToken,
    /// A permit for each further pipe that the server allows. Closed when the session ends.
    slots: Semaphore,
    closed: CancellationToken,
    state: Mutex<State>,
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
            capabilities: theirs.capabilities,
            #[cfg(feature = "rpc")]
            most_pipes: theirs.pipes,
            distrusted: Watched::default(),
            outdated: CancellationToken::new(),
            retired: CancellationToken::new(),
            slots: Semaphore::new(theirs.pipes.clamp(1, 1 << 16) as usize),
            closed: CancellationToken::new(),
            state: Mutex::new(State::new(
                PipeTable::new(ConnectionState::new(budget, endpoint, theirs)),
                path,
            )),
        }
    }

    pub(in crate::pipe) fn peer_has(&self, capability: u64) -> bool {
        self.capabilities & capability != 0
    }

    /// Has new pipes go on another session. This one closes once it has no pipe.
    pub(in crate::pipe) fn retire(&self) {
        self.retired.cancel();
    }

    pub(in crate::pipe) fn is_retired(&self) -> bool {
        self.retired.is_cancelled()
    }

    /// Runs `work`, unless the session is retired first.
    pub(in crate::pipe) async fn until_retired<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        self.retired.run_until_cancelled(work).await
    }

    pub(in crate::pipe) fn is_distrusted(&self) -> bool {
        self.distrusted.get()
    }

    pub(in crate::pipe) fn set_distrusted(&self, distrusted: bool) {
        self.distrusted.set(distrusted);
    }

    /// Resolves once the client is distrusted.
    pub(in crate::pipe) async fn distrusted(&self) {
        self.distrusted.wait_for(|&distrusted| distrusted).await;
    }

    /// Runs `work` under the lock, and carries out its effects after releasing it.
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

    /// Asks the primary connection's task to do something.
    pub(in crate::pipe) fn request(&self, request: Request) {
        self.with(|state| state.request(request));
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
