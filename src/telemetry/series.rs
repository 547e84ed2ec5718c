//! A metric, and one series of it: the metric with a value for each of its labels.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use metrics::{Gauge, Key, Label, Metadata, Recorder};

use crate::ErrorKind;

static SOURCE: Metadata<'static> = Metadata::new("tensorduct", metrics::Level::INFO, None);

/// The process whose thread empties the recorder's histograms, or 0 if that is not our job.
static SERVED_BY: AtomicU32 = AtomicU32::new(0);

/// Set in a forked child of that process, where the recorder would only grow.
static STOPPED: AtomicBool = AtomicBool::new(false);

#[derive(Debug)]
pub(crate) struct Metric {
    pub(super) kind: Kind,
    pub(super) name: &'static str,
    pub(super) help: &'static str,
}

#[derive(Debug)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

/// Making one allocates, so a busy path keeps its own.
#[derive(Debug, Clone)]
pub(crate) struct Series(Key);

/// Adds one to a gauge until it is dropped.
#[derive(Debug)]
pub(crate) struct InFlight(Option<Gauge>);

impl Metric {
    /// No value of a label may come from a peer, who could then grow the recorder without limit.
    pub(crate) fn with(&self, labels: &[(&'static str, &str)]) -> Series {
        let labels = labels.iter().map(|&(name, value)| Label::new(name, value.to_owned()));
        Series(Key::from_parts(self.name, labels.collect::<Vec<_>>()))
    }

    pub(super) fn describe(&self) {
        let (name, help) = (self.name.into(), self.help.into());
        with_recorder(|recorder| match self.kind {
            Kind::Counter => recorder.describe_counter(name, None, help),
            Kind::Gauge => recorder.describe_gauge(name, None, help),
            Kind::Histogram => recorder.describe_histogram(name, None, help),
        });
    }
}

impl Series {
    /// Adds to a counter.
    pub(crate) fn add(&self, count: u64) {
        with_recorder(|recorder| recorder.register_counter(&self.0, &SOURCE).increment(count));
    }

    /// Sets a gauge.
    pub(crate) fn set(&self, value: f64) {
        with_recorder(|recorder| recorder.register_gauge(&self.0, &SOURCE).set(value));
    }

    /// Adds a sample to a histogram.
    pub(crate) fn observe(&self, time: Duration) {
        with_recorder(|recorder| recorder.register_histogram(&self.0, &SOURCE).record(time));
    }

    pub(crate) fn in_flight(&self) -> InFlight {
        let gauge = with_recorder(|recorder| recorder.register_gauge(&self.0, &SOURCE));
        InFlight(gauge.inspect(|gauge| gauge.increment(1.0)))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(gauge) = &self.0 {
            gauge.decrement(1.0);
        }
    }
}

/// The value of a label that says how something failed.
pub(crate) fn label_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::InvalidInput => "invalid_input",
        ErrorKind::TooLarge => "too_large",
        ErrorKind::NotFound => "not_found",
        ErrorKind::AlreadyExists => "already_exists",
        ErrorKind::OutOfMemory => "out_of_memory",
        ErrorKind::Io => "io",
        ErrorKind::AddressInUse => "address_in_use",
        ErrorKind::AddressNotLocal => "address_not_local",
        ErrorKind::Authentication => "authentication",
        ErrorKind::Unreachable => "unreachable",
        ErrorKind::TimedOut => "timed_out",
        ErrorKind::PeerLost => "peer_lost",
        ErrorKind::Closed => "closed",
        ErrorKind::Aborted => "aborted",
        ErrorKind::Refused => "refused",
        ErrorKind::PermissionDenied => "permission_denied",
        ErrorKind::Overloaded => "overloaded",
        ErrorKind::Protocol => "protocol",
        ErrorKind::Evicted => "evicted",
    }
}

#[cfg(feature = "prometheus")]
pub(super) fn note_serving_process() {
    SERVED_BY.store(std::process::id(), Relaxed);
}

/// A forked child must make an endpoint before it can report anything, and that calls this.
pub(super) fn stop_if_forked() {
    if ![0, std::process::id()].contains(&SERVED_BY.load(Relaxed)) {
        STOPPED.store(true, Relaxed);
    }
}

fn with_recorder<T>(report: impl FnOnce(&dyn Recorder) -> T) -> Option<T> {
    (!STOPPED.load(Relaxed)).then(|| metrics::with_recorder(report))
}
