//! How a process of the soak reports, and holds its waits to their deadlines.

use std::pin::pin;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorduct::ErrorKind;
use tensorduct::kv::{self, Outcome};
use tokio::time::timeout;

pub const LONGEST_FAULT: Duration = Duration::from_secs(5);

/// The connect, liveness and call timeouts: shorter than the longer faults, and longer than the rest.
pub const LIMIT: Duration = Duration::from_secs(2);

/// What a wait may take beyond its deadline, on a busy machine.
const SLACK: Duration = Duration::from_millis(1500);

pub const TICK: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub enum Report {
    Add {
        server: u32,
        life: u32,
        cell: usize,
        applied: bool,
    },
    Waited {
        what: String,
        ok: bool,
    },
    /// Resident KiB, tasks and descriptors.
    Gauges([u64; 3]),
    /// An error that the schedule may excuse.
    Failed(String),
    Fault(String),
}

/// Reports how `work` ended, and a fault if it outlasts `deadline`. Time is counted in ticks, so
/// that a freeze of this process is left out.
pub async fn wait<T, E: Failure>(
    what: &str,
    deadline: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let (mut work, mut waited) = (pin!(work), Duration::ZERO);
    loop {
        if let Ok(result) = timeout(TICK, &mut work).await {
            say(&Report::Waited { what: what.into(), ok: result.is_ok() });
            result
                .as_ref()
                .err()
                .into_iter()
                .flat_map(E::errors)
                .for_each(|error| check(what, error));
            return result;
        }
        waited += TICK;
        if waited == deadline + SLACK {
            say(&Report::Fault(format!("a {what} outlasted its {deadline:?}")));
        }
    }
}

/// What a wait can fail with.
pub trait Failure {
    fn errors(&self) -> Vec<&tensorduct::Error>;
}

impl Failure for tensorduct::Error {
    fn errors(&self) -> Vec<&Self> {
        vec![self]
    }
}

impl Failure for Option<tensorduct::Error> {
    fn errors(&self) -> Vec<&tensorduct::Error> {
        self.iter().collect()
    }
}

impl Failure for kv::PushError {
    fn errors(&self) -> Vec<&tensorduct::Error> {
        let errors = self.shards().iter().filter_map(|(_, outcome)| match outcome {
            Outcome::NotApplied(error) | Outcome::Unknown(error) => Some(error),
            _ => None,
        });
        errors.collect()
    }
}

/// Some kinds of error no fault of the schedule's can excuse.
fn check(what: &str, error: &tensorduct::Error) {
    say(&Report::Failed(format!("{what}: {error}")));
    if matches!(
        error.kind(),
        ErrorKind::Protocol | ErrorKind::InvalidInput | ErrorKind::Authentication
    ) {
        say(&Report::Fault(error.to_string()));
    }
}

pub fn say(report: &Report) {
    println!("{}", serde_json::to_string(report).expect("a report is plain data"));
}
