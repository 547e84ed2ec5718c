//! Collects the library's events for Python's `logging`.

use std::{
    fmt::{self, Write},
    sync::atomic::{AtomicI32, Ordering::Relaxed},
    time::{SystemTime, UNIX_EPOCH},
};

use pyo3::prelude::*;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
    subscriber::Interest,
};

use crate::{
    lock,
    mailbox::{Line, mailbox},
};

/// How many events may wait while Python is busy: a few megabytes.
const MAX_WAITING: usize = 16_384;

/// The least level that Python wants, in its own numbers.
static LEAST_LEVEL: AtomicI32 = AtomicI32::new(0);

/// Sets the least level of the events to keep. The first call starts collecting them.
#[pyfunction]
pub fn set_log_level(level: i32) {
    LEAST_LEVEL.store(level, Relaxed);
    if !tracing::dispatcher::has_been_set() {
        let _ = tracing::subscriber::set_global_default(Collector);
    }
}

/// The events that have come since the last call, and how many more there was no room for.
#[pyfunction]
pub fn take_log() -> (Vec<Line>, u64) {
    let log = std::mem::take(&mut *lock(&mailbox().log));
    (log.lines, log.dropped)
}

fn python_level(metadata: &Metadata<'_>) -> i32 {
    match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        _ => 10,
    }
}

/// Takes the library's events, and no spans.
struct Collector;

impl Subscriber for Collector {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        let is_wanted = metadata.is_event() && metadata.target().starts_with("tensorduct");
        if is_wanted { Interest::sometimes() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && python_level(metadata) >= LEAST_LEVEL.load(Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        let mut fields = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mailbox = mailbox();
        let mut log = lock(&mailbox.log);
        if log.lines.len() < MAX_WAITING {
            log.lines.push((python_level(event.metadata()), time.as_secs_f64(), message + &fields));
        } else {
            log.dropped += 1;
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
