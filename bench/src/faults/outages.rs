//! Outages on simulated links: whether a connection lives, and how soon its data flows again.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt, TryFutureExt, future::try_join_all};
use tensorduct::sim::{Link, Network};
use tensorduct::{
    ClusterKey, Config, Congestion, Credentials, Endpoint, Message, RecvHalf, SendHalf, Tensor,
};
use tokio::time::{Instant, sleep};

use crate::report::{self, at_most};

const MESSAGE_BYTES: usize = 100_000;

/// Data flows once this many more messages have been received in each direction that is used.
const MESSAGES: u64 = 2;

const SERVER: [u8; 4] = [10, 0, 0, 1];
const CLIENT: [u8; 4] = [10, 0, 0, 2];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Load {
    /// Sending starts when the outage ends.
    Idle,
    OneWay,
    BothWays,
}

pub fn run() -> Result<()> {
    let mut verdicts = Vec::new();
    for congestion in [Congestion::Model, Congestion::Cubic] {
        for load in [Load::Idle, Load::OneWay, Load::BothWays] {
            let mut slowest = (Duration::ZERO, String::new());
            for mbit in [10.0, 20.0, 50.0, 200.0] {
                for millis in [1, 2, 10, 50, 150, 300] {
                    for seconds in [1, 4, 10, 15] {
                        let point = format!("{mbit} Mbit/s, {millis} ms, {seconds} s");
                        let link = Link::new(mbit, Duration::from_millis(millis));
                        let time = recover(link, congestion, load, Duration::from_secs(seconds))
                            .with_context(|| format!("{congestion:?}, {load:?}, {point}"))?;
                        slowest = slowest.max((time, point));
                    }
                }
            }
            let what = format!("seconds until data flows; the most is at {}", slowest.1);
            let case = format!("{congestion:?}, {load:?}");
            verdicts.push(at_most(&case, &what, slowest.0.as_secs_f64(), 4.0));
        }
    }
    println!("No connection ended.\n\n{}", report::bars(&verdicts));
    Ok(())
}

/// The time from the end of the outage until data flows. An error if the connection ends.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn recover(
    link: Link,
    congestion: Congestion,
    load: Load,
    outage: Duration,
) -> Result<Duration> {
    let network = Network::new(1, link);
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let endpoint = |ip| {
        let config = Config::default().congestion(congestion).simulate(network.host(ip));
        Endpoint::with_config(credentials.clone(), config)
    };
    let mut listener = endpoint(SERVER)?.listen("10.0.0.1:1").await?;
    let (near_send, near_recv) = endpoint(CLIENT)?.connect(listener.local_addr()).await?.split();
    let (far_send, far_recv) = listener.accept().await?.split();
    let mut directions = vec![(near_send, far_recv), (far_send, near_recv)];
    let _unused = directions.split_off(if load == Load::BothWays { 2 } else { 1 });

    // Long enough to reach the link's rate, and never the same part of a keep-alive's interval.
    let warm_up = Duration::from_millis(500) + link.round_trip * 13 + outage / 20;
    let delay = if load == Load::Idle { warm_up + outage } else { Duration::ZERO };
    let counts = vec![Cell::new(0); directions.len()];
    let streams =
        directions.into_iter().zip(&counts).map(|(ends, count)| stream(ends, delay, count));
    let watch = async {
        sleep(warm_up).await;
        network.set_dark(SERVER, true);
        sleep(outage).await;
        network.set_dark(SERVER, false);
        let (start, before) = (Instant::now(), counts.clone());
        while counts
            .iter()
            .zip(&before)
            .any(|(count, before)| count.get() < before.get() + MESSAGES)
        {
            sleep(Duration::from_millis(10)).await;
        }
        start.elapsed()
    };
    tokio::select! {
        biased;
        time = watch => Ok(time),
        ended = try_join_all(streams) => bail!("the connection ended: {ended:?}"),
    }
}

/// After `delay`, sends messages for ever and counts those that arrive.
async fn stream(
    (mut send, mut recv): (SendHalf, RecvHalf),
    delay: Duration,
    count: &Cell<u64>,
) -> Result<((), ())> {
    sleep(delay).await;
    let message = Message::new().with_tensor("x", Tensor::from(vec![0u8; MESSAGE_BYTES]));
    let mut messages = futures::stream::repeat(message).map(Ok);
    let sending = send.send_all(&mut messages).err_into();
    let receiving = async {
        while recv.recv().await?.is_some() {
            count.set(count.get() + 1);
        }
        anyhow::Ok(())
    };
    tokio::try_join!(biased; sending, receiving)
}
