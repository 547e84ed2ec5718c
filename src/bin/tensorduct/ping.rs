//! `tensorduct ping`.

use std::time::Duration;

use serde_json::json;
use tensorduct::{Address, Carrier, Error, ErrorKind, Health, Ping, Result};

use crate::common::{Node, as_client, say};

/// Enough round trips for the packet size to finish climbing.
const PINGS: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Any tensorduct server
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Succeed if the server answers, even if it is not ready or is leaving
    #[arg(long)]
    alive: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn run(mut args: Args) -> Result<()> {
    args.node.timeout.get_or_insert(Duration::from_secs(5));
    let (endpoint, address) = (args.node.endpoint()?, args.node.server(&args.address)?);
    let mut pings = Vec::new();
    as_client(&endpoint, async {
        while pings.len() < PINGS {
            pings.push(endpoint.ping(&address).await?);
        }
        Ok(())
    })
    .await?;
    report(&pings, args.json)?;
    let health = pings[PINGS - 1].health();
    if health == Health::Ready || args.alive {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Refused, format!("{address}: the server says that it is {health}")))
}

fn report(pings: &[Ping], as_json: bool) -> Result<()> {
    let health = pings[PINGS - 1].health();
    let mut times: Vec<_> = pings.iter().map(|ping| ping.round_trip().as_secs_f64()).collect();
    times.sort_by(f64::total_cmp);
    let (least, median) = (times[0], times[PINGS / 2]);
    let (peer, stats) = (pings[PINGS - 1].peer(), pings[PINGS - 1].stats());
    let (send, receive) = (stats.send_buffer(), stats.receive_buffer());
    if as_json {
        return say(json!({
            "address": peer.addr().to_string(),
            "identity": peer.identity().to_string(),
            "health": health.to_string(),
            "round_trip_us": median * 1e6,
            "min_round_trip_us": least * 1e6,
            "carrier": stats.carrier().to_string(),
            "data_path": stats.data_path().to_string(),
            "mtu": stats.mtu(),
            "send_buffer": send,
            "receive_buffer": receive,
        }));
    }
    say(format!("address:        {}", peer.addr()))?;
    say(format!("identity:       {}", peer.identity()))?;
    say(format!("health:         {health}"))?;
    say(format!(
        "round trip:     {:.3} ms (least {:.3} ms, of {PINGS})",
        median * 1e3,
        least * 1e3
    ))?;
    say(format!("carrier:        {}", stats.carrier().to_string().to_uppercase()))?;
    say(format!("data path:      {}", stats.data_path()))?;
    // TCP finds its own packet size and buffers.
    if stats.carrier() == Carrier::Tcp {
        return Ok(());
    }
    say(format!("MTU:            {} bytes of UDP payload", stats.mtu()))?;
    say(format!("socket buffers: {} KiB to send, {} KiB to receive", send >> 10, receive >> 10))
}
