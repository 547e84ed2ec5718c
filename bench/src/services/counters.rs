//! The metrics of both ends, beside the callers' own counts.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tensorduct::rpc::{Client, Replicas};
use tensorduct::{Endpoint, ErrorKind};

use super::files::{self, Files};
use super::replica::{ANY_PORT, Replica, Work, scrape};
use crate::report::{Verdict, at_most};

const CALLERS: usize = 64;
const CALLS_EACH: usize = 100;

/// By outcome.
type Counts = BTreeMap<String, u64>;

pub async fn run() -> Result<Vec<Verdict>> {
    let own_metrics = tensorduct::serve_metrics(ANY_PORT)?.to_string();
    let files = Files::with_key()?;
    let endpoint = Endpoint::new(files::read(files.folder())?)?;
    let mut verdicts = Vec::new();
    for (case, moves) in [("counters, plain clients", false), ("counters, replica client", true)] {
        let replicas =
            Replica::start_three(&files, ["--millis 2 --max-calls 12 --with-metrics"; 3]).await?;
        let addresses = replicas.iter().map(|replica| &replica.address);
        let clients = match moves {
            true => vec![Client::for_replicas(&Replicas::new(&endpoint, addresses)?)],
            false => addresses.map(|to| Client::new(&endpoint, to)).collect::<Result<_, _>>()?,
        };
        let before = scrape(&own_metrics).await?;
        let own = call(&clients).await;
        tokio::time::sleep(Duration::from_millis(500)).await;

        let after = scrape(&own_metrics).await?;
        let grown = |metric| {
            let (earlier, mut now) = (counts(&before, metric), counts(&after, metric));
            earlier
                .iter()
                .for_each(|(outcome, count)| *now.entry(outcome.clone()).or_default() -= count);
            now
        };
        let client = grown("tensorduct_rpc_client_calls_total");
        let retries: u64 = grown("tensorduct_rpc_client_retries_total").values().sum();
        let mut served = String::new();
        for replica in &replicas {
            served += &replica.metrics().await?;
        }
        let servers = counts(&served, "tensorduct_rpc_server_calls_total");
        println!(
            "{case}:\n  callers {own:?}\n  client  {client:?}\n  servers {servers:?}\n  {retries} retries"
        );

        verdicts.push(at_most(
            case,
            "calls that the client miscounts",
            difference(&own, &client),
            0.0,
        ));
        // A server counts each try, and all but the last of a call's were refused.
        let miscounted = (difference(&own, &servers) - retries as f64).abs();
        verdicts.push(at_most(case, "tries that the servers miscount", miscounted, 0.0));
    }
    Ok(verdicts)
}

/// One call in ten is to an unknown method, and one in ten outlasts its deadline.
async fn call(clients: &[Client]) -> Counts {
    let caller = async |caller: usize| {
        let mut outcomes = Vec::new();
        for number in caller..caller + CALLS_EACH {
            let mut client = clients[number % clients.len()].clone();
            let mut work = Work::<false>::small();
            match number % 10 {
                0 => client = client.with_method_name(&format!("absent {number}")),
                5 => {
                    client = client.with_timeout(Duration::from_millis(200));
                    work.extra_millis = 1000;
                }
                _ => {}
            }
            outcomes.push(match client.call(work).await.map_err(|error| error.kind()) {
                Ok(_) => "ok",
                Err(Some(ErrorKind::Overloaded)) => "overloaded",
                Err(Some(ErrorKind::TimedOut)) => "timed_out",
                Err(Some(ErrorKind::NotFound)) => "not_found",
                Err(_) => "other",
            });
        }
        outcomes
    };
    let mut counts = Counts::new();
    for outcome in join_all((0..CALLERS).map(caller)).await.concat() {
        *counts.entry(outcome.to_owned()).or_default() += 1;
    }
    counts
}

fn counts(text: &str, metric: &str) -> Counts {
    let mut counts = Counts::new();
    for line in text.lines().filter(|line| line.starts_with(metric)) {
        let outcome = line.split("outcome=\"").nth(1).and_then(|rest| rest.split('"').next());
        let count = line.rsplit(' ').next().and_then(|count| count.parse::<u64>().ok());
        *counts.entry(outcome.unwrap_or_default().to_owned()).or_default() += count.unwrap_or(0);
    }
    counts
}

fn difference(ours: &Counts, theirs: &Counts) -> f64 {
    let in_both: u64 =
        ours.iter().map(|(name, &count)| count.min(*theirs.get(name).unwrap_or(&0))).sum();
    (ours.values().chain(theirs.values()).sum::<u64>() - 2 * in_both) as f64
}
