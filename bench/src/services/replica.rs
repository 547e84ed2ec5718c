//! One replica: its process, and the method that it serves.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tensorduct::rpc::{Method, Router};
use tensorduct::{Endpoint, Tensor};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::files::{self, Files};
use crate::helper;

pub const ANY_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args)]
pub struct Options {
    folder: PathBuf,
    address: String,
    /// How long each call takes
    #[arg(long, default_value_t = 0)]
    millis: u64,
    #[arg(long, default_value_t = 4096)]
    max_calls: usize,
    #[arg(long)]
    with_metrics: bool,
}

/// Takes the replica's time and `extra_millis`, and returns the tensor with the replica's process id.
#[derive(Serialize, Deserialize)]
pub struct Work<const IDEMPOTENT: bool> {
    pub tensor: Tensor,
    pub extra_millis: u64,
}

impl<const IDEMPOTENT: bool> Method for Work<IDEMPOTENT> {
    const NAME: &str = "work";
    const IDEMPOTENT: bool = IDEMPOTENT;
    type Reply = (Tensor, u32);
    type Error = String;
}

impl<const IDEMPOTENT: bool> Work<IDEMPOTENT> {
    /// A call with 64 bytes.
    pub fn small() -> Self {
        Self { tensor: vec![7u8; 64].into(), extra_millis: 0 }
    }
}

/// Killed when dropped.
pub struct Replica {
    process: Child,
    pub id: u32,
    pub address: String,
    metrics: Option<String>,
}

impl Replica {
    /// `flags` are those of [`Options`].
    pub async fn start(files: &Files, address: &str, flags: &str) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .arg("replica")
            .arg(files.folder())
            .arg(address)
            .args(flags.split_whitespace())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut line = String::new();
        BufReader::new(process.stdout.take().expect("it is piped")).read_line(&mut line).await?;
        let mut words = line.split_whitespace().map(str::to_owned);
        let address = words.next().context("a replica did not start")?;
        Ok(Self { id: process.id().expect("it runs"), process, address, metrics: words.next() })
    }

    pub async fn start_three(files: &Files, flags: [&str; 3]) -> Result<Vec<Self>> {
        futures::future::try_join_all(flags.map(|flags| Self::start(files, ANY_PORT, flags))).await
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_raw(self.id.try_into()?).expect("it is not 0"), signal)?)
    }

    /// Stops it as Kubernetes would.
    pub async fn stop(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        // Waiting would close its input, which ends it at once.
        let _input = self.process.stdin.take();
        ensure!(self.process.wait().await?.success(), "a replica did not stop cleanly");
        Ok(())
    }

    pub async fn metrics(&self) -> Result<String> {
        scrape(self.metrics.as_ref().context("it serves no metrics")?).await
    }
}

pub async fn scrape(address: &str) -> Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: bench\r\n\r\n").await?;
    let mut text = String::new();
    stream.read_to_string(&mut text).await?;
    Ok(text)
}

/// The process's own work.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(options: &Options) -> Result<()> {
    helper::exit_with_parent();
    let mut terminate = signal(SignalKind::terminate())?;
    let metrics = options.with_metrics.then(|| tensorduct::serve_metrics(ANY_PORT)).transpose()?;
    let endpoint = Endpoint::new(files::read(&options.folder)?)?;
    let router = Router::new((options.millis, std::process::id()))
        .max_calls(options.max_calls)
        .method(|context, work: Work<false>| async move {
            let (millis, id) = **context.state();
            if millis + work.extra_millis > 0 {
                tokio::time::sleep(Duration::from_millis(millis + work.extra_millis)).await;
            }
            Ok((work.tensor, id))
        });
    let server = router.serve(&endpoint, &options.address).await?;
    println!("{} {}", server.local_addr(), metrics.map(|it| it.to_string()).unwrap_or_default());
    terminate.recv().await;
    server.shutdown().await?;
    endpoint.shutdown().await;
    Ok(())
}
