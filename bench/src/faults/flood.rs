//! Many connections send all that they can to a server that does not read.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use tensorduct::{Config, Message, Pipe, Tensor};
use tokio::time::timeout;

use super::server::{Server, UNREAD, echo};
use crate::report::{self, at_most};

/// `Config::endpoint_memory_budget`'s default, and what a process may need beside it, in MiB.
const BUDGET: f64 = 1024.0;
const SLACK: f64 = 256.0;

/// A sender that has waited this long has filled its pipe. It outlasts the time in which a server
/// takes back unused credit and lends it anew.
const FULL: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// How many connections flood
    #[arg(long, value_name = "N", default_value_t = 200)]
    count: usize,
    /// How many pipes each has
    #[arg(long, value_name = "N", default_value_t = 4)]
    pipes: usize,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let mut verdicts = Vec::new();
    for bytes in [100, 30_000, 250_000, 4_000_000] {
        let server = Server::start()?;
        let message = Message::new().with_tensor("x", Tensor::from(vec![1u8; bytes]));
        let flood_from_a_client = async |_| {
            let client = server.client(Config::default())?;
            let flood_a_pipe = async |_| flood(server.open(&client, UNREAD).await?, &message).await;
            try_join_all((0..options.pipes).map(&flood_a_pipe)).await
        };
        let flooded = try_join_all((0..options.count).map(&flood_from_a_client)).await?;
        let sent: u64 = flooded.iter().flatten().map(|(_, count)| count).sum();
        let peak = server.memory("VmHWM")?;

        let start = Instant::now();
        echo(&mut server.connect("", Config::default()).await?, 1, 1_000_000).await?;
        println!(
            "After {sent} messages of {bytes} bytes the server had peaked at {peak} MiB. \
             A further client connected and had 4 MB echoed in {:.0?}.",
            start.elapsed()
        );
        let case = format!("messages of {bytes} bytes");
        verdicts.push(at_most(
            &case,
            "peak ÷ (budget + 256 MiB)",
            peak as f64 / (BUDGET + SLACK),
            1.0,
        ));
    }
    println!("\n{}", report::bars(&verdicts));
    Ok(())
}

/// Returns the pipe, to be kept open, and how many messages it took.
async fn flood(mut pipe: Pipe, message: &Message) -> Result<(Pipe, u64)> {
    let mut count = 0;
    while let Ok(sent) = timeout(FULL, pipe.send(message.clone())).await {
        sent?;
        count += 1;
    }
    Ok((pipe, count))
}
