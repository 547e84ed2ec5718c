//! Counts calls for the metrics, at either end.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    ErrorKind,
    telemetry::{InFlight, Series, catalog::*, label_of},
};

/// The label of a call whose method the server does not have, or has not read.
pub(super) const UNKNOWN_METHOD: &str = "unknown";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    Server,
}

/// How a call has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Ok,
    /// The handler returned its own error.
    Error,
    Cancelled,
    Failed(ErrorKind),
}

/// The series of one method.
#[derive(Debug)]
pub(super) struct MethodMeter {
    side: Side,
    service: String,
    method: String,
    succeeded: Series,
    time: Series,
    in_flight: Series,
}

/// One call. It is counted when this is dropped, as cancelled unless it has another outcome.
#[derive(Debug)]
pub(super) struct CallMeter {
    method: Arc<MethodMeter>,
    began: Instant,
    outcome: Outcome,
    _in_flight: InFlight,
}

impl MethodMeter {
    pub(super) fn new(side: Side, service: &str, method: &str) -> Arc<Self> {
        let labels = [("service", service), ("method", method)];
        let (time, in_flight) = match side {
            Side::Client => (&CLIENT_CALL_TIME, &CLIENT_IN_FLIGHT),
            Side::Server => (&SERVER_CALL_TIME, &SERVER_IN_FLIGHT),
        };
        Arc::new(Self {
            side,
            service: service.to_owned(),
            method: method.to_owned(),
            succeeded: calls(side, service, method, "ok"),
            time: time.with(&labels),
            in_flight: in_flight.with(&labels),
        })
    }

    pub(super) fn start(self: &Arc<Self>, began: Instant) -> CallMeter {
        let _in_flight = self.in_flight.in_flight();
        CallMeter { method: self.clone(), began, outcome: Outcome::Cancelled, _in_flight }
    }

    /// Counts a call without timing it, as for one that is refused at once.
    pub(super) fn count(&self, outcome: Outcome) {
        let label = match outcome {
            Outcome::Ok => return self.succeeded.add(1),
            Outcome::Error => "error",
            Outcome::Cancelled => "cancelled",
            Outcome::Failed(kind) => label_of(kind),
        };
        calls(self.side, &self.service, &self.method, label).add(1);
    }

    pub(super) fn count_retry(&self) {
        CLIENT_RETRIES.with(&[("service", &self.service), ("method", &self.method)]).add(1);
    }
}

fn calls(side: Side, service: &str, method: &str, outcome: &str) -> Series {
    let metric = if side == Side::Client { &CLIENT_CALLS } else { &SERVER_CALLS };
    metric.with(&[("service", service), ("method", method), ("outcome", outcome)])
}

impl CallMeter {
    pub(super) fn end(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for CallMeter {
    fn drop(&mut self) {
        self.method.count(self.outcome);
        self.method.time.observe(self.began.elapsed());
    }
}
