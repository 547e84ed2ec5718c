//! What metrics and the client of replicas cost small calls.
//!
//! The peer is a plain client of each server, taken in turn, with no metrics at either end.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use tensorduct::Endpoint;
use tensorduct::rpc::{Client, Replicas};
use tokio::process::Command;

use super::files::{self, Files};
use super::replica::{ANY_PORT, Replica, Work};
use crate::report::{Verdict, at_least, median};

const WARM_UP: Duration = Duration::from_millis(300);
const TIMED: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    folder: PathBuf,
    callers: usize,
    addresses: Vec<String>,
    /// Use the client of replicas, with metrics
    #[arg(long)]
    with_metrics: bool,
}

pub async fn run(repeats: usize) -> Result<Vec<Verdict>> {
    let files = Files::with_key()?;
    let mut verdicts = Vec::new();
    for (servers, callers) in [(1, 1), (1, 64), (3, 1), (3, 64)] {
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..repeats {
            for (flag, rates) in ["", "--with-metrics"].into_iter().zip(&mut rates) {
                rates.push(measure(&files, servers, callers, flag).await?);
            }
        }
        let [plain, ours] = rates.map(|rates| median(rates).unwrap_or(f64::NAN));
        let case = format!("{servers} servers, {callers} callers");
        println!("{case}: {ours:.0} calls/s, and {plain:.0} with plain clients and no metrics");
        verdicts.push(at_least(&case, "replicas and metrics ÷ plain", ours / plain, 0.9));
    }
    Ok(verdicts)
}

async fn measure(files: &Files, servers: usize, callers: usize, flag: &str) -> Result<f64> {
    let replicas =
        try_join_all((0..servers).map(|_| Replica::start(files, ANY_PORT, flag))).await?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("small-calls").arg(files.folder()).arg(callers.to_string());
    command.args(replicas.iter().map(|replica| &replica.address)).args(flag.split_whitespace());
    let output = String::from_utf8(command.kill_on_drop(true).output().await?.stdout)?;
    output.trim().parse().context("the client failed")
}

/// The client's process, since a process that has installed a recorder cannot be rid of it.
#[tokio::main(flavor = "current_thread")]
pub async fn call(options: &Options) -> Result<()> {
    let endpoint = Endpoint::new(files::read(&options.folder)?)?;
    let clients = if options.with_metrics {
        tensorduct::serve_metrics(ANY_PORT)?;
        vec![Client::for_replicas(&Replicas::new(&endpoint, &options.addresses)?)]
    } else {
        options.addresses.iter().map(|to| Client::new(&endpoint, to)).collect::<Result<_, _>>()?
    };
    let start = Instant::now() + WARM_UP;
    let caller = |first: usize| {
        let clients = clients.clone();
        tokio::spawn(async move {
            let mut count = 0;
            for client in clients.iter().cycle().skip(first) {
                client.call(Work::<true>::small()).await?;
                match Instant::now().checked_duration_since(start) {
                    Some(elapsed) if elapsed >= TIMED => break,
                    Some(_) => count += 1,
                    None => {}
                }
            }
            anyhow::Ok(count)
        })
    };
    let counts = try_join_all((0..options.callers).map(caller)).await?;
    println!("{}", f64::from(counts.into_iter().sum::<Result<u32>>()?) / TIMED.as_secs_f64());
    Ok(())
}
