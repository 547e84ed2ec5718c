//! Thousands of mostly idle clients of one server, each with a connection of its own.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorduct::Endpoint;
use tensorduct::rpc::{Client, Replicas};

use super::files::{self, Files};
use super::replica::{ANY_PORT, Replica, Work};
use crate::helper;
use crate::report::{Verdict, at_most};

/// Each makes this many calls, with a pause between them that is longer than the liveness timeout.
const CALLS: usize = 3;
const PAUSE: Duration = Duration::from_secs(25);

/// `arrivals` clients start in each second.
pub async fn run(clients: usize, arrivals: u32) -> Result<Vec<Verdict>> {
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
    let files = Files::with_key()?;
    let credentials = files::read(files.folder())?;
    let server = Replica::start(&files, ANY_PORT, "--with-metrics").await?;
    // Made first, since real clients would not share the one thread that makes their certificates.
    let endpoints = (0..clients).map(|_| Endpoint::new(credentials.clone()));
    let endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;
    let client = |(number, endpoint): (usize, Endpoint)| {
        let address = server.address.clone();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(number as u64) / arrivals).await;
            let client = Client::for_replicas(&Replicas::new(&endpoint, [address])?);
            let mut times = Vec::new();
            for call in 0..CALLS {
                if call > 0 {
                    tokio::time::sleep(PAUSE).await;
                }
                let began = Instant::now();
                let result = client.call(Work::<false>::small()).await;
                times.push(
                    result.inspect_err(|error| eprintln!("{error}")).ok().map(|_| began.elapsed()),
                );
            }
            anyhow::Ok((client, times))
        })
    };
    let ended = try_join_all(endpoints.into_iter().enumerate().map(client)).await?;
    let ended = ended.into_iter().collect::<Result<Vec<_>>>()?;
    let times = ended.iter().flat_map(|(_, times)| times);
    let failed = times.clone().filter(|time| time.is_none()).count();
    let slowest = times.flatten().max().copied().unwrap_or_default();

    let case = format!("{clients} clients");
    println!("{case}: the slowest call took {slowest:.1?}, connecting included");
    for line in
        server.metrics().await?.lines().filter(|line| line.starts_with("tensorduct_connections"))
    {
        println!("  {line}");
    }
    let peak = helper::memory(server.id, "status", "VmHWM")? as f64 / f64::from(1 << 30);
    Ok(vec![
        at_most(&case, "failed calls", failed as f64, 0.0),
        at_most(&case, "the server's peak memory, GiB", peak, 1.5),
    ])
}
