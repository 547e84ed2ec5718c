//! The steps that a client has queued for one server. No I/O, task or lock.
//!
//! A step is a push, a change of settings, or nothing. Steps are numbered from 1 and kept until they are *settled*: given
//! an outcome, by the server's answer or by giving up.

use std::{collections::VecDeque, sync::Arc};

use super::ack::{Outcome, Ticket};
use crate::{
    Error,
    kv::protocol::{Step, Update},
};

#[derive(Debug, Default)]
pub(super) struct Steps {
    /// The number of the last step that is settled, and the steps after it.
    settled: u64,
    queue: VecDeque<Pending>,
    closing: bool,
    /// Why no step will ever be applied again.
    dead: Option<Error>,
}

#[derive(Debug)]
pub(super) struct Pending {
    pub(super) update: Option<Update>,
    pub(super) ticket: Option<Arc<Ticket>>,
    sent: bool,
}

/// What the queue asks of its link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    Steps,
    Nothing,
    /// The client is closing, and every step is settled.
    Over,
}

/// Steps that have left the queue, each with its outcome.
///
/// Reporting them wakes the application's tasks and drops its tensors, which may run any code of
/// its own. So it is left until no lock is held.
#[must_use]
#[derive(Default)]
pub(super) struct Settled {
    pub(super) steps: Vec<(Pending, Outcome)>,
    /// The number of the last, if they were numbered.
    pub(super) last: Option<u64>,
    /// Why they were given up on, if they were.
    pub(super) abandoned: Option<Error>,
}

impl Steps {
    /// Queues a step, or fails it at once if the link is dead.
    pub(super) fn add(&mut self, update: Option<Update>, ticket: Option<Arc<Ticket>>) -> Settled {
        let step = Pending { update, ticket, sent: false };
        match &self.dead {
            Some(error) => Settled::unnumbered(step, error.clone()),
            None => {
                self.queue.push_back(step);
                Settled::default()
            }
        }
    }

    /// Step `number` as it is sent, if it is queued.
    pub(super) fn send(&mut self, number: u64) -> Option<Step> {
        let settled = self.settled;
        let pending = self.get_mut(number)?;
        pending.sent = true;
        Some(Step::new(number, settled, pending.update.clone()))
    }

    /// Fails the update of step `number`, which was never sent. The step stays, to leave no gap.
    pub(super) fn withdraw(&mut self, number: u64, error: Error) -> Option<Settled> {
        let step = self.get_mut(number).filter(|step| step.update.is_some())?;
        let withdrawn =
            Pending { update: step.update.take(), ticket: step.ticket.take(), sent: false };
        Some(Settled::unnumbered(withdrawn, error))
    }

    /// Settles the first step, if it was sent and has this `number`.
    pub(super) fn answer(&mut self, number: u64, outcome: Outcome) -> Option<Settled> {
        if number != self.settled + 1 || !self.queue.front()?.sent {
            return None;
        }
        let step = self.queue.pop_front()?;
        self.settled = number;
        Some(Settled { steps: vec![(step, outcome)], last: Some(number), abandoned: None })
    }

    pub(super) fn give_up_all(&mut self, error: Error) -> Settled {
        self.give_up(self.queue.len(), error)
    }

    pub(super) fn give_up_sent(&mut self, error: Error) -> Settled {
        self.give_up(self.queue.iter().take_while(|step| step.sent).count(), error)
    }

    /// Fails every step from now on with `error`, unless it has an earlier one.
    pub(super) fn kill(&mut self, error: Error) -> Settled {
        let error = self.dead.get_or_insert(error).clone();
        self.give_up_all(error)
    }

    pub(super) fn close(&mut self) {
        self.closing = true;
    }

    pub(super) fn work(&self) -> Work {
        match (self.queue.is_empty(), self.closing) {
            (false, _) => Work::Steps,
            (true, false) => Work::Nothing,
            (true, true) => Work::Over,
        }
    }

    pub(super) fn dead(&self) -> Option<Error> {
        self.dead.clone()
    }

    pub(super) fn any_sent(&self) -> bool {
        self.queue.front().is_some_and(|step| step.sent)
    }

    pub(super) fn settled(&self) -> u64 {
        self.settled
    }

    /// The number of the last step that was queued.
    pub(super) fn last(&self) -> u64 {
        self.settled + self.queue.len() as u64
    }

    /// The same, or 0 if it is settled.
    pub(super) fn last_unsettled(&self) -> u64 {
        if self.queue.is_empty() { 0 } else { self.last() }
    }

    fn get_mut(&mut self, number: u64) -> Option<&mut Pending> {
        self.queue.get_mut(number.checked_sub(self.settled + 1)? as usize)
    }

    /// Settles the first `count` steps. One that was sent may have been applied.
    fn give_up(&mut self, count: usize, error: Error) -> Settled {
        self.settled += count as u64;
        let with_outcome = |step: Pending| {
            let outcome = if step.sent { Outcome::Unknown } else { Outcome::NotApplied };
            (step, outcome(error.clone()))
        };
        let steps = self.queue.drain(..count).map(with_outcome).collect();
        Settled { steps, last: (count > 0).then_some(self.settled), abandoned: Some(error) }
    }
}

impl Settled {
    fn unnumbered(step: Pending, error: Error) -> Self {
        Self { steps: vec![(step, Outcome::NotApplied(error))], ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_that_was_sent_is_answered_or_left_unknown() {
        let mut steps = Steps::default();
        for _ in 0..3 {
            assert!(steps.add(None, None).steps.is_empty());
        }
        assert!(steps.answer(1, Outcome::Applied).is_none());
        assert!(steps.send(1).and(steps.send(2)).is_some() && steps.send(4).is_none());
        assert!(steps.answer(2, Outcome::Applied).is_none());
        assert_eq!(steps.answer(1, Outcome::Applied).unwrap().last, Some(1));

        let killed = steps.kill(Error::invalid(""));
        assert!(matches!(
            killed.steps[..],
            [(_, Outcome::Unknown(_)), (_, Outcome::NotApplied(_))]
        ));
        assert!(matches!(steps.add(None, None).steps[..], [(_, Outcome::NotApplied(_))]));
        assert_eq!((steps.settled(), steps.work()), (3, Work::Nothing));
    }
}
