//! DiLoCo (arXiv 2311.08105) in an elastic group: each worker trains alone for many steps, and then
//! all average how far they have moved, in int8.
//!
//! With no arguments, three workers run in this process. One leaves early, and a fourth joins late.
//! To run one worker on each of several hosts, with `TENSORDUCT_KEY_FILE` set:
//!
//! ```sh
//! cargo run --release --example diloco -- --meet a:30050 --meet b:30050 --size 3
//! ```
//!
//! Any of them may then be killed, and started again.

use std::time::Duration;

use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::{
    Address, ClusterKey, Credentials, DType, Encoding, Endpoint, ErrorKind, Result, TensorMut,
    group::{Feedback, Group, GroupConfig, ReduceOp},
    ndarray::{Array1, Ix1},
};

const FEATURES: usize = 256;
const INNER_STEPS: usize = 100;
const INNER_RATE: f32 = 0.002;

/// The outer optimizer is SGD with Nesterov momentum.
const OUTER_RATE: f32 = 0.7;
const MOMENTUM: f32 = 0.6;

#[derive(Parser, Clone)]
struct Args {
    /// The address of any worker; repeat it for more
    #[arg(long)]
    meet: Vec<Address>,
    #[arg(long, default_value = "0.0.0.0:30050")]
    listen: Address,
    /// How many workers must meet before training starts
    #[arg(long, default_value_t = 3)]
    size: u32,
    #[arg(long, default_value_t = 40)]
    rounds: u64,
    /// Stands for the time that a real model's inner steps take
    #[arg(long, default_value_t = 100)]
    pause_ms: u64,
}

/// All that a newcomer needs. Every worker starts with the same, and so it stays.
struct State {
    weights: TensorMut,
    momentum: TensorMut,
    round: TensorMut,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    if args.meet.is_empty() {
        return demonstrate(args).await.map(drop);
    }
    let key_file = std::env::var_os("TENSORDUCT_KEY_FILE").unwrap_or_else(|| "cluster.key".into());
    work(Credentials::from_key_file(key_file)?, args).await.map(drop)
}

/// Returns the last weights of the workers that stay to the end.
async fn demonstrate(args: Args) -> Result<[Array1<f32>; 3]> {
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let first = Address::from(std::net::UdpSocket::bind("127.0.0.1:0")?.local_addr()?);
    let other = Args { meet: vec![first.clone()], listen: "127.0.0.1:0".parse()?, size: 3, ..args };
    let worker = |args| work(credentials.clone(), args);
    let leaver_and_newcomer = async {
        worker(Args { rounds: other.rounds / 8, ..other.clone() }).await?;
        worker(other.clone()).await
    };
    let first = worker(Args { listen: first, ..other.clone() });
    Ok(tokio::try_join!(first, worker(other.clone()), leaver_and_newcomer)?.into())
}

/// Trains until the last round, and returns the weights.
async fn work(credentials: Credentials, args: Args) -> Result<Array1<f32>> {
    let endpoint = Endpoint::new(credentials)?;
    let mut state = State {
        weights: TensorMut::zeros(DType::F32, &[FEATURES])?,
        momentum: TensorMut::zeros(DType::F32, &[FEATURES])?,
        round: TensorMut::zeros(DType::U64, &[])?,
    };
    let result = loop {
        let config = GroupConfig::new(args.size).elastic(true);
        let group = Group::join(&endpoint, &args.listen, &args.meet, config).await?;
        let result = train(&group, &mut state, &args).await;
        group.leave().await;
        match result {
            Err(error) if error.kind() == ErrorKind::Evicted => eprintln!("{error}"),
            result => break result,
        }
    };
    endpoint.shutdown().await;
    result.and(state.weights.freeze().to_array())
}

async fn train(group: &Group, state: &mut State, args: &Args) -> Result<()> {
    let State { weights, momentum, round } = state;
    let lossy = group.with_encoding(Encoding::Int8).with_feedback(&Feedback::new());
    while round.as_mut_slice::<u64>()?[0] < args.rounds {
        let named =
            [("weights", &mut *weights), ("momentum", &mut *momentum), ("round", &mut *round)];
        group.sync(named).await?;
        let rank = group.rank().expect("a member has one after its first sync");
        let number = &mut round.as_mut_slice::<u64>()?[0];

        let mut weights = weights.view_mut::<f32, Ix1>()?;
        let moved = &weights - train_alone(weights.to_owned(), *number << 16 | u64::from(rank));
        tokio::time::sleep(Duration::from_millis(args.pause_ms)).await;
        let mut moved = TensorMut::from_vec(&[FEATURES], moved.to_vec())?;
        let workers = lossy.all_reduce(&mut moved, ReduceOp::Mean).await?.count();

        let (moved, mut momentum) =
            (moved.view_mut::<f32, Ix1>()?, momentum.view_mut::<f32, Ix1>()?);
        momentum.zip_mut_with(&moved, |kept, moved| *kept = *kept * MOMENTUM + moved);
        weights.scaled_add(-OUTER_RATE, &(&momentum * MOMENTUM + &moved));
        *number += 1;
        if group.ranks().first() == Some(&rank) {
            println!("round {number}: {workers} workers, error {:.4}", error(&weights.to_owned()));
        }
    }
    Ok(())
}

/// Fits a linear model by SGD, to samples that follow from `seed`.
fn train_alone(mut weights: Array1<f32>, seed: u64) -> Array1<f32> {
    let (mut rng, truth) = (SmallRng::seed_from_u64(seed), true_weights());
    for _ in 0..INNER_STEPS {
        let sample = Array1::from_shape_fn(FEATURES, |_| rng.random_range(-1.7..1.7));
        let miss = sample.dot(&weights) - sample.dot(&truth) + rng.random_range(-0.1..0.1);
        weights.scaled_add(-INNER_RATE * miss, &sample);
    }
    weights
}

fn true_weights() -> Array1<f32> {
    Array1::from_shape_fn(FEATURES, |index| (index as f32).sin())
}

/// The root of the mean squared distance from the true weights.
fn error(weights: &Array1<f32>) -> f32 {
    ((weights - true_weights()).pow2().sum() / FEATURES as f32).sqrt()
}

#[tokio::test]
async fn the_workers_that_stay_and_the_one_that_comes_late_learn_the_same_weights() {
    let [first, second, late] = demonstrate(Args::parse_from(["diloco"])).await.unwrap();
    assert!(first == second && first == late && error(&first) < 0.02, "{}", error(&first));
}
