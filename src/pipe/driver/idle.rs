//! Deciding when a session that has no pipes should close.

use std::time::Duration;

use tokio::time::Instant;

/// How long a session has had no pipe, judged from a look at it now and then.
#[derive(Default)]
pub(super) struct IdleClock {
    /// When it was first seen with no open pipe, and how many it had ever had by then.
    since: Option<(Instant, u64)>,
}

impl IdleClock {
    /// `pipes_so_far` is how many pipes the session has ever had, or `None` if one is open now.
    pub(super) fn idle_for(&mut self, pipes_so_far: Option<u64>, now: Instant) -> Duration {
        match (self.since, pipes_so_far) {
            (Some((since, before)), Some(count)) if count == before => now - since,
            _ => {
                self.since = pipes_so_far.map(|count| (now, count));
                Duration::ZERO
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_that_came_and_went_between_two_looks_restarts_the_clock() {
        let (mut clock, start) = (IdleClock::default(), Instant::now());
        let looks =
            [(0, None, 0), (5, Some(1), 0), (10, Some(1), 5), (15, Some(2), 0), (25, Some(2), 10)];
        for (second, pipes, idle) in looks {
            assert_eq!(clock.idle_for(pipes, start + Duration::from_secs(second)).as_secs(), idle);
        }
    }
}
