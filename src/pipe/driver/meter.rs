//! Reports a session's traffic to the metrics.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    Error,
    pipe::session::Session,
    telemetry::{Portion, catalog::*, label_of},
};

/// It has no timer: a session takes a turn at least for each keep-alive, which is every 2 s.
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Meter {
    next_report: Instant,
    reported: [u64; 6],
    _open: Portion,
}

impl Meter {
    pub(super) fn new(is_client: bool) -> Self {
        let connections = if is_client { &CLIENT_CONNECTIONS } else { &SERVER_CONNECTIONS };
        let next_report = Instant::now() + REPORT_EVERY;
        Self { next_report, reported: [0; 6], _open: connections.portion(1) }
    }

    pub(super) fn report_if_due(&mut self, session: &Session) {
        let now = Instant::now();
        if now >= self.next_report {
            self.next_report = now + REPORT_EVERY;
            self.report(session);
        }
    }

    pub(super) fn report_end(&mut self, session: &Session, why: &Error) {
        self.report(session);
        CONNECTIONS_CLOSED.with(&[("reason", label_of(why.kind()))]).add(1);
    }

    fn report(&mut self, session: &Session) {
        let totals = session.with(|state| state.totals());
        let (network, shared) = (&[("path", "network")][..], &[("path", "shared_memory")][..]);
        let counts = [
            (&SENT_BYTES, network, totals.path.bytes_sent),
            (&SENT_BYTES, shared, totals.shared_bytes.sent),
            (&RECEIVED_BYTES, network, totals.path.bytes_received),
            (&RECEIVED_BYTES, shared, totals.shared_bytes.received),
            (&SENT_PACKETS, &[], totals.path.packets_sent),
            (&LOST_PACKETS, &[], totals.path.packets_lost),
        ];
        for ((metric, labels, count), reported) in counts.into_iter().zip(&mut self.reported) {
            metric.with(labels).add(count.saturating_sub(*reported));
            *reported = count.max(*reported);
        }
        ROUND_TRIP.with(&[]).observe(totals.path.rtt);
    }
}
