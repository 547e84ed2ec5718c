//! Many connections to one server process, held for longer than the liveness timeout.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorduct::{ClusterKey, Credentials, Endpoint, Message, Pipe, Tensor};

use crate::helper::{self, Helper};

#[derive(clap::Args)]
pub struct Options {
    /// How many connections to hold
    #[arg(long, value_name = "N", default_value_t = 1000)]
    count: u32,
    /// How long they stay idle
    #[arg(long, value_name = "N", default_value_t = 45)]
    seconds: u64,
    /// Be the server, with this key
    #[arg(long, hide = true)]
    serve: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    if let Some(key) = &options.serve {
        helper::exit_with_parent();
        let mut listener =
            Endpoint::new(Credentials::from_key_file(key)?)?.listen("127.0.0.1:0").await?;
        println!("{}", listener.local_addr());
        loop {
            let (send, recv) = listener.accept().await?.split();
            tokio::spawn(recv.forward(send));
        }
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let scratch = tempfile::tempdir()?;
    let key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&key)?;
    let mut server = Helper::start(
        Command::new(std::env::current_exe()?).args(["connections", "--serve"]).arg(&key),
    )?;
    let (address, credentials) = (server.line()?, Credentials::from_key_file(&key)?);
    let resident = || helper::memory(server.id(), "status", "VmRSS").map(|bytes| bytes >> 20);

    let (empty, start) = (resident()?, Instant::now());
    let connect = async |_| Endpoint::new(credentials.clone())?.connect(&address).await;
    let mut pipes = try_join_all((0..options.count).map(&connect)).await?;
    println!("{} clients connected at once, in {:.1?}", pipes.len(), start.elapsed());
    echo(&mut pipes).await?;
    tokio::time::sleep(Duration::from_secs(options.seconds)).await;
    echo(&mut pipes).await?;
    println!("Each echoed 128 KiB, before and after {} s of idleness", options.seconds);
    println!("The server grew from {empty} MiB to {} MiB", resident()?);
    Ok(())
}

async fn echo(pipes: &mut [Pipe]) -> Result<()> {
    let echo = async |(number, pipe): (u32, &mut Pipe)| {
        let message = Message::new().with_tensor("x", Tensor::from(vec![number; 32 << 10]));
        pipe.send(message.clone()).await?;
        ensure!(pipe.recv().await? == Some(message), "client {number} got another echo");
        Ok(())
    };
    try_join_all((0..).zip(pipes).map(&echo)).await.map(drop)
}
