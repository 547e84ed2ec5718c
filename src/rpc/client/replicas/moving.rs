//! The tries of one call: when it moves to another replica, and what that costs.

use std::{
    future::{pending, poll_fn},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};
use tower::retry::budget::Budget;

use super::{
    pool::Pool,
    replica::{Fitness, Replica, Turn},
};
use crate::{
    Error, ErrorKind, Result,
    retry::Retry,
    rpc::client::call::{Call, Failure, Progress},
};

/// How many replicas may refuse a call before its caller hears of it.
const MOST_REFUSALS: u32 = 3;

type Try<F> = (Arc<Replica>, Pin<Box<F>>);

struct Tries<'a, F> {
    pool: &'a Pool,
    call: &'a Call,
    progress: &'a Progress,
    /// More than one only if the call is idempotent, and the earlier ones' replicas have stalled.
    /// Those go on, since a replica that was only blocked may still be the first to answer.
    running: SmallVec<[Try<F>; 1]>,
    /// The replicas that are not to get the next try.
    tried: SmallVec<[Arc<Replica>; 2]>,
    count: u32,
    /// How many tries have been sent while an earlier one may have been running.
    repeats: u32,
    refusals: u32,
    /// Why the last try was refused, if it was.
    refusal: Option<Error>,
}

/// Makes tries with `one_try` until one succeeds, or another would be unsafe or of no use.
pub(super) async fn run<T, F: Future<Output = (Result<T, Failure>, Turn)>>(
    pool: &Pool,
    call: &Call,
    progress: &Progress,
    one_try: impl Fn(Turn) -> F,
) -> Result<(T, Turn)> {
    pool.budget.deposit();
    let mut tries = Tries {
        pool,
        call,
        progress,
        running: SmallVec::new(),
        tried: SmallVec::new(),
        count: 0,
        repeats: 0,
        refusals: 0,
        refusal: None,
    };
    let mut pauses = Retry::SOON;
    // It is kept while the call waits, however often the replicas change meanwhile.
    let mut pause_ends = None;
    loop {
        // Made before the replicas are looked at, so that no change falls in between.
        let changed = pool.changed.notified();
        let is_waiting = tries.wants_another() && !tries.start_another(&one_try)?;
        pause_ends =
            is_waiting.then(|| pause_ends.unwrap_or_else(|| Instant::now() + pauses.next_pause()));
        let pause = async move {
            let Some(end) = pause_ends else { return pending().await };
            // Boxed, so that the usual case has a small future.
            Box::pin(wait_until(pool, end)).await
        };
        tokio::select! {
            biased;
            (result, turn) = poll_fn(|cx| tries.poll_any(cx)) => match result {
                Ok(value) => return Ok((value, turn)),
                Err(failure) => tries.on_failure(failure, turn)?,
            },
            () = changed => {}
            paused = pause => {
                paused?;
                pause_ends = None;
                tries.tried = tries.running.iter().map(|(replica, _)| replica.clone()).collect();
            }
        }
    }
}

async fn wait_until(pool: &Pool, end: Instant) -> Result<()> {
    let tasks = pool.endpoint.service_tasks();
    tokio::select! {
        biased;
        error = tasks.stopping() => Err(error),
        () = sleep_until(end) => Ok(()),
    }
}

impl<T, F: Future<Output = (Result<T, Failure>, Turn)>> Tries<'_, F> {
    fn wants_another(&mut self) -> bool {
        if !self.progress.may_have_run() {
            // It may be waiting for a connection, or for room on one.
            self.running.retain(|(replica, _)| replica.fitness() <= Fitness::LastResort);
        }
        let has_stalled = |(replica, _): &(Arc<Replica>, _)| replica.fitness() == Fitness::Stalled;
        self.running.is_empty() || (self.call.is_idempotent && self.running.iter().all(has_stalled))
    }

    /// Returns false if the call has to wait for a replica, or for the budget.
    ///
    /// The first move away from a lost replica is free, since all of that one's calls must move at
    /// once, and their load is gone from it. So is each move from one that did no work as it is leaving.
    fn start_another(&mut self, one_try: impl Fn(Turn) -> F) -> Result<bool> {
        let is_repeat = self.progress.may_have_run();
        let costs = self.refusal.is_some() || (is_repeat && self.repeats > 0);
        let turn = self.pool.pick(&self.tried, || !costs || self.pool.budget.withdraw());
        let Some(turn) = turn else {
            let hopeless = || self.refusal.clone().or_else(|| self.pool.lasting_failure());
            return self.running.is_empty().then(hopeless).flatten().map_or(Ok(false), Err);
        };
        if self.count > 0 {
            self.call.meter.count_retry();
        }
        self.count += 1;
        self.repeats += u32::from(is_repeat);
        self.refusal = None;
        self.tried.push(turn.replica.clone());
        self.running.push((turn.replica.clone(), Box::pin(one_try(turn))));
        Ok(true)
    }

    fn poll_any(&mut self, cx: &mut Context<'_>) -> Poll<F::Output> {
        for place in 0..self.running.len() {
            if let Poll::Ready(ended) = self.running[place].1.as_mut().poll(cx) {
                self.running.remove(place);
                return Poll::Ready(ended);
            }
        }
        Poll::Pending
    }

    /// Returns an error if the call ends with this failure.
    fn on_failure(&mut self, failure: Failure, turn: Turn) -> Result<()> {
        use ErrorKind::*;
        tracing::debug!(replica = %turn.replica.address, ?failure, "a try has failed");
        let error = match failure {
            Failure::Lost(_) if self.call.is_idempotent => return Ok(()),
            Failure::Lost(error) | Failure::Failed(error) => return Err(error),
            Failure::TurnedAway(_) => {
                turn.end_refused();
                return Ok(());
            }
            Failure::NotSent(error) if matches!(error.kind(), Closed | PeerLost | Unreachable) => {
                return Ok(());
            }
            Failure::NotSent(error) | Failure::Refused(error) => error,
        };
        // These are about the call, so every replica would say the same.
        if matches!(error.kind(), InvalidInput | TooLarge | PermissionDenied | TimedOut) {
            turn.end(false);
            return Err(error);
        }
        turn.end_refused();
        self.refusals += 1;
        if self.refusals >= MOST_REFUSALS && self.running.is_empty() {
            return Err(error);
        }
        self.refusal = Some(error);
        Ok(())
    }
}
