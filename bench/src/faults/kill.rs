//! How soon a client knows that its server's process was killed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tensorduct::{Config, ErrorKind};

use super::server::{Server, echo};
use crate::report::{self, at_most};

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    let mut verdicts = Vec::new();
    for (case, lanes, busy) in [("idle", 1, false), ("busy", 1, true), ("busy, 4 lanes", 4, true)] {
        let mut slowest = Duration::ZERO;
        // At different moments between two keep-alives.
        for millis in [100, 1000, 1900] {
            let server = Server::start()?;
            let mut pipe = server.connect("", Config::default().lanes(lanes)).await?;
            echo(&mut pipe, 0, 1).await?;
            let kill = async {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                drop(server);
                Instant::now()
            };
            let work = async {
                if !busy {
                    pipe.recv().await?;
                }
                loop {
                    echo(&mut pipe, 0, 1_000_000).await?;
                }
            };
            let (killed, ended): (_, Result<()>) = tokio::join!(kill, work);
            let error =
                ended.expect_err("only an error ends it").downcast::<tensorduct::Error>()?;
            ensure!(error.kind() == ErrorKind::PeerLost, "the wrong error: {error}");
            slowest = slowest.max(killed.elapsed());
        }
        verdicts.push(at_most(case, "seconds until it is known", slowest.as_secs_f64(), 5.0));
    }
    println!("{}", report::bars(&verdicts));
    Ok(())
}
