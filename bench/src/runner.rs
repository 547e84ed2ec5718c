//! Runs a case: every entry in turn, several times, each in two fresh processes.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use crate::case::{Case, Entry};
use crate::network::Network;
use crate::peers;
use crate::worker::{ClientReport, Job};

/// What a run may take beyond its workload's minimum time. The longest needs half of it.
const GRACE: Duration = Duration::from_secs(60);

/// Makes glibc keep freed memory, for every contender. Otherwise each large buffer is mapped
/// afresh, and page faults cut tonic to a quarter of its best.
pub const ALLOCATOR: &str =
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.arena_max=1";

/// An entry's outcome in every repeat, or its first failure.
pub struct Row<'a> {
    pub entry: &'a Entry,
    pub outcomes: Result<Vec<Outcome>>,
}

/// What one run measured.
pub struct Outcome {
    pub client: ClientReport,
    pub server_peak_memory: u64,
    /// The share of packets that an emulated link's queue dropped.
    pub dropped: Option<f64>,
}

pub async fn run(case: &Case, repeats: usize) -> Vec<Row<'_>> {
    let mut rows: Vec<_> =
        case.entries.iter().map(|entry| Row { entry, outcomes: Ok(Vec::new()) }).collect();
    // Interleaved, so that a spell of noise falls on all the contenders alike.
    for _ in 0..repeats {
        for group in rows.chunk_by_mut(|_, next| next.entry.joins) {
            if group.iter().any(|row| row.outcomes.is_err()) {
                continue;
            }
            match run_together(case, group).await {
                Ok(outcomes) => group
                    .iter_mut()
                    .flat_map(|row| &mut row.outcomes)
                    .zip(outcomes)
                    .for_each(|(all, one)| all.push(one)),
                Err(error) => group[0].outcomes = Err(error),
            }
        }
    }
    rows
}

async fn run_together(case: &Case, rows: &[Row<'_>]) -> Result<Vec<Outcome>> {
    let (network, limit) = ((case.network)()?, rows[0].entry.workload.min_time + GRACE);
    let runs = try_join_all(rows.iter().map(|row| run_once(case, row.entry, &network)));
    let outcomes =
        timeout(limit, runs).await.map_err(|_| anyhow!("did not finish in {limit:?}"))??;
    let dropped = network.finish()?;
    Ok(outcomes.into_iter().map(|outcome| Outcome { dropped, ..outcome }).collect())
}

async fn run_once(case: &Case, entry: &Entry, network: &Network) -> Result<Outcome> {
    let scratch = tempfile::tempdir()?;
    let mut job = Job {
        contender: peers::find(entry.contender)?.name.into(),
        workload: entry.workload,
        flavor: entry.flavor.unwrap_or(case.flavor),
        address: network.listen,
        mtu: network.mtu,
        scratch: scratch.path().into(),
    };
    let program = entry.program.clone().map_or_else(std::env::current_exe, Ok)?;
    let mut server = Worker::spawn(&network.server_prefix, &program, "server", &job)?;
    job.address = server.answer().await?;
    let mut client = Worker::spawn(&network.client_prefix, &program, "client", &job)?;
    let report = client.answer().await?;
    client.stop().await?;
    server.stop().await?;
    Ok(Outcome { client: report, server_peak_memory: server.answer().await?, dropped: None })
}

/// This program, run again as one side. Dropping it kills the process.
struct Worker {
    role: &'static str,
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn spawn(prefix: &[String], program: &Path, role: &'static str, job: &Job) -> Result<Self> {
        let mut words: Vec<OsString> = prefix.iter().map(OsString::from).collect();
        words.push(program.into());
        let mut child = Command::new(&words[0])
            .args(&words[1..])
            .args([role, &serde_json::to_string(job)?])
            .env("GLIBC_TUNABLES", ALLOCATOR)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {:?}", words[0]))?;
        let stdout = child.stdout.take().expect("standard output is piped");
        Ok(Self { role, child, lines: BufReader::new(stdout).lines() })
    }

    async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let Some(line) = self.lines.next_line().await? else {
            bail!("the {} ended without an answer ({})", self.role, self.child.wait().await?);
        };
        serde_json::from_str(&line).with_context(|| format!("the {} printed {line:?}", self.role))
    }

    /// Waits for the exit, so that freeing this process's memory does not slow the next run.
    async fn stop(&mut self) -> Result<()> {
        drop(self.child.stdin.take());
        match self.child.wait().await? {
            status if status.success() => Ok(()),
            status => bail!("the {} failed ({status})", self.role),
        }
    }
}
