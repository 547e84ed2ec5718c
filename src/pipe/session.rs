//! What a connection's pipe handles and its driver share.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, Weak},
    task::{Context, Waker},
    time::Duration,
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::{
    sync::{Semaphore, TryAcquireError},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{
    Peer, Pipe,
    credit::Pool,
    endpoint::{Lifeline, Shared},
    inbound::Place,
    lanes::Lanes,
    outbound::Source,
    state::PipeState,
};
use crate::{
    Error, ErrorKind, Limits, Result,
    sync::{Waiter, lock},
    transport::PathStats,
    wire::{Hello, Layout, Marker, Reason, StripeHeader},
};

/// The least that a pipe may send ahead, which keeps a local link busy while its reader works.
const MIN_PATH_WINDOW: u64 = 4 << 20;

/// With lanes, stripes are small, so that all lanes finish a message at about the same time.
const LANE_STRIPE_SHIFT: u8 = 17;

/// An established connection, as its pipes see it.
#[derive(Debug)]
pub(super) struct Session {
    pub(super) peer: Peer,
    /// What the peer accepts.
    pub(super) limits: Limits,
    pub(super) endpoint: Weak<Lifeline>,
    slots: Arc<Semaphore>,
    closed: CancellationToken,
    state: Mutex<State>,
}

#[derive(Debug)]
pub(super) struct State {
    pipes: FxHashMap<u64, PipeState>,
    /// The number of the first pipe that has not been opened.
    next_pipe: u64,
    /// Pipes that have output for the driver.
    pub(super) dirty: Vec<u64>,
    /// Pipes that have stripes to send, which take turns.
    striping: VecDeque<u64>,
    pub(super) driver: Waiter,
    pub(super) path: PathStats,
    pub(super) lanes: Lanes,
    /// Whether the first connection has ended, and with it the lanes.
    ended: bool,
    /// Whether a stripe may be waiting for its descriptor.
    pub(super) awaited: bool,
    /// What the driver is asked to do besides moving frames.
    pub(super) order: Option<Order>,
    /// Why no pipe can be opened.
    error: Option<Error>,
    common: Common,
}

/// What the state machine of each pipe needs from its session.
#[derive(Debug)]
pub(super) struct Common {
    pub(super) sending: Pool,
    pub(super) receiving: Pool,
    /// How much a pipe must send ahead to keep the path full.
    pub(super) path_window: u64,
    pub(super) stripe_shift: u8,
    /// How many tasks have been woken.
    woken: u64,
    after: AfterUnlock,
}

/// Wakers and tensors' owners are foreign code, which must not run under the lock.
#[derive(Default)]
struct AfterUnlock {
    wakers: SmallVec<[Waker; 2]>,
    garbage: Vec<Box<dyn Send>>,
}

#[derive(Debug)]
pub(super) enum Order {
    Ping,
    GiveUp(Error),
}

/// One stripe for a connection to send.
#[derive(Debug, Clone)]
pub(super) struct Stripe {
    pub(super) header: StripeHeader,
    pub(super) source: Arc<Source>,
}

impl Session {
    pub(super) fn new(shared: &Shared, peer: Peer, theirs: &Hello, path: PathStats) -> Arc<Self> {
        let common = Common {
            sending: Pool::new(theirs.budget),
            receiving: Pool::new(shared.config.memory_budget),
            path_window: MIN_PATH_WINDOW,
            stripe_shift: *Layout::SHIFTS.end(),
            woken: 0,
            after: AfterUnlock::default(),
        };
        Arc::new(Self {
            peer,
            limits: theirs.limits,
            endpoint: shared.lifeline.clone(),
            slots: Arc::new(Semaphore::new(theirs.pipes.clamp(1, 1 << 16) as usize)),
            closed: CancellationToken::new(),
            state: Mutex::new(State {
                pipes: FxHashMap::default(),
                next_pipe: 0,
                dirty: Vec::new(),
                striping: VecDeque::new(),
                driver: Waiter::default(),
                path,
                lanes: Lanes::default(),
                ended: false,
                awaited: false,
                order: None,
                error: None,
                common,
            }),
        })
    }

    /// Runs `work` under the lock, and its wake-ups and drops after.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = work(&mut state);
        let after = &mut state.common.after;
        if !after.wakers.is_empty() || !after.garbage.is_empty() {
            let after = std::mem::take(after);
            drop(state);
            after.wakers.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// Opens a pipe, once the server has room for one; unless `patient`, no room is an error.
    /// `None` if the connection has ended.
    pub(super) async fn open(
        self: &Arc<Self>,
        marker: &Marker,
        patient: bool,
    ) -> Result<Option<Pipe>> {
        let permit = match self.slots.clone().try_acquire_owned() {
            Err(TryAcquireError::NoPermits) if patient => {
                self.slots.clone().acquire_owned().await.ok()
            }
            Err(TryAcquireError::NoPermits) => {
                let text = "the connection has as many pipes as the server allows; try again later";
                return Err(Error::new(ErrorKind::Overloaded, text));
            }
            other => other.ok(),
        };
        let Some(permit) = permit else { return Ok(None) };
        let id = self.with(|state| {
            let id = state.error.is_none().then(|| state.add_pipe())?;
            state.update(id, |pipe, _| {
                pipe.out.marker(marker);
                (pipe.handles, pipe.permit) = (Pipe::HANDLES, Some(permit));
            });
            Some(id)
        });
        Ok(id.map(|id| Pipe::new(self, id)))
    }

    /// Checks now, instead of at the liveness timeout, whether the peer still answers. If it does
    /// not, the connection ends.
    pub(super) async fn probe(&self) -> bool {
        let before = self.order(Order::Ping);
        // Time for a few lost packets, or for a busy runtime at the other end.
        let limit = (before.min_rtt * 10).max(Duration::from_secs(2));
        // Counted in steps, so that time in which our own runtime is blocked does not count.
        for _ in 0..limit.as_millis() / 10 {
            sleep(Duration::from_millis(10)).await;
            if !self.is_open() || self.with(|state| state.path.acks_received) > before.acks_received
            {
                return self.is_open();
            }
        }
        let text = format!("the peer did not answer within {limit:?}, and another took its place");
        self.order(Order::GiveUp(Error::new(ErrorKind::PeerLost, text)));
        false
    }

    /// Gives the driver an order, and returns the path as it was then.
    pub(super) fn order(&self, order: Order) -> PathStats {
        self.with(|state| {
            if !matches!(state.order, Some(Order::GiveUp(_))) {
                state.order = Some(order);
            }
            state.common.wake(&mut state.driver);
            state.path
        })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.slots.is_closed()
    }

    /// Runs `work`, unless the session stops being open first.
    pub(super) async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.closed.run_until_cancelled(work).await
    }

    /// Lets each pipe deliver what it has committed, and nothing more.
    pub(super) fn wind_down(&self, error: &Error) {
        let reason = Reason::new(ErrorKind::Closed, "the peer is shutting down");
        self.end_pipes(error, |pipe, common| {
            pipe.inbound.stop(|| (error.clone(), reason.clone()), &mut pipe.out, common);
            pipe.outbound.end(|| Some(reason.clone()));
            common.wake(&mut pipe.outbound.waiter);
        });
    }

    /// Gives `error` to every waiter.
    pub(super) fn disconnect(&self, error: &Error) {
        self.end_pipes(error, |pipe, common| pipe.disconnect(error, common));
        self.with(|state| {
            state.ended = true;
            state.common.discard(std::mem::take(&mut state.lanes.returned));
            state.wake_lanes();
        });
    }

    fn end_pipes(&self, error: &Error, end: impl Fn(&mut PipeState, &mut Common)) {
        self.slots.close();
        self.closed.cancel();
        self.with(|state| {
            state.error.get_or_insert_with(|| error.clone());
            for id in state.pipes.keys().copied().collect::<Vec<_>>() {
                state.update(id, &end);
            }
        });
    }
}

impl State {
    /// Adds the next pipe, with no handles, and returns its number.
    pub(super) fn add_pipe(&mut self) -> u64 {
        self.pipes.insert(self.next_pipe, PipeState::default());
        self.next_pipe += 1;
        self.next_pipe - 1
    }

    /// Changes a pipe, if it still exists, and then schedules or frees it as needed.
    pub(super) fn update<T>(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut PipeState, &mut Common) -> T,
    ) -> Option<T> {
        let pipe = self.pipes.get_mut(&id)?;
        let result = change(pipe, &mut self.common);
        if !pipe.dirty && pipe.has_output() {
            pipe.dirty = true;
            self.dirty.push(id);
            self.common.wake(&mut self.driver);
        }
        if !pipe.striping && pipe.outbound.has_stripes() {
            pipe.striping = true;
            self.striping.push_back(id);
            self.common.wake(&mut self.driver);
            self.lanes.wake(&mut self.common);
        }
        if pipe.is_over() {
            pipe.permit = None;
            if pipe.handles == 0 {
                self.pipes.remove(&id);
            }
        }
        Some(result)
    }

    pub(super) fn next_stripe(&mut self) -> Option<Stripe> {
        if let Some(stripe) = self.lanes.returned.pop_front() {
            return Some(stripe);
        }
        while let Some(id) = self.striping.pop_front() {
            let Some(pipe) = self.pipes.get_mut(&id) else { continue };
            let next = pipe.outbound.next_stripe();
            // Nobody is woken: whoever had room was woken when the pipe joined the line.
            pipe.striping = pipe.outbound.has_stripes();
            self.striping.extend(pipe.striping.then_some(id));
            if let Some((source, index)) = next {
                let header = StripeHeader { pipe: id, message: source.number, index };
                return Some(Stripe { header, source });
            }
        }
        None
    }

    /// Takes back stripes that a lane may not have delivered.
    pub(super) fn give_back(&mut self, stripes: Vec<Stripe>) {
        if self.ended {
            return self.common.discard(stripes);
        }
        self.lanes.returned.extend(stripes);
        self.common.wake(&mut self.driver);
        self.wake_lanes();
    }

    /// Cuts later messages for several connections to share.
    pub(super) fn expect_lanes(&mut self) {
        self.common.stripe_shift = LANE_STRIPE_SHIFT;
    }

    /// Starts a lane's turn. Returns false if the session has ended.
    pub(super) fn attend(&mut self, lane: u64, path: PathStats, cx: &Context<'_>) -> bool {
        let slot = self.lanes.slot(lane);
        slot.path = path;
        slot.waiter.register(cx);
        !self.ended
    }

    pub(super) fn wake_lanes(&mut self) {
        self.lanes.wake(&mut self.common);
    }

    /// Finds where a stripe belongs. One that breaks the rules breaks off its pipe.
    pub(super) fn place(&mut self, header: &StripeHeader) -> Place {
        let found = self.update(header.pipe, |pipe, common| {
            pipe.inbound.place(header.message).unwrap_or_else(|error| {
                pipe.break_off(error, common);
                Place::Gone
            })
        });
        let place =
            found.unwrap_or(if header.pipe >= self.next_pipe { Place::Wait } else { Place::Gone });
        self.awaited |= matches!(place, Place::Wait);
        place
    }

    /// Tells a pipe that a message is whole, or that a stripe was bad.
    pub(super) fn landed(&mut self, pipe: u64, result: Result<()>) {
        self.update(pipe, |pipe, common| match result {
            Ok(()) => common.wake(&mut pipe.inbound.waiter),
            Err(error) => pipe.break_off(error, common),
        });
    }

    pub(super) fn set_path(&mut self, path: PathStats) {
        // A message stays in flight for one round trip, its receipt takes another, and each
        // repair of a loss one more.
        self.common.path_window =
            self.lanes.total(path).window.saturating_mul(4).max(MIN_PATH_WINDOW);
        self.path = path;
    }

    pub(super) fn woken(&self) -> u64 {
        self.common.woken
    }
}

impl Common {
    pub(super) fn wake(&mut self, waiter: &mut Waiter) {
        if let Some(waker) = waiter.take() {
            self.woken += 1;
            self.after.wakers.push(waker);
        }
    }

    /// Wakes a task that is not the application's.
    pub(super) fn wake_quietly(&mut self, waiter: &mut Waiter) {
        self.after.wakers.extend(waiter.take());
    }

    /// Drops `value` after the lock is released.
    pub(super) fn discard(&mut self, value: impl Send + 'static) {
        self.after.garbage.push(Box::new(value));
    }
}

impl std::fmt::Debug for AfterUnlock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("AfterUnlock")
    }
}
