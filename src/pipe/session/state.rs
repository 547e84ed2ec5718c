//! What a session's lock guards: its pipes, and what its tasks tell each other.

use std::task::{Context, Poll};

use super::lanes::Lanes;
use crate::{
    Error,
    pipe::proto::{Effects, PipeTable, Stripe},
    sync::Waiter,
    transport::PathStats,
};

#[derive(Debug)]
pub(in crate::pipe) struct State {
    pub(in crate::pipe) table: PipeTable,
    /// The task of the primary connection, and what it is asked to do.
    driver: Waiter,
    request: Option<Request>,
    /// The primary connection's path, and whether it has stripes under way.
    pub(super) path: PathStats,
    has_stripes: bool,
    lanes: Lanes,
    /// The task that looks for the best number of lanes, while it waits for stripes.
    lane_search: Waiter,
    /// The task that moves stripes through shared memory, while they go that way.
    same_host: Option<Waiter>,
    pub(in crate::pipe) shared_bytes: SharedBytes,
}

/// What the primary connection's task is asked to do besides moving frames.
#[derive(Debug)]
pub(in crate::pipe) enum Request {
    Ping,
    /// Ask the client for a new connection. That is acknowledged as a ping is.
    AskToRenew,
    /// End the session with this error.
    Disconnect(Error),
}

/// The bytes of tensors that have gone through shared memory.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::pipe) struct SharedBytes {
    pub(in crate::pipe) sent: u64,
    pub(in crate::pipe) received: u64,
}

/// The counts of all that carries a session.
#[derive(Debug, Clone, Copy)]
pub(in crate::pipe) struct Totals {
    /// The primary connection's path, with every lane's window and counts added.
    pub(in crate::pipe) path: PathStats,
    /// How many connections there are, counting the primary.
    pub(in crate::pipe) lanes: usize,
    /// Whether any of them has stripes under way.
    pub(in crate::pipe) has_stripes: bool,
    pub(in crate::pipe) shares_memory: bool,
    pub(in crate::pipe) shared_bytes: SharedBytes,
}

impl Totals {
    pub(in crate::pipe) fn bytes_sent(&self) -> u64 {
        self.path.bytes_sent + self.shared_bytes.sent
    }

    pub(in crate::pipe) fn bytes_received(&self) -> u64 {
        self.path.bytes_received + self.shared_bytes.received
    }
}

impl State {
    pub(super) fn new(table: PipeTable, path: PathStats) -> Self {
        Self {
            table,
            driver: Waiter::default(),
            request: None,
            path,
            has_stripes: false,
            lanes: Lanes::default(),
            lane_search: Waiter::default(),
            same_host: None,
            shared_bytes: SharedBytes::default(),
        }
    }

    /// Asks the primary connection's task to do something. Nothing replaces a `Disconnect`, and a
    /// `Ping` replaces nothing.
    pub(super) fn request(&mut self, request: Request) {
        match (&self.request, &request) {
            (Some(Request::Disconnect(_)), _) | (Some(_), Request::Ping) => {}
            _ => self.request = Some(request),
        }
        self.table.connection.effects.wake_driver = true;
    }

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

    /// Records the primary connection's path, and whether it has stripes under way.
    pub(in crate::pipe) fn set_path(&mut self, path: PathStats, has_stripes: bool) {
        self.path = path;
        self.has_stripes = has_stripes;
        let window = self.lanes.total(path).window;
        self.table.connection.set_congestion_window(window, self.lanes.count());
        if has_stripes {
            self.table.connection.effects.wake(&mut self.lane_search);
        }
    }

    #[cfg(feature = "rpc")]
    pub(in crate::pipe) fn primary_path(&self) -> PathStats {
        self.path
    }

    pub(in crate::pipe) fn primary_window(&self) -> u64 {
        self.path.window
    }

    pub(in crate::pipe) fn totals(&self) -> Totals {
        Totals {
            path: self.lanes.total(self.path),
            lanes: self.lanes.count(),
            has_stripes: self.has_stripes || self.lanes.have_stripes(),
            shares_memory: self.same_host.is_some(),
            shared_bytes: self.shared_bytes,
        }
    }

    /// Resolves once some connection has stripes under way. Only the search for lanes may wait.
    pub(in crate::pipe) fn poll_has_stripes(&mut self, cx: &Context<'_>) -> Poll<Totals> {
        let totals = self.totals();
        if totals.has_stripes {
            return Poll::Ready(totals);
        }
        self.lane_search.register(cx);
        Poll::Pending
    }

    /// The next stripe for a connection to send, unless stripes go through shared memory.
    pub(in crate::pipe) fn take_stripe_for_network(&mut self) -> Option<Stripe> {
        if self.same_host.is_some() { None } else { self.table.take_stripe() }
    }

    /// How many probes of the lanes the peer's host has refused, in all.
    pub(in crate::pipe) fn lane_refusals(&self) -> u64 {
        self.lanes.total(PathStats::default()).refusals
    }

    /// The new lane's id, if there is room for it.
    pub(in crate::pipe) fn add_lane(&mut self) -> Option<u64> {
        let id = self.lanes.add()?;
        self.table.connection.expect_lanes(true);
        Some(id)
    }

    pub(in crate::pipe) fn remove_lane(&mut self, id: u64) {
        self.lanes.remove(id);
        self.table.connection.expect_lanes(self.lanes.count() > 1);
    }

    /// Records a lane's path, and has its task woken when there is more for it to do.
    pub(in crate::pipe) fn register_lane(
        &mut self,
        id: u64,
        path: PathStats,
        has_stripes: bool,
        cx: &Context<'_>,
    ) {
        self.lanes.register(id, path, has_stripes, cx);
        if has_stripes {
            self.table.connection.effects.wake(&mut self.lane_search);
        }
    }

    /// What is to be done once the lock is released, if anything.
    pub(super) fn take_effects(&mut self) -> Option<Effects> {
        let effects = &mut self.table.connection.effects;
        if std::mem::take(&mut effects.wake_driver) {
            effects.wake(&mut self.driver);
        }
        if std::mem::take(&mut effects.wake_lanes) {
            self.lanes.wake(effects);
            if let Some(task) = &mut self.same_host {
                effects.wake(task);
            }
        }
        if effects.is_empty() && effects.ended_pipes == 0 {
            return None;
        }
        Some(std::mem::take(effects))
    }
}

#[cfg(target_os = "linux")]
impl State {
    pub(in crate::pipe) fn start_sharing_memory(&mut self) {
        self.same_host = Some(Waiter::default());
    }

    /// Has the task that moves stripes through shared memory woken when there is more for it to do.
    pub(in crate::pipe) fn register_same_host(&mut self, cx: &Context<'_>) {
        self.same_host.get_or_insert_default().register(cx);
    }

    /// Leaves the `undelivered` stripes, and all later ones, to the network.
    pub(in crate::pipe) fn stop_sharing_memory(&mut self, undelivered: Vec<Stripe>) {
        self.same_host = None;
        self.table.return_stripes(undelivered);
    }
}
