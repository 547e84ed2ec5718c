//! What is known of one replica, and one call's use of it.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
};

use tokio::{sync::Notify, time::Instant};

use super::latency::Latency;
use crate::{
    Address, Error, Health,
    sync::lock,
    telemetry::{Portion, catalog::*},
};

/// How a client finds one of its [`Replicas`](super::Replicas).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReplicaState {
    /// There is no connection to it yet or any more, or it does not offer the service.
    Unreachable,
    /// It gets calls.
    Ready,
    /// It says that it is [not ready](Health::NotReady).
    NotReady,
    /// It says that it is [leaving](Health::Leaving), or it is shutting down.
    Leaving,
    /// It has stopped acknowledging packets: it has died or is frozen, or the network is down.
    Silent,
}

/// A snapshot of one of the [`Replicas`](super::Replicas). It displays as a line for people.
#[derive(Debug, Clone)]
pub struct ReplicaStatus {
    pub(super) address: Address,
    pub(super) state: ReplicaState,
    pub(super) calls_in_flight: usize,
    pub(super) error: Option<Error>,
}

#[derive(Debug)]
pub(super) struct Replica {
    pub(super) address: Address,
    /// A [`Fitness`], which follows from the state. Every call reads it.
    fitness: AtomicU8,
    state: Mutex<State>,
    /// Told of each call that comes while its monitor rests.
    pub(super) called: Notify,
    /// Told when its last call ends, while a task waits for that.
    emptied: Notify,
}

#[derive(Debug)]
struct State {
    condition: Condition,
    load: Load,
    /// Whether a call has come since the monitor last asked.
    was_called: bool,
    monitor_rests: bool,
    /// Whether any task has waited for it to have no calls.
    is_awaited: bool,
    counted: Portion,
}

/// What a replica's monitor has found.
#[derive(Debug, Clone)]
pub(super) struct Condition {
    pub(super) service: Service,
    pub(super) pulse: Pulse,
}

#[derive(Debug, Clone)]
pub(super) enum Service {
    /// With why the last connection ended or failed, if there was one.
    Unconnected(Option<Error>),
    /// The server is there, but has not the service.
    Absent(Error),
    Offered(Health),
    /// It is shutting down, and turns calls away.
    Withdrawn,
}

/// Whether a connection's packets are acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pulse {
    Answering,
    Late,
    Silent,
}

/// What a replica is good for, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Good,
    /// It gets calls only if no other is good.
    LastResort,
    /// It gets no calls, but will answer those that it has.
    Closed,
    /// The calls that it has may never be answered.
    Stalled,
}

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Load {
    pub(super) in_flight: usize,
    pub(super) latency: Latency,
}

/// Counts one try of a call as a replica's load, until it is dropped.
#[derive(Debug)]
pub(in crate::rpc::client) struct Turn {
    pub(super) replica: Arc<Replica>,
    began: Instant,
    ending: Ending,
}

/// What a try says about its replica's speed.
#[derive(Debug, Clone, Copy)]
enum Ending {
    Replied,
    Refused,
    GivenUp,
    Nothing,
}

impl ReplicaStatus {
    /// One of the addresses that were given, or one that a name resolved to.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How it is.
    pub fn state(&self) -> ReplicaState {
        self.state
    }

    /// How many calls and streams this client has there.
    pub fn calls_in_flight(&self) -> usize {
        self.calls_in_flight
    }

    /// Why it is [unreachable](ReplicaState::Unreachable).
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }
}

impl fmt::Display for ReplicaStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.address, self.state)?;
        self.error.as_ref().map_or(Ok(()), |error| write!(f, " ({})", error.message()))
    }
}

impl fmt::Display for ReplicaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unreachable => "unreachable",
            Self::Ready => "ready",
            Self::NotReady => "not ready",
            Self::Leaving => "leaving",
            Self::Silent => "silent",
        })
    }
}

impl Condition {
    pub(super) fn state(&self) -> ReplicaState {
        match self.service {
            Service::Unconnected(_) | Service::Absent(_) => ReplicaState::Unreachable,
            _ if self.pulse == Pulse::Silent => ReplicaState::Silent,
            Service::Offered(Health::Ready) => ReplicaState::Ready,
            Service::Offered(Health::NotReady) => ReplicaState::NotReady,
            Service::Offered(Health::Leaving) | Service::Withdrawn => ReplicaState::Leaving,
        }
    }

    fn fitness(&self) -> Fitness {
        match (&self.service, self.pulse) {
            (Service::Unconnected(_), _) | (_, Pulse::Silent) => Fitness::Stalled,
            (Service::Offered(Health::Ready), Pulse::Answering) => Fitness::Good,
            (Service::Offered(Health::Ready | Health::Leaving), _) => Fitness::LastResort,
            _ => Fitness::Closed,
        }
    }
}

impl Replica {
    pub(super) fn new(address: Address) -> Arc<Self> {
        let state = State {
            condition: Condition { service: Service::Unconnected(None), pulse: Pulse::Answering },
            load: Load::default(),
            was_called: false,
            monitor_rests: false,
            is_awaited: false,
            counted: UNREACHABLE_REPLICAS.portion(1),
        };
        Arc::new(Self {
            address,
            fitness: AtomicU8::new(Fitness::Stalled as u8),
            state: Mutex::new(state),
            called: Notify::new(),
            emptied: Notify::new(),
        })
    }

    pub(super) fn fitness(&self) -> Fitness {
        use Fitness::{Closed, Good, LastResort, Stalled};
        [Good, LastResort, Closed, Stalled][usize::from(self.fitness.load(SeqCst))]
    }

    pub(super) fn condition(&self) -> Condition {
        lock(&self.state).condition.clone()
    }

    pub(super) fn load(&self) -> Load {
        lock(&self.state).load
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Condition)) {
        let mut state = lock(&self.state);
        let before = state.condition.state();
        change(&mut state.condition);
        let after = state.condition.state();
        self.fitness.store(state.condition.fitness() as u8, SeqCst);
        if after == before {
            return;
        }
        // What it was like before an absence says little.
        state.load.latency = Latency::default();
        let level = match after {
            ReplicaState::Unreachable => &UNREACHABLE_REPLICAS,
            ReplicaState::Ready => &READY_REPLICAS,
            ReplicaState::NotReady => &NOT_READY_REPLICAS,
            ReplicaState::Leaving => &LEAVING_REPLICAS,
            ReplicaState::Silent => &SILENT_REPLICAS,
        };
        state.counted = level.portion(1);
        drop(state);
        tracing::info!(replica = %self.address, state = %after, "a replica has changed");
    }

    pub(super) fn take_turn(self: &Arc<Self>) -> Turn {
        let mut state = lock(&self.state);
        state.load.in_flight += 1;
        state.was_called = true;
        let wakes = std::mem::take(&mut state.monitor_rests);
        drop(state);
        if wakes {
            self.called.notify_one();
        }
        Turn { replica: self.clone(), began: Instant::now(), ending: Ending::GivenUp }
    }

    /// Whether it has had a call since this was last asked. If not, the next one tells `called`.
    pub(super) fn is_in_use(&self) -> bool {
        let mut state = lock(&self.state);
        let is_in_use = std::mem::take(&mut state.was_called) || state.load.in_flight > 0;
        state.monitor_rests = !is_in_use;
        is_in_use
    }

    /// Resolves once it has no call.
    pub(super) async fn empty(&self) {
        loop {
            let emptied = self.emptied.notified();
            {
                let mut state = lock(&self.state);
                state.is_awaited = true;
                if state.load.in_flight == 0 {
                    return;
                }
            }
            emptied.await;
        }
    }
}

impl Turn {
    /// Ends a try that was answered. Its time counts if it `has_reply`.
    pub(super) fn end(mut self, has_reply: bool) {
        self.ending = if has_reply { Ending::Replied } else { Ending::Nothing };
    }

    pub(super) fn end_refused(mut self) {
        self.ending = Ending::Refused;
    }

    /// For a stream, whose length says nothing of the replica.
    pub(super) fn untimed(mut self) -> Self {
        self.ending = Ending::Nothing;
        self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut state = lock(&self.replica.state);
        let latency = &mut state.load.latency;
        match self.ending {
            Ending::Replied => latency.on_reply(now - self.began, now),
            Ending::GivenUp => latency.on_no_reply(now - self.began, now),
            Ending::Refused => latency.on_refusal(now),
            Ending::Nothing => {}
        }
        state.load.in_flight -= 1;
        let is_emptied = state.is_awaited && state.load.in_flight == 0;
        drop(state);
        if is_emptied {
            self.replica.emptied.notify_waiters();
        }
    }
}
