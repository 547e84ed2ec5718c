//! One fault schedule: programs that use the library while the network and their hosts misbehave.
//!
//! Everything follows from the seed, so a schedule that fails can be run again exactly. An even
//! seed is *mild*: it has only faults that no connection should die of, and so no operation may
//! fail. An odd seed is *harsh*: operations may fail, but what they report must be true.

mod faults;
mod flow;
mod groups;
mod kv;
mod pipes;
mod queue;
mod rpc;
mod world;

use std::{
    sync::mpsc::{RecvTimeoutError, channel},
    time::Duration,
};

use tokio::{
    runtime::{Builder, Handle},
    time::{sleep, timeout},
};
use world::World;

/// A schedule lasts a few simulated minutes. One that lasts this long has hung.
const HUNG: Duration = Duration::from_secs(3 * 3600);

/// Real time, of which a schedule takes a fraction of a second. A task that spins without
/// yielding stops the simulated clock, so only a real one can tell.
const SPINNING: Duration = Duration::from_secs(300);

/// What the programs of a schedule use.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Subject {
    Pipes,
    Queue,
    Rpc,
    Kv,
    Groups,
}

/// What two runs of one schedule have in common.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Trace {
    /// How many packets were sent, and a hash of their times, addresses and sizes.
    pub(crate) packets: u64,
    digest: u64,
    /// How many operations succeeded, and how many failed as they were allowed to.
    pub(crate) successes: u64,
    pub(crate) failures: u64,
}

/// Runs one schedule, and if `replay` runs it again to see that it goes the same way. An error
/// names the schedule, and a check that failed has printed why.
pub(crate) fn run(subject: Subject, seed: u64, replay: bool) -> Result<Trace, String> {
    let trace = run_once(subject, seed)?;
    if replay && run_once(subject, seed)? != trace {
        return Err(format!("{subject:?} with seed {seed} does not replay"));
    }
    Ok(trace)
}

fn run_once(subject: Subject, seed: u64) -> Result<Trace, String> {
    let (finished, outcome) = channel();
    let thread = std::thread::Builder::new().name(format!("{subject:?} with seed {seed}"));
    let started = thread.spawn(move || {
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build();
        let _ = finished.send(runtime.unwrap().block_on(play(subject, seed)));
    });
    started.map_err(|error| error.to_string())?;
    outcome.recv_timeout(SPINNING).map_err(|error| match error {
        RecvTimeoutError::Timeout => format!("{subject:?} with seed {seed} spins"),
        RecvTimeoutError::Disconnected => format!("{subject:?} with seed {seed} failed a check"),
    })
}

async fn play(subject: Subject, seed: u64) -> Trace {
    let world = World::new(seed);
    let programs = async {
        match subject {
            Subject::Pipes => pipes::play(&world).await,
            Subject::Queue => queue::play(&world).await,
            Subject::Rpc => rpc::play(&world).await,
            Subject::Kv => kv::play(&world).await,
            Subject::Groups => groups::play(&world).await,
        }
    };
    let played = timeout(HUNG, async { tokio::join!(biased; programs, faults::play(&world)) });
    played.await.expect("an operation has hung");

    // Endpoints that were dropped are shutting down in the background. A member that was dropped
    // first waits for the others to let it leave, for up to twelve liveness timeouts.
    sleep(Duration::from_secs(if matches!(subject, Subject::Groups) { 300 } else { 60 })).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0, "tasks are left");
    assert_eq!(world.network.sockets(), [], "sockets are left");
    assert_eq!(world.tensors_alive(), 0, "tensors that were sent are still held");

    // A connection looks at the clock a few times in each turn, and a turn needs a cause.
    let counts = world.network.counts();
    assert!(
        counts.clock_reads < 2000 + 25 * (counts.offered + counts.unsent),
        "a task has spun: {counts:?}"
    );
    let (successes, failures) = world.outcomes();
    assert!(successes > 0 || world.harsh, "nothing was tried");
    Trace { packets: counts.offered, digest: world.network.digest(), successes, failures }
}
