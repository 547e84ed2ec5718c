//! A client's way to one server: its queue of steps, and its calls, which follow those steps.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep, sleep_until, timeout_at},
};

use super::{
    ack::Ticket,
    steps::{Settled, Steps},
};
use crate::{
    Error, ErrorKind, Result, Role,
    kv::protocol::{Addressed, Busy, ClientId, REVISION, Update},
    pipe::Traffic,
    rpc::{self, CallError, Method},
    sync::{Watched, bounded, lock},
};

/// An eighth of the pipes that a server allows by default.
const MAX_FOLLOWERS: usize = 128;

/// How long a call may take.
#[derive(Debug, Clone, Copy)]
pub(super) enum Patience {
    /// For as long as data moves, or the server has a queue of calls.
    WhileProgressing,
    Within(Duration),
}

/// Who the two ends of a link are.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ends {
    pub(super) client: ClientId,
    pub(super) rank: Option<u32>,
    /// The server's id, its life, and the revision of the protocol that it speaks.
    pub(super) server: u32,
    pub(super) incarnation: u64,
    pub(super) revision: u32,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) rpc: rpc::Client,
    pub(super) ends: Ends,
    pub(super) steps: Mutex<Steps>,
    /// Tells the session's task that [`Steps::work`] may have changed.
    pub(super) work: Notify,
    pub(super) connected: AtomicBool,
    /// For calls that wait at the server for a step, so that they leave the session a pipe.
    followers: Semaphore,
    /// The number of the last step whose outcome its ticket has been told.
    reported: Watched<u64>,
    /// The last step that was given up on, and why. The server may never see it.
    abandoned: Watched<Option<(u64, Error)>>,
}

impl Patience {
    /// For work whose time depends on the size of a table. A dead server still ends the wait.
    pub(super) const UNLIMITED: Self = Self::Within(Duration::MAX);

    /// The limit for work that shows no progress.
    pub(super) fn limit(self) -> Duration {
        match self {
            Self::WhileProgressing => Traffic::PATIENCE,
            Self::Within(limit) => bounded(limit),
        }
    }
}

/// Steps.
impl Link {
    pub(super) fn new(rpc: rpc::Client, ends: Ends) -> Self {
        Self {
            rpc,
            ends,
            steps: Mutex::default(),
            work: Notify::new(),
            connected: AtomicBool::new(true),
            followers: Semaphore::new(MAX_FOLLOWERS),
            reported: Watched::default(),
            abandoned: Watched::default(),
        }
    }

    /// Queues a step. Without an update, it only proves that the session is up. If the link is dead,
    /// the step is returned, for the caller to [`report`](Self::report).
    pub(super) fn enqueue(&self, update: Option<Update>, ticket: Option<Arc<Ticket>>) -> Settled {
        let refused = lock(&self.steps).add(update, ticket);
        self.work.notify_one();
        refused
    }

    /// Tells the tickets of `settled` steps, and then those who wait for them. No lock may be held.
    pub(super) fn report(&self, settled: Settled) {
        for (step, outcome) in settled.steps {
            // The tensors go first, so that whoever awaits the ticket finds them released.
            drop(step.update);
            if let Some(ticket) = step.ticket {
                ticket.settle(self.ends.server, outcome);
            }
        }
        // Only the session's task settles numbered steps, so the numbers are reported in order.
        let Some(last) = settled.last else { return };
        self.reported.set(last);
        if let Some(error) = settled.abandoned {
            self.abandoned.set(Some((last, error)));
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connected.load(Relaxed)
    }

    /// Resolves once every step that is queued now has an outcome.
    pub(super) fn flush(&self) -> impl Future<Output = u64> {
        let last = lock(&self.steps).last();
        self.reported.wait_for(move |&reported| reported >= last)
    }

    /// Lets the session end once the queue is empty.
    pub(super) fn close(&self) {
        lock(&self.steps).close();
        self.work.notify_one();
    }
}

/// Calls.
impl Link {
    /// `request`, to be handled at once.
    pub(super) fn address<T>(&self, request: T) -> Addressed<T> {
        Addressed {
            incarnation: self.ends.incarnation,
            client: self.ends.client,
            after: 0,
            request,
        }
    }

    /// `request`, to be handled after the steps that are queued now.
    pub(super) fn address_after_steps<T>(&self, request: T) -> Addressed<T> {
        Addressed { after: lock(&self.steps).last_unsettled(), ..self.address(request) }
    }

    /// Makes a call that is handled after the steps that are queued now.
    pub(super) async fn call<T>(
        &self,
        request: T,
        patience: Patience,
    ) -> Result<<Addressed<T> as Method>::Reply>
    where
        Addressed<T>: Method<Error = Error>,
    {
        let call = self.address_after_steps(request);
        let after = call.after;
        let stranded =
            self.abandoned.wait_for(|last| last.as_ref().is_some_and(|(step, _)| *step >= after));
        let (timeout, watches) = match patience {
            Patience::WhileProgressing => (bounded(Duration::MAX), true),
            Patience::Within(timeout) => (bounded(timeout), false),
        };
        let send = async {
            if after == 0 {
                return self.send(call, timeout).await;
            }
            // If the deadline passes in this wait, the call below fails at once.
            let deadline = Instant::now() + timeout;
            let _turn = timeout_at(deadline, self.followers.acquire()).await;
            self.send(call, deadline.saturating_duration_since(Instant::now())).await
        };
        tokio::select! {
            biased;
            reply = send => reply.map_err(|error| self.blame(error.into())),
            Some((_, error)) = stranded, if after > 0 => Err(error),
            error = self.stalled(), if watches => Err(self.blame(error)),
        }
    }

    /// Makes a call. The error does not name the server yet.
    pub(super) async fn send<M: Method<Error = Error>>(
        &self,
        call: M,
        timeout: Duration,
    ) -> Result<M::Reply, CallError<Error>> {
        if let Some(error) = lock(&self.steps).dead() {
            return Err(CallError::NotRun(error));
        }
        self.rpc.with_timeout(timeout).call(call).await
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        blame(&self.rpc, self.ends.server, error)
    }

    /// Fails if the server is of the first release.
    pub(super) fn check_recent(&self) -> Result<()> {
        if self.ends.revision < REVISION {
            let text = "the server is of an older release, which cannot do this; upgrade it";
            return Err(self.blame(Error::new(ErrorKind::Refused, text)));
        }
        Ok(())
    }

    /// Resolves once a whole period has passed in which no data moved and the server had no queue.
    async fn stalled(&self) -> Error {
        let period = Traffic::PATIENCE;
        loop {
            let before = self.rpc.traffic();
            let end = Instant::now() + period;
            // The rest of the period outlasts any outage that the connection survives.
            sleep(period / 3).await;
            let asked = Box::pin(self.send(self.address(Busy {}), period - period / 3)).await;
            if matches!(asked, Ok(true)) {
                continue;
            }
            sleep_until(end).await;
            if self.rpc.traffic().has_moved_since(before) {
                continue;
            }
            // A server of the first release does not have that method.
            let cause =
                asked.err().map(Error::from).filter(|error| error.kind() != ErrorKind::NotFound);
            let cause = cause.unwrap_or_else(|| {
                Error::new(ErrorKind::TimedOut, "the server is up, and has not replied")
            });
            return cause.context(format!("the call made no progress for {period:?}"));
        }
    }
}

/// Names the server with this `id` in `error`.
pub(super) fn blame(rpc: &rpc::Client, id: u32, error: Error) -> Error {
    // An error that comes from a server with a rank is a barrier's, and is about that member.
    let member = error.rank().filter(|_| error.role() != Some(Role::Server));
    let error = error.with_peer(rpc.address()).with_rank(Role::Server, id);
    match member {
        Some(rank) => error.about(Role::Member, rank),
        None => error,
    }
}
