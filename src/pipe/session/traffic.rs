//! Telling a slow transfer from one that has stopped.

use std::{sync::Arc, time::Duration};

use super::shared::Session;

/// How many bytes some sessions have sent and received.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Traffic(u64);

impl Traffic {
    /// How long a transfer may go without moving.
    pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

    /// More than the keep-alives of 64 lanes in that time, and what 70 kbit/s carries in it.
    const LEAST: u64 = 256 << 10;

    pub(in crate::pipe) fn of(sessions: &[Arc<Session>]) -> Self {
        let totals = sessions.iter().map(|session| session.with(|state| state.totals()));
        Self(totals.map(|totals| totals.bytes_sent() + totals.bytes_received()).sum())
    }

    /// Whether data has moved since `earlier`, which may be of a session that has since ended.
    pub(crate) fn has_moved_since(self, earlier: Self) -> bool {
        self.0.checked_sub(earlier.0).unwrap_or(self.0) >= Self::LEAST
    }
}
