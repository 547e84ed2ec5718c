//! Many connections to one server process, held for longer than the liveness timeout.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorduct::{Config, Pipe};

use super::server::{Server, echo};

#[derive(clap::Args)]
pub struct Options {
    /// How many connections to hold
    #[arg(long, value_name = "N", default_value_t = 1000)]
    count: u32,
    /// How long they stay idle
    #[arg(long, value_name = "N", default_value_t = 45)]
    seconds: u64,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let server = Server::start()?;
    let empty = server.memory("VmRSS")?;
    let start = Instant::now();
    let connect = |_| server.connect("", Config::default());
    let mut pipes = try_join_all((0..options.count).map(connect)).await?;
    println!("{} clients connected at once, in {:.1?}", pipes.len(), start.elapsed());
    echo_on_all(&mut pipes).await?;
    tokio::time::sleep(Duration::from_secs(options.seconds)).await;
    echo_on_all(&mut pipes).await?;
    println!("Each echoed 128 KiB, before and after {} s of idleness", options.seconds);
    println!("The server grew from {empty} MiB to {} MiB", server.memory("VmRSS")?);
    Ok(())
}

async fn echo_on_all(pipes: &mut [Pipe]) -> Result<()> {
    let echoes = (0..).zip(pipes).map(|(number, pipe)| echo(pipe, number, 32 << 10));
    try_join_all(echoes).await.map(drop)
}
