//! What callers see when replicas are lost, restarted, slow, or given new credentials.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::join_all;
use rustix::process::Signal;
use tensorduct::Endpoint;
use tensorduct::rpc::{Client, Replicas};
use tokio::time::sleep;

use super::files::{self, Files, certificate_rotation, key_rotation};
use super::replica::{Replica, Work};
use crate::report::{Verdict, at_most};

/// Each case runs with one caller, and with many. Each makes one call at a time.
const CALLERS: [usize; 2] = [1, 64];

const USUAL: &str = "--millis 2";

/// How long the load runs before the first fault.
const WARM_UP: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Tally {
    failed: u32,
    slowest: Duration,
    /// How many calls each replica took, by its process id.
    taken: HashMap<u32, u32>,
}

/// Keeps `callers` busy until `events` have happened, and adds what they saw to `tally`.
async fn under_load<const IDEMPOTENT: bool>(
    files: &Files,
    addresses: &[String],
    callers: usize,
    tally: &mut Tally,
    events: impl Future<Output = Result<()>>,
) -> Result<()> {
    let endpoint = Endpoint::new(files::read(files.folder())?)?;
    let client = Client::for_replicas(&Replicas::new(&endpoint, addresses)?);
    client.call(Work::<IDEMPOTENT>::small()).await?;
    let is_over = Cell::new(false);
    let tally = std::cell::RefCell::new(tally);
    let caller = async |_| {
        while !is_over.get() {
            let began = Instant::now();
            let result = client.call(Work::<IDEMPOTENT>::small()).await;
            let mut tally = tally.borrow_mut();
            tally.slowest = tally.slowest.max(began.elapsed());
            match result {
                Ok((_, taker)) => *tally.taken.entry(taker).or_default() += 1,
                Err(error) => {
                    eprintln!("{error}");
                    tally.failed += 1;
                }
            }
        }
    };
    let events = async {
        sleep(WARM_UP).await;
        let result = events.await;
        is_over.set(true);
        result
    };
    tokio::join!(join_all((0..callers).map(caller)), events).1
}

fn addresses(replicas: &[Replica]) -> Vec<String> {
    replicas.iter().map(|replica| replica.address.clone()).collect()
}

fn verdicts(case: &str, tally: &Tally, most_millis: f64) -> [Verdict; 2] {
    println!("{case}: {} calls", tally.taken.values().sum::<u32>());
    [
        at_most(case, "failed calls", tally.failed.into(), 0.0),
        at_most(case, "the slowest call, ms", tally.slowest.as_secs_f64() * 1e3, most_millis),
    ]
}

pub async fn lost(repeats: usize) -> Result<Vec<Verdict>> {
    let files = Files::with_key()?;
    let mut all = Vec::new();
    for callers in CALLERS {
        let mut tally = Tally::default();
        for _ in 0..repeats {
            let replicas = Replica::start_three(&files, [USUAL; 3]).await?;
            let faults = async {
                replicas[0].signal(Signal::STOP)?;
                replicas[1].signal(Signal::KILL)?;
                sleep(Duration::from_secs(3)).await;
                Ok(())
            };
            under_load::<true>(&files, &addresses(&replicas), callers, &mut tally, faults).await?;
        }
        all.extend(verdicts(&format!("frozen and killed, {callers} callers"), &tally, 2000.0));
    }
    Ok(all)
}

/// Each replica is stopped as soon as the one before it listens again.
pub async fn restart(repeats: usize) -> Result<Vec<Verdict>> {
    let files = Files::with_key()?;
    let mut all = Vec::new();
    for callers in CALLERS {
        let mut tally = Tally::default();
        let mut replicas = Replica::start_three(&files, [USUAL; 3]).await?;
        let addresses = addresses(&replicas);
        let restarts = async {
            for _ in 0..repeats {
                for replica in &mut replicas {
                    replica.stop().await?;
                    *replica = Replica::start(&files, &replica.address, USUAL).await?;
                }
                sleep(WARM_UP).await;
            }
            Ok(())
        };
        under_load::<false>(&files, &addresses, callers, &mut tally, restarts).await?;
        all.extend(verdicts(&format!("rolling restart, {callers} callers"), &tally, 250.0));
    }
    Ok(all)
}

pub async fn rotation() -> Result<Vec<Verdict>> {
    let mut all = Vec::new();
    for (case, steps) in
        [("new key", key_rotation()?), ("new certificates and CA", certificate_rotation()?)]
    {
        let files = Files::new(&steps[0])?;
        let old = files::read(files.folder())?.without_following_files();
        let replicas = Replica::start_three(&files, [USUAL; 3]).await?;
        let mut tally = Tally::default();
        let rotate = async {
            for step in &steps[1..] {
                files.write(step)?;
                sleep(Duration::from_secs(10)).await;
            }
            for replica in &replicas {
                let stale = Endpoint::new(old.clone())?.ping(&replica.address).await;
                ensure!(stale.is_err(), "a replica still has the old credentials");
            }
            Ok(())
        };
        under_load::<false>(&files, &addresses(&replicas), CALLERS[1], &mut tally, rotate).await?;
        all.extend(verdicts(case, &tally, 250.0));
    }
    Ok(all)
}

pub async fn slow() -> Result<Vec<Verdict>> {
    let files = Files::with_key()?;
    let replicas =
        Replica::start_three(&files, ["--millis 100", "--millis 10", "--millis 10"]).await?;
    let mut all = Vec::new();
    for callers in CALLERS {
        let mut tally = Tally::default();
        let wait = async {
            sleep(Duration::from_secs(10)).await;
            Ok(())
        };
        under_load::<false>(&files, &addresses(&replicas), callers, &mut tally, wait).await?;
        let slow = tally.taken.get(&replicas[0].id).copied().unwrap_or(0);
        let share = f64::from(slow) / f64::from(tally.taken.values().sum::<u32>());
        let case = format!("one ten times as slow, {callers} callers");
        all.push(at_most(&case, "its share of the calls, %", share * 100.0, 15.0));
    }
    Ok(all)
}
