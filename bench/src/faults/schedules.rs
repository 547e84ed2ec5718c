//! Runs any number of the tests' seeded fault schedules.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};

use super::schedule::{self, Subject};

const SUBJECTS: [Subject; 4] = [Subject::Pipes, Subject::Queue, Subject::Rpc, Subject::Kv];

/// One seed in this many is run twice, to see that it replays. It is odd, so that both mild and
/// harsh schedules are.
const REPLAY_EVERY: u64 = 11;

#[derive(clap::Args)]
pub struct Options {
    /// How many schedules to run, split evenly over pipes, the queue, RPC and the KV store
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    count: u64,
    /// The first seed of each
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run those of the KV store alone
    #[arg(long)]
    kv: bool,
    /// Run those of groups instead
    #[arg(long, conflicts_with = "kv")]
    groups: bool,
}

#[derive(Default)]
struct Totals {
    packets: u64,
    successes: u64,
    failures: u64,
    faults: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let subjects = match options {
        Options { kv: true, .. } => &[Subject::Kv][..],
        Options { groups: true, .. } => &[Subject::Groups],
        _ => &SUBJECTS,
    };
    let next = AtomicU64::new(0);
    let totals = Mutex::new(Totals::default());
    let work = || {
        while let number = next.fetch_add(1, Relaxed)
            && number < options.count
        {
            let seed = options.seed + number / subjects.len() as u64;
            let replay = seed.is_multiple_of(REPLAY_EVERY);
            let outcome = schedule::run(subjects[number as usize % subjects.len()], seed, replay);
            let mut totals = totals.lock().expect("no thread panics with it");
            match outcome {
                Ok(trace) => {
                    totals.packets += trace.packets;
                    totals.successes += trace.successes;
                    totals.failures += trace.failures;
                }
                Err(fault) => totals.faults.push(fault),
            }
        }
    };
    let threads = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Totals { packets, successes, failures, faults } = totals.into_inner()?;
    let count = options.count;
    println!("{count} schedules sent {packets} packets.");
    println!("{successes} operations succeeded, and {failures} failed as a harsh schedule allows.");
    ensure!(faults.is_empty(), "{} were not clean:\n{}", faults.len(), faults.join("\n"));
    println!("All were clean.");
    Ok(())
}
