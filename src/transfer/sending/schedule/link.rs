//! How much one receiver may have asked of another.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

/// The bytes that may be asked for at first, at the least, and at the most.
const FIRST_WINDOW: usize = 2 << 20;
const LEAST_WINDOW: usize = 512 << 10;
const MOST_WINDOW: usize = 24 << 20;

/// The window grows while a block takes less than twice the shortest time seen, plus this. Blocks
/// that would only wait in a queue are better left for another link to take.
const QUEUE: Duration = Duration::from_millis(250);

/// How long a link gets no orders after the sender has had to take a block over from it.
const REST: Duration = Duration::from_secs(5);

/// The pace of a link is that of its last so many blocks.
const PACE_BLOCKS: usize = 8;

#[derive(Debug)]
pub(super) struct Link {
    /// False while it is being dialled.
    pub(super) is_up: bool,
    /// Each block that is asked for, with its size and the time of that.
    asked: BTreeMap<u32, (usize, Instant)>,
    bytes: usize,
    window: usize,
    shortest: Duration,
    arrivals: VecDeque<Instant>,
    rests_until: Option<Instant>,
}

impl Link {
    pub(super) fn new() -> Self {
        Self {
            is_up: false,
            asked: BTreeMap::new(),
            bytes: 0,
            window: FIRST_WINDOW,
            shortest: Duration::MAX,
            arrivals: VecDeque::new(),
            rests_until: None,
        }
    }

    pub(super) fn is_resting(&self, now: Instant) -> bool {
        self.rests_until.is_some_and(|end| now < end)
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.is_up && self.bytes < self.window && !self.is_resting(now)
    }

    pub(super) fn ask(&mut self, block: u32, len: usize, now: Instant) {
        self.asked.insert(block, (len, now));
        self.bytes += len;
    }

    /// The receiver has `block`. Returns whether it was asked for here.
    pub(super) fn on_arrival(&mut self, block: u32, now: Instant) -> bool {
        let was_busy = self.bytes >= self.window / 2;
        let Some((len, asked)) = self.forget(block) else { return false };
        self.arrivals.push_front(now);
        self.arrivals.truncate(PACE_BLOCKS);
        let taken = now - asked;
        self.shortest = self.shortest.min(taken);
        if taken > self.shortest * 2 + QUEUE {
            self.window = self.window.saturating_sub(len / 2).max(LEAST_WINDOW);
        } else if was_busy {
            self.window = (self.window + len).min(MOST_WINDOW);
        }
        true
    }

    pub(super) fn forget(&mut self, block: u32) -> Option<(usize, Instant)> {
        self.asked.remove(&block).inspect(|(len, _)| self.bytes -= len)
    }

    /// Gives up a block if one was asked for longer than `patience` ago, unless the link is on course to
    /// bring all within as long again. It is the last in line, which is the least likely to come twice.
    pub(super) fn take_overdue(&mut self, patience: Duration, now: Instant) -> Option<u32> {
        if let Some(&oldest) = self.arrivals.back()
            && let Some(&newest) = self.arrivals.front()
            && now - newest < patience / 2
            && (now - oldest) * (self.asked.len() as u32) < patience * self.arrivals.len() as u32
        {
            return None;
        }
        self.asked.values().find(|(_, asked)| now - *asked > patience)?;
        let (&block, _) = self.asked.iter().max_by_key(|(_, (_, asked))| asked)?;
        self.forget(block);
        self.window = LEAST_WINDOW;
        self.rests_until = Some(now + REST);
        Some(block)
    }

    pub(super) fn into_asked(self) -> impl Iterator<Item = u32> {
        self.asked.into_keys()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_block_is_taken_over_only_from_a_link_that_has_stalled_or_is_far_behind() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        for (asked, now, taken) in [(20, 2100, None), (20, 2600, Some(19)), (100, 2100, Some(99))] {
            let mut link = Link::new();
            (0..asked).for_each(|block| link.ask(block, 1, start));
            assert!((0..10).all(|block| link.on_arrival(block, at(1550 + 50 * u64::from(block)))));
            assert_eq!(link.take_overdue(Duration::from_secs(1), at(now)), taken);
        }
    }
}
