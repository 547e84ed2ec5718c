//! An operation in flight, and what it gives.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::FutureExt;
use tokio::{sync::oneshot, time::Instant};

use super::{
    loan::Loan,
    membership::Membership,
    request::{Done, Received, Reply, Request},
};
use crate::{
    Error, Result, Tensor,
    telemetry::{
        catalog::{GROUP_OPERATION_TIME, GROUP_OPERATIONS},
        label_of,
    },
};

/// An operation of a [`Group`](super::Group). It began when it was called, and runs whether or not
/// this is polled. Await it for its [`Outcome`], and to have the tensors back.
///
/// # Cancel safety
///
/// Dropping it gives the caller its tensors back at once, and the operation goes on with a copy of
/// them, so the members stay in step. In an elastic group they then hold all of the input or all of
/// the result. In a fixed one they may hold some of each. A dropped [`recv`](super::Group::recv) takes
/// no message. A newcomer that drops its first [`sync`](super::Group::sync) leaves the group.
/// With tensors on a GPU, dropping it blocks until their copies have ended. If those still wait for
/// a stream's work, the operation fails for all members.
#[must_use = "an operation that is dropped goes on, but its outcome and its result are lost"]
pub struct Operation<'a> {
    membership: Arc<Membership>,
    loan: Loan<'a>,
    purpose: Purpose,
    state: State,
    /// What the metrics call it.
    label: &'static str,
    began: Instant,
}

/// What must be undone if the operation does not return its outcome.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Ordinary,
    /// With the tag.
    Receive(u64),
    /// The member is of no use without the state.
    FirstSync,
}

enum State {
    Waiting(oneshot::Receiver<Reply>),
    Answered(Reply),
    Returned,
}

/// What an operation has done.
#[derive(Debug, Clone)]
pub struct Outcome {
    contributors: Vec<u32>,
    newcomers: Vec<u32>,
    tensors: Vec<Tensor>,
}

impl<'a> Operation<'a> {
    pub(super) fn new(
        membership: &Arc<Membership>,
        label: &'static str,
        reply: oneshot::Receiver<Reply>,
        loan: Loan<'a>,
        purpose: Purpose,
    ) -> Self {
        Self {
            membership: membership.clone(),
            loan,
            purpose,
            state: State::Waiting(reply),
            label,
            began: Instant::now(),
        }
    }

    pub(super) fn failed(membership: &Arc<Membership>, label: &'static str, error: Error) -> Self {
        Self {
            membership: membership.clone(),
            loan: Loan::default(),
            purpose: Purpose::Ordinary,
            state: State::Answered(Reply { roster: None, result: Err(error) }),
            label,
            began: Instant::now(),
        }
    }

    fn report(&self, outcome: &str) {
        let operation = ("operation", self.label);
        GROUP_OPERATIONS.with(&[operation, ("outcome", outcome)]).add(1);
        GROUP_OPERATION_TIME.with(&[operation]).observe(self.began.elapsed());
    }
}

impl Future for Operation<'_> {
    type Output = Result<Outcome>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let State::Waiting(reply) = &mut this.state {
            let ended =
                |_| Reply { roster: None, result: Err(this.membership.status.ending().error()) };
            let mut reply = ready!(reply.poll_unpin(cx)).unwrap_or_else(ended);
            match &mut reply.result {
                Ok(done) => this.loan.end(std::mem::take(&mut done.staged), done.wrote_in_place),
                Err(_) => this.loan.end(Vec::new(), false),
            }
            this.state = State::Answered(reply);
        }
        if this.loan.copy_some() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let copied = ready!(this.loan.mirrors.poll_copies(cx));
        let State::Answered(Reply { roster, result }) =
            std::mem::replace(&mut this.state, State::Returned)
        else {
            panic!("an operation was polled after it had returned");
        };
        let result = copied.and(result);
        this.report(result.as_ref().map_or_else(|error| label_of(error.kind()), |_| "ok"));
        match (this.purpose, roster) {
            (Purpose::FirstSync, _) if result.is_err() => this.membership.request(Request::Leave),
            (_, Some(roster)) => this.membership.update_roster(roster),
            _ => {}
        }
        Poll::Ready(result.map(|Done { contributors, newcomers, received, .. }| Outcome {
            contributors,
            newcomers,
            tensors: received,
        }))
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        let answer = match &mut self.state {
            State::Waiting(reply) => {
                reply.close();
                reply.try_recv().ok()
            }
            State::Answered(_) => None,
            State::Returned => return,
        };
        self.report("cancelled");
        if answer.is_some() {
            self.loan.end(Vec::new(), false);
        }
        self.membership.request(match (self.purpose, answer.map(|reply| reply.result)) {
            (Purpose::FirstSync, _) => Request::Leave,
            (Purpose::Receive(tag), Some(Ok(Done { arrival, contributors, received, .. }))) => {
                Request::PutBack(Received {
                    arrival,
                    from: contributors[0],
                    tag,
                    tensors: received,
                })
            }
            _ => Request::Dropped,
        });
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

impl Outcome {
    /// The ranks of the members that took part, in rising order. They are the same on all of them,
    /// and may include one that has died since. For a `recv` it is the sender, and for a `send` none.
    pub fn contributors(&self) -> &[u32] {
        &self.contributors
    }

    /// How many [contributors](Self::contributors) there are.
    pub fn count(&self) -> usize {
        self.contributors.len()
    }

    /// The ranks that a `sync` has admitted and given the state.
    pub fn newcomers(&self) -> &[u32] {
        &self.newcomers
    }

    /// What this member has received, unless the operation works in place. If several members sent
    /// tensors, these are all of the first contributor's, then all of the second's, and so on.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Takes the [tensors](Self::tensors).
    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
    }
}
