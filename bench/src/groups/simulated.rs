//! Real groups on simulated sites. Time is the network's own, so the machine does not matter.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;
use tensorduct::group::{Feedback, Group, GroupConfig, ReduceOp};
use tensorduct::sim::{Link, Network};
use tensorduct::{ClusterKey, Config, Credentials, DType, Encoding, Endpoint, TensorMut};
use tokio::time::Instant;

use crate::report::{self, at_most};

/// The bytes that a link carries for each of a tensor's: a packet of 1,480 holds about 1,415.
const OVERHEAD: f64 = 1480.0 / 1415.0;

#[derive(clap::Args)]
pub struct Options {
    /// How many members there are
    #[arg(long, value_name = "N", default_value_t = 64)]
    members: u8,
    /// The size of the tensor
    #[arg(long, value_name = "N", default_value_t = 40_000_000)]
    bytes: usize,
    /// Each site's link
    #[arg(
        long,
        value_name = "MBIT,RTT_MS,LOSS_PERCENT,QUEUE_MS",
        value_delimiter = ',',
        num_args = 1,
        default_value = "400,100,0.01,50"
    )]
    link: Vec<f64>,
    /// How many times to run it; the first is left out
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..))]
    rounds: u32,
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
pub async fn run(options: &Options) -> Result<()> {
    let [mbit, round_trip, loss, queue] = options.link[..].try_into()?;
    let millis = |millis: f64| Duration::from_secs_f64(millis / 1e3);
    let link =
        Link { loss: loss / 100.0, queue: millis(queue), ..Link::new(mbit, millis(round_trip)) };
    let (network, groups) = found(options.members, link).await?;
    let tensor = |_| TensorMut::zeros(DType::F32, &[options.bytes / 4]);
    let mut tensors = groups.iter().map(tensor).collect::<Result<Vec<_>, _>>()?;
    let mut times = Vec::new();
    for _ in 0..options.rounds {
        try_join_all(groups.iter().map(Group::barrier)).await?;
        let began = Instant::now();
        let sums = groups
            .iter()
            .zip(&mut tensors)
            .map(|(group, own)| group.all_reduce(own, ReduceOp::Sum));
        try_join_all(sums).await?;
        times.push(began.elapsed().as_secs_f64());
    }
    let members = f64::from(options.members);
    let sent = options.bytes as f64 * 2.0 * (members - 1.0) / members;
    let limit = sent * OVERHEAD * 8e-6 / mbit + round_trip / 2e3;
    let counts = network.counts();
    let dropped = counts.overflowed as f64 / counts.offered as f64;
    println!("{members} members take {times:.2?} s, where the links allow {limit:.2}.");
    println!("The queues drop {:.1}%.", dropped * 100.0);
    let median = report::median(times.split_off(1)).expect("there are two rounds");

    let (_, groups) = found(4, link).await?;
    let without: Vec<_> = groups.iter().map(|group| group.with_encoding(Encoding::Int8)).collect();
    let with: Vec<_> = without.iter().map(|group| group.with_feedback(&Feedback::new())).collect();
    let (without, with) = (summed_error(&without).await?, summed_error(&with).await?);
    println!(
        "100 summed int8 rounds are {:.3}% off, or {:.3}% with feedback.",
        without * 100.0,
        with * 100.0
    );

    let bars = [
        at_most("all-reduce", "time ÷ the links' limit", median / limit, 1.5),
        at_most("int8", "error with feedback ÷ without", with / without, 0.2),
    ];
    println!("\n{}", report::bars(&bars));
    Ok(())
}

async fn found(members: u8, link: Link) -> Result<(Network, Vec<Group>)> {
    let network = Network::new(1, link);
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let address = |rank: u8| SocketAddr::from((Ipv4Addr::new(10, 0, 1, rank), 1));
    let join = async |rank: u8| {
        network.set_site(address(rank).ip(), link.mbit);
        let config = Config::default().simulate(network.host(address(rank).ip()));
        let endpoint = Endpoint::with_config(credentials.clone(), config)?;
        let config = GroupConfig::new(members.into()).rank(rank.into());
        Group::join(&endpoint, address(rank), [address(0)], config).await
    };
    let groups = try_join_all((0..members).map(join)).await?;
    Ok((network, groups))
}

/// The norm of the error in the sum of 100 all-reduces of standard normal data, over the sum's own.
async fn summed_error(groups: &[Group]) -> Result<f64> {
    const LEN: usize = 25_600;
    let mut rng = StdRng::seed_from_u64(1);
    let (mut found, mut exact) = (vec![0.0; LEN], vec![0.0; LEN]);
    let add = |sums: &mut [f64], values: &[f32]| {
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
    };
    for _ in 0..100 {
        let mut tensors = Vec::new();
        for _ in groups {
            let values: Vec<f32> = (0..LEN).map(|_| rng.sample(StandardNormal)).collect();
            add(&mut exact, &values);
            tensors.push(TensorMut::from_vec(&[LEN], values)?);
        }
        let sums = groups
            .iter()
            .zip(&mut tensors)
            .map(|(group, own)| group.all_reduce(own, ReduceOp::Sum));
        try_join_all(sums).await?;
        add(&mut found, tensors[0].as_mut_slice()?);
    }
    let errors: f64 = found.iter().zip(&exact).map(|(found, exact)| (found - exact).powi(2)).sum();
    Ok((errors / exact.iter().map(|sum| sum * sum).sum::<f64>()).sqrt())
}
