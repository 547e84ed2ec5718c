//! What goes to standard error. A line that cannot be written there is dropped.

use std::{
    fmt::Display,
    io::{self, Write},
};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// How many lines may wait for a slow reader of the log: a few megabytes.
const QUEUED_LINES: usize = 16_384;

/// Starts the log: of everything if `verbose`, or else of the warnings that nobody would hear of
/// otherwise. Those are about changed credentials, and a KV server's own. Dropping the guard writes
/// the lines that are still queued.
pub(crate) fn start(verbose: bool, is_kv_server: bool) -> WorkerGuard {
    let mut targets = Targets::new().with_default(Level::DEBUG);
    if !verbose {
        targets = Targets::new()
            .with_target("tensorduct::credentials", Level::WARN)
            .with_targets(is_kv_server.then_some(("tensorduct::kv", Level::WARN)));
    }
    // A thread of its own does the writing, so that a reader who has stopped cannot stop a server.
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(io::stderr());
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    tracing_subscriber::registry().with(layer).with(targets).init();
    guard
}

/// Prints a line for people, apart from a command's output.
pub(crate) fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
