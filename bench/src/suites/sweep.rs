//! The real pipes on simulated links. Time is the network's own, so the machine does not matter.

use std::time::Duration;

use anyhow::Result;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::sim::{Link, Network};
use tensorduct::{ClusterKey, Config, Credentials, DType, Endpoint, Message, Pipe, Tensor};
use tokio::task::JoinSet;

use crate::report::{self, at_least};

/// `Config::memory_budget`'s default.
const BUDGET: f64 = (256 << 20) as f64;

/// A packet's UDP payload, and its size on the link.
const PACKET: [f64; 2] = [1452.0, 1480.0];

#[derive(clap::Args)]
pub struct Options {
    /// Seeds the random links, and every link's losses
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many random links to add to the grid
    #[arg(long, value_name = "N", default_value_t = 40)]
    random: usize,
    /// Leave out links that hold more than this in a round trip, which take minutes
    #[arg(long, value_name = "BYTES", default_value_t = BUDGET)]
    largest: f64,
    /// Send messages of this size on one pipe, so that credit is measured too
    #[arg(long, value_name = "BYTES")]
    messages: Option<usize>,
    /// Run only this link
    #[arg(long, value_name = "MBIT,RTT_MS,LOSS_PERCENT", value_delimiter = ',')]
    link: Vec<f64>,
    /// Also halve the rate of that link, and darken it
    #[arg(long, requires = "link")]
    upsets: bool,
}

/// Two pipes that send without pause, so that one's wait for a grant leaves no gap.
struct Flow {
    network: Network,
    slowness: u32,
    /// The two ends of an idle pipe, for their statistics.
    sender: Pipe,
    receiver: Pipe,
    _tasks: JoinSet<tensorduct::Result<()>>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut points = Vec::new();
    for mbit in [10.0, 100.0, 1000.0, 10_000.0] {
        for millis in [0.1, 1.0, 10.0, 100.0, if mbit > 5000.0 { 200.0 } else { 300.0 }] {
            points.extend([0.0, 1.0, 3.0].map(|loss| [mbit, millis, loss]));
        }
    }
    let rng = &mut StdRng::seed_from_u64(options.seed);
    let random = |_| {
        [
            10.0 * 1000_f64.powf(rng.random()),
            0.1 * 3000_f64.powf(rng.random()),
            rng.random_range(0.0..3.0),
        ]
    };
    points.extend((0..options.random).map(random));
    let mut upsets = vec![[1000.0, 20.0, 0.0], [200.0, 100.0, 0.0]];
    if let Ok(point) = options.link[..].try_into() {
        (points, upsets) = (vec![point], options.upsets.then_some(point).into_iter().collect());
    }

    println!(
        "| Mbit/s | Round trip, ms | Loss, % | Share of the link | Dropped at the queue, % |\n|---|---|---|---|---|"
    );
    let mut worst = f64::INFINITY;
    for point @ [mbit, millis, loss] in points {
        let link = link(point);
        if path_bytes(&link) <= options.largest {
            let (share, dropped) = steady(options, link)?;
            println!(
                "| {mbit:.0} | {millis:.1} | {loss:.1} | {share:.3} | {:.2} |",
                dropped * 100.0
            );
            worst = worst.min(share);
        }
    }
    let mut bars = vec![at_least("sweep", "the least share of a link", worst, 0.8)];
    for point @ [mbit, millis, _] in upsets {
        let link = link(point);
        for (dark, what) in
            [(false, "share 3 s after the rate halves"), (true, "share 3 s after 3 s of darkness")]
        {
            bars.push(at_least(
                &format!("{mbit} Mbit/s, {millis} ms"),
                what,
                upset(options, link, dark)?,
                0.8,
            ));
        }
    }
    println!("\n{}", report::bars(&bars));
    Ok(())
}

/// The share of the link once the flow has settled, and the share of all packets that overflowed.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn steady(options: &Options, link: Link) -> Result<(f64, f64)> {
    let flow = Flow::start(options, link).await?;
    let packets = |count: f64| {
        Duration::from_secs_f64(count * PACKET[1] * 8e-6 / link.mbit)
            .max(Duration::from_millis(100))
    };
    flow.wait((link.round_trip * 25).max(packets(3000.0))).await;
    let share = flow.share(&link, (link.round_trip * 12).max(packets(10_000.0))).await;
    let counts = flow.network.counts();
    Ok((share, counts.overflowed as f64 / counts.offered as f64))
}

/// The share of the link in the half second that ends 3 s after the first acknowledgement.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn upset(options: &Options, mut link: Link, dark: bool) -> Result<f64> {
    let flow = Flow::start(options, link).await?;
    flow.wait(Duration::from_secs(2)).await;
    if dark {
        flow.network.set_link(Link { loss: 1.0, ..link });
        flow.wait(Duration::from_secs(3)).await;
    } else {
        link.mbit /= 2.0;
    }
    flow.network.set_link(link);
    let (heard, limit) =
        (flow.sender.stats().bytes_received(), flow.network.elapsed() + Duration::from_secs(30));
    while flow.sender.stats().bytes_received() == heard && flow.network.elapsed() < limit {
        flow.wait(Duration::from_millis(1)).await;
    }
    flow.wait(Duration::from_millis(2500)).await;
    Ok(flow.share(&link, Duration::from_millis(500)).await)
}

fn link([mbit, millis, loss]: [f64; 3]) -> Link {
    Link { loss: loss / 100.0, ..Link::new(mbit, Duration::from_secs_f64(millis / 1e3)) }
}

fn path_bytes(link: &Link) -> f64 {
    link.mbit / 8e-6 * link.round_trip.as_secs_f64()
}

impl Flow {
    async fn start(options: &Options, link: Link) -> Result<Self> {
        // Packets arrive on tokio's ticks of a millisecond. One tick must be a small part of the
        // round trip, and must carry fewer packets than quinn's pacer lets out at once.
        let slowness = (0.2 / link.round_trip.as_secs_f64()).max(link.mbit / 1250.0);
        let slowness = slowness.clamp(2.0, 100.0) as u32;
        let network = Network::new(options.seed, link).slowed(slowness);
        let credentials = Credentials::from_key(ClusterKey::generate()?);
        let endpoint = |host| {
            let config = Config::default().simulate(network.host([10, 0, 0, host]));
            Endpoint::with_config(
                credentials.clone(),
                config.connect_timeout(Duration::from_secs(3600)),
            )
        };
        let (server, client) = (endpoint(1)?, endpoint(2)?);
        let mut listener = server.listen("10.0.0.1:0").await?;

        let mut tasks = JoinSet::new();
        // Of unlike sizes, so that their gaps do not coincide.
        let large = [1.0, 1.618]
            .map(|scale| (scale * (12.0 * path_bytes(&link)).clamp(4e6, 1.5e9)) as usize);
        for len in options.messages.map_or(large.into(), |len| vec![len]) {
            let message = Message::new().with_tensor("x", Tensor::zeros(DType::U8, &[len])?);
            let mut near = client.connect(listener.local_addr()).await?;
            let mut far = listener.accept().await?;
            tasks.spawn(async move {
                loop {
                    near.send(message.clone()).await?;
                }
            });
            tasks.spawn(async move {
                while far.recv().await?.is_some() {}
                Ok(())
            });
        }
        let sender = client.connect(listener.local_addr()).await?;
        Ok(Self { network, slowness, sender, receiver: listener.accept().await?, _tasks: tasks })
    }

    async fn wait(&self, time: Duration) {
        tokio::time::sleep(time * self.slowness).await;
    }

    /// What arrives in `time`, over what the link carries after its own loss.
    async fn share(&self, link: &Link, time: Duration) -> f64 {
        let delivered = || self.receiver.stats().bytes_received() as f64;
        let before = delivered();
        self.wait(time).await;
        let capacity = link.mbit / 8e-6 * (1.0 - link.loss) * PACKET[0] / PACKET[1];
        (delivered() - before) / time.as_secs_f64() / capacity
    }
}
