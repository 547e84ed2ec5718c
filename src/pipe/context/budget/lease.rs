//! The ledger behind a lock, and each connection's handle to it.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::Context,
};

use futures::task::AtomicWaker;
use rustc_hash::FxHashMap;

use super::ledger::Ledger;
use crate::{
    pipe::proto::{Demand, MemoryUsage, Terms},
    sync::lock,
    telemetry::{
        Portion,
        catalog::{ENDPOINT_LIMIT, ENDPOINT_USED},
    },
};

/// An endpoint's memory budget. Its lock is never held together with a session's.
pub(in crate::pipe) struct Budget {
    usage: Arc<MemoryUsage>,
    state: Mutex<State>,
    _limit: Portion,
}

struct State {
    ledger: Ledger,
    signals: FxHashMap<u64, Arc<Signal>>,
    used: Portion,
}

/// Tells a connection's task that its terms have changed, without its taking the lock to ask.
#[derive(Default)]
struct Signal {
    changed: AtomicBool,
    task: AtomicWaker,
}

/// One connection's credit. Dropping it gives the credit back.
pub(in crate::pipe) struct Lease {
    budget: Arc<Budget>,
    id: u64,
    first_credit: u64,
    signal: Arc<Signal>,
}

impl Budget {
    /// One connection may hold at most `most` of `total`, or `most_on_long_path` to fill one.
    pub(in crate::pipe) fn new(total: u64, most: u64, most_on_long_path: u64) -> Self {
        let ledger = Ledger::new(total, most, most_on_long_path);
        let state = State { ledger, signals: FxHashMap::default(), used: ENDPOINT_USED.portion(0) };
        Self {
            usage: Arc::new(MemoryUsage::new(total)),
            state: Mutex::new(state),
            _limit: ENDPOINT_LIMIT.portion(total),
        }
    }

    /// Credit for a new connection, which stays fixed until [`Lease::make_adjustable`].
    pub(in crate::pipe) fn lease(self: &Arc<Self>) -> Lease {
        let signal = Arc::<Signal>::default();
        let (id, first_credit) = self.change(|state| {
            let (id, credit) = state.ledger.add();
            state.signals.insert(id, signal.clone());
            (id, credit)
        });
        Lease { budget: self.clone(), id, first_credit, signal }
    }

    /// Runs `change` under the lock, and then wakes each connection whose terms it changed.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        state.ledger.set_outside_credit(self.usage.outside_credit());
        let result = change(&mut state);
        let lent = state.ledger.lent();
        self.usage.set_lent(lent);
        state.used.set(lent + self.usage.outside_credit());
        let changed = state.ledger.take_changed();
        let signals: Vec<_> =
            changed.iter().filter_map(|id| state.signals.get(id).cloned()).collect();
        drop(state);
        for signal in signals {
            signal.changed.store(true, Ordering::Release);
            signal.task.wake();
        }
        result
    }
}

impl Lease {
    /// The credit for the hello.
    pub(in crate::pipe) fn first_credit(&self) -> u64 {
        self.first_credit
    }

    pub(in crate::pipe) fn usage(&self) -> Arc<MemoryUsage> {
        self.budget.usage.clone()
    }

    /// The peer takes notices.
    pub(in crate::pipe) fn make_adjustable(&self) {
        self.budget.change(|state| state.ledger.make_adjustable(self.id));
    }

    /// Takes in the peer's notice.
    pub(in crate::pipe) fn set_demand(&self, demand: Demand) {
        self.budget.change(|state| state.ledger.set_demand(self.id, demand));
    }

    /// Takes more credit, if it is short and some has come free since. Reading the messages of a
    /// connection that has ended frees memory without any notice.
    pub(in crate::pipe) fn top_up(&self) {
        self.budget.change(|state| state.ledger.top_up(self.id));
    }

    /// The terms, if they have changed since the last call. The task is woken when they do.
    pub(in crate::pipe) fn changed_terms(&self, cx: &Context<'_>) -> Option<Terms> {
        self.signal.task.register(cx.waker());
        if !self.signal.changed.swap(false, Ordering::Acquire) {
            return None;
        }
        lock(&self.budget.state).ledger.terms(self.id)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.change(|state| {
            state.signals.remove(&self.id);
            state.ledger.remove(self.id);
        });
    }
}
