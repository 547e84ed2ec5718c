//! Numbers for barrier calls, by which a server counts each call exactly once.
//!
//! A call can fail, or be dropped, before it reaches the server. Left uncounted, it would put its
//! member one barrier behind the others for good. So each call names the earlier ones that had no
//! answer, and the server counts those that it has not seen as arrivals that failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use serde::{Deserialize, Serialize};

use crate::sync::lock;

/// The ranks of a barrier, or `None` for all.
pub(super) type Among = Option<BTreeSet<u32>>;

/// What a call says of its place among its member's calls.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CallNumber {
    number: u64,
    /// Every call with a lower number than this is known to have been counted.
    settled: u64,
    /// The earlier calls that must be counted before this one, if they have not been.
    unanswered: Vec<(u64, Among)>,
}

/// A member's side: the calls that the server may not have counted.
#[derive(Debug, Default)]
pub(crate) struct Calls(Mutex<Record>);

#[derive(Debug, Default)]
struct Record {
    next: u64,
    unanswered: BTreeMap<u64, Unanswered>,
}

#[derive(Debug)]
struct Unanswered {
    ranks: Among,
    has_ended: bool,
}

/// A call that is under way.
pub(crate) struct Call<'a> {
    calls: &'a Calls,
    number: CallNumber,
}

/// The server's side: which of one member's recent calls it has counted.
#[derive(Debug, Default)]
pub(super) struct Counted {
    settled: u64,
    numbers: BTreeSet<u64>,
}

impl Calls {
    pub(crate) fn begin(&self, ranks: &Among) -> Call<'_> {
        let mut record = lock(&self.0);
        let number = record.next;
        record.next += 1;
        // A call that is still under way for other ranks is left to arrive by itself.
        let earlier =
            record.unanswered.iter().filter(|(_, call)| call.has_ended || call.ranks == *ranks);
        let unanswered = earlier.map(|(&number, call)| (number, call.ranks.clone())).collect();
        let settled = record.unanswered.keys().next().copied().unwrap_or(number);
        record.unanswered.insert(number, Unanswered { ranks: ranks.clone(), has_ended: false });
        Call { calls: self, number: CallNumber { number, settled, unanswered } }
    }
}

impl Call<'_> {
    pub(crate) fn number(&self) -> CallNumber {
        self.number.clone()
    }

    /// The server has counted this call, and so all that it names.
    pub(crate) fn note_answer(self) {
        let mut record = lock(&self.calls.0);
        record.unanswered.remove(&self.number.number);
        for (number, _) in &self.number.unanswered {
            record.unanswered.remove(number);
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(call) = lock(&self.calls.0).unanswered.get_mut(&self.number.number) {
            call.has_ended = true;
        }
    }
}

impl Counted {
    /// Counts `call`, and returns the ranks of each earlier call that is counted only now. `None`
    /// if `call` was counted before, because a later one overtook it.
    pub(super) fn count(&mut self, call: CallNumber) -> Option<Vec<Among>> {
        self.settled = self.settled.max(call.settled);
        self.numbers = self.numbers.split_off(&self.settled);
        if !self.insert(call.number) {
            return None;
        }
        let missed = call.unanswered.into_iter().filter(|(number, _)| self.insert(*number));
        Some(missed.map(|(_, ranks)| ranks).collect())
    }

    fn insert(&mut self, number: u64) -> bool {
        number >= self.settled && self.numbers.insert(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_call_is_counted_by_the_next_and_one_whose_answer_was_lost_is_not_counted_twice() {
        let (calls, mut counted) = (Calls::default(), Counted::default());
        let pair = Some(BTreeSet::from([0, 1]));
        let lost = calls.begin(&pair).number();
        assert_eq!(counted.count(calls.begin(&None).number()), Some(vec![pair]));
        let third = calls.begin(&None);
        assert_eq!(counted.count(third.number()), Some(vec![]));
        third.note_answer();
        assert_eq!(counted.count(lost.clone()), None);

        assert_eq!(counted.count(calls.begin(&None).number()), Some(vec![]));
        assert_eq!((counted.count(lost), counted.numbers.len()), (None, 1));
    }

    #[test]
    fn calls_for_different_ranks_may_overtake_each_other() {
        let (calls, mut counted) = (Calls::default(), Counted::default());
        let first = calls.begin(&Some(BTreeSet::from([0, 1])));
        let second = calls.begin(&Some(BTreeSet::from([0, 2])));
        for call in [second, first] {
            assert_eq!(counted.count(call.number()), Some(vec![]));
        }
    }
}
