//! The two processes of a run.
//!
//! Each gets its job as an argument and answers in lines of JSON: the server with its address and
//! later its peak memory, the client with its timings. Each stops when its standard input closes,
//! so neither outlives the harness, whatever prefix it runs behind.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::workload::Workload;
use crate::{helper, peers};

/// All that one process needs to know.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub contender: String,
    pub workload: Workload,
    pub flavor: Flavor,
    /// Where the server listens, or where the client finds it.
    pub address: SocketAddr,
    pub mtu: u16,
    /// A private directory, where the server leaves throwaway credentials for the client.
    pub scratch: PathBuf,
}

/// Which of tokio's runtimes both processes use.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Flavor {
    CurrentThread,
    MultiThread,
}

/// The client's answer.
#[derive(Serialize, Deserialize)]
pub struct ClientReport {
    pub rounds: Vec<Duration>,
    pub peak_memory: u64,
}

pub fn server(job: Job) -> Result<()> {
    let serve = peers::find(&job.contender)?.serve;
    drive(job.flavor, serve(job))?;
    answer(&peak_memory()?)
}

pub fn client(job: Job) -> Result<()> {
    let measure = peers::find(&job.contender)?.measure;
    let rounds = drive(job.flavor, measure(job))?.context("the harness has gone")?;
    answer(&ClientReport { rounds, peak_memory: peak_memory()? })
}

/// Tells the harness that the server is ready, credentials included.
pub fn announce(address: SocketAddr) -> Result<()> {
    answer(&address)
}

fn answer(value: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(value)?);
    Ok(())
}

/// Runs `work` to its end, or returns `None` once standard input closes.
fn drive<T: Send + 'static>(
    flavor: Flavor,
    work: BoxFuture<'static, Result<T>>,
) -> Result<Option<T>> {
    let (open, closed) = oneshot::channel::<()>();
    helper::when_parent_goes(|| drop(open));
    let mut builder = match flavor {
        Flavor::CurrentThread => Builder::new_current_thread(),
        Flavor::MultiThread => Builder::new_multi_thread(),
    };
    builder.enable_all().build()?.block_on(async {
        // Spawned, because the thread in `block_on` is not a worker of the multi-thread runtime,
        // and every wake-up would have to cross threads.
        tokio::select! {
            result = tokio::spawn(work) => result?.map(Some),
            _ = closed => Ok(None),
        }
    })
}

/// The most bytes that this process has had resident.
fn peak_memory() -> Result<u64> {
    helper::memory(std::process::id(), "status", "VmHWM")
}
