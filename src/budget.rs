//! A count with a limit, such as of bytes in flight, that tasks take shares of.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use crate::{
    sync::lock,
    telemetry::{Level, Portion},
};

/// A smaller change is not reported to the metrics, so that small calls do not pay for that.
const REPORTED_STEP: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Budget {
    limit: u64,
    state: Mutex<State>,
    _reported_limit: Option<Portion>,
}

#[derive(Debug, Default)]
struct State {
    used: u64,
    reported_use: Option<Portion>,
    /// Served in order, so that large shares are not starved by small ones.
    waiting: VecDeque<(u64, oneshot::Sender<Share>)>,
}

/// A part of a budget, given back when dropped.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Arc<Budget>,
    amount: u64,
}

/// Lets those behind a waiter go on, if it gives up.
struct ServeOnDrop<'a>(&'a Arc<Budget>);

impl Budget {
    pub(crate) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default(), _reported_limit: None })
    }

    /// A budget of bytes, whose limit and use count toward these `levels` of the metrics.
    pub(crate) fn reported(limit: u64, [limits, uses]: [&'static Level; 2]) -> Arc<Self> {
        if limit == u64::MAX {
            return Self::new(limit);
        }
        let state = Mutex::new(State { reported_use: Some(uses.portion(0)), ..State::default() });
        Arc::new(Self { limit, state, _reported_limit: Some(limits.portion(limit)) })
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !lock(&self.state).waiting.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        !self.admits(&lock(&self.state), 1)
    }

    /// A share if it fits now, or else how much is in use.
    pub(crate) fn try_take(self: &Arc<Self>, amount: u64) -> Result<Share, u64> {
        let mut state = lock(&self.state);
        if state.used.checked_add(amount).is_none_or(|total| total > self.limit) {
            return Err(state.used);
        }
        Ok(self.share(&mut state, amount))
    }

    /// Waits its turn for a share. One that is larger than the limit is given when it is alone.
    pub(crate) async fn take(self: &Arc<Self>, amount: u64) -> Share {
        // Dropped after `granted`, by which time the waiter is seen to have gone.
        let _serve;
        let granted;
        {
            let mut state = lock(&self.state);
            if state.waiting.is_empty() && self.admits(&state, amount) {
                return self.share(&mut state, amount);
            }
            let (grant, receiver) = oneshot::channel();
            state.waiting.push_back((amount, grant));
            _serve = ServeOnDrop(self);
            granted = receiver;
        }
        granted.await.expect("a waiter stays in line until it is served")
    }

    /// Counts what exists already, even past the limit.
    pub(crate) fn force(self: &Arc<Self>, amount: u64) -> Share {
        self.share(&mut lock(&self.state), amount)
    }

    fn admits(&self, state: &State, amount: u64) -> bool {
        state.used == 0 || state.used.saturating_add(amount) <= self.limit
    }

    fn share(self: &Arc<Self>, state: &mut State, amount: u64) -> Share {
        let amount = amount.min(u64::MAX - state.used);
        state.used += amount;
        state.report();
        Share { budget: self.clone(), amount }
    }

    /// Takes back `amount`, and serves the waiters that then fit.
    fn give_back(self: &Arc<Self>, amount: u64) {
        let mut state = lock(&self.state);
        state.used -= amount;
        state.report();
        let mut served = Vec::new();
        while let Some((wanted, grant)) = state.waiting.pop_front() {
            if grant.is_closed() {
                continue;
            }
            if !self.admits(&state, wanted) {
                state.waiting.push_front((wanted, grant));
                break;
            }
            served.push((grant, self.share(&mut state, wanted)));
        }
        // A share that nobody takes is dropped, which needs the lock.
        drop(state);
        for (grant, share) in served {
            let _ = grant.send(share);
        }
    }
}

impl State {
    fn report(&mut self) {
        if let Some(reported) = &mut self.reported_use
            && (self.used == 0 || self.used.abs_diff(reported.amount()) >= REPORTED_STEP)
        {
            reported.set(self.used);
        }
    }
}

impl Share {
    /// Adds `amount` to this share if it fits now, or else says how much of the budget is in use.
    #[cfg(feature = "kv")]
    pub(crate) fn try_grow(&mut self, amount: u64) -> Result<(), u64> {
        self.amount += std::mem::take(&mut self.budget.try_take(amount)?.amount);
        Ok(())
    }

    #[cfg(feature = "kv")]
    pub(crate) fn limit(&self) -> u64 {
        self.budget.limit
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.give_back(self.amount);
    }
}

impl Drop for ServeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.give_back(0);
    }
}

#[cfg(test)]
mod tests {
    use tokio_test::{assert_pending, assert_ready, task::spawn};

    use super::*;

    #[test]
    fn waiters_are_served_in_order_and_one_past_the_limit_alone() {
        let budget = Budget::new(10);
        let first = budget.try_take(6).unwrap();
        assert_eq!(budget.try_take(5).unwrap_err(), 6);
        let [mut huge, mut small] = [50, 1].map(|amount| spawn(budget.take(amount)));
        assert_pending!(huge.poll());
        assert_pending!(small.poll());
        drop(first);
        let share = assert_ready!(huge.poll());
        assert_pending!(small.poll());
        drop(share);
        assert_ready!(small.poll());
    }

    #[test]
    fn a_waiter_that_gives_up_holds_nobody_back_and_keeps_nothing() {
        let budget = Budget::new(10);
        let first = budget.force(6);
        let [mut large, mut small, mut last] = [8, 4, 6].map(|amount| spawn(budget.take(amount)));
        for waiter in [&mut large, &mut small, &mut last] {
            assert_pending!(waiter.poll());
        }
        drop(large);
        assert!(small.is_woken());
        drop((first, small, last));
        assert!(budget.try_take(10).is_ok() && !budget.has_waiters());
    }
}
