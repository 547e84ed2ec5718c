//! When to try again, and how long to wait first.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, ErrorKind, Result};

/// Pauses between tries, each twice as long as the last, up to a limit.
#[derive(Debug, Clone)]
pub(crate) struct Retry {
    next: Duration,
    longest: Duration,
}

impl Retry {
    /// For a peer that is starting or restarting. A job's start waits for it, so it is asked often.
    pub(crate) const SOON: Self = Self::new(Duration::from_millis(10), Duration::from_millis(100));

    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.longest);
        pause
    }

    pub(crate) async fn pause(&mut self) {
        sleep(self.next_pause()).await;
    }

    /// Pauses after a try that failed. Returns `error` instead if it [lasts](is_lasting), or if
    /// `deadline` has passed.
    pub(crate) async fn after(&mut self, error: Error, deadline: Instant) -> Result<()> {
        if is_lasting(&error) || Instant::now() >= deadline {
            return Err(error);
        }
        self.pause().await;
        Ok(())
    }
}

/// Whether the peer has judged a request, and would judge it the same again.
pub(crate) fn is_lasting(error: &Error) -> bool {
    use ErrorKind::{
        AlreadyExists, Authentication, InvalidInput, PermissionDenied, Protocol, Refused, TooLarge,
    };
    matches!(
        error.kind(),
        AlreadyExists
            | Authentication
            | InvalidInput
            | PermissionDenied
            | Protocol
            | Refused
            | TooLarge
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_passing_error_is_tried_again_until_the_deadline_and_a_lasting_one_never() {
        let mut retry = Retry::SOON;
        let start = Instant::now();
        let deadline = start + Duration::from_millis(300);
        let mut tries = Vec::new();
        while retry.after(Error::new(ErrorKind::PeerLost, ""), deadline).await.is_ok() {
            tries.push(start.elapsed().as_millis());
        }
        assert_eq!(tries, [10, 30, 70, 150, 250, 350]);
        let far = deadline + Duration::from_secs(60);
        assert!(retry.after(Error::new(ErrorKind::Refused, ""), far).await.is_err());
    }
}
