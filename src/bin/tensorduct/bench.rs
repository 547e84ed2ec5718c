//! `tensorduct bench`.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::SmallRng};
use serde_json::json;
use tensorduct::{
    Address, Carrier, DType, DataPath, Encoding, Endpoint, Error, ErrorKind, Message, Pipe, Result,
    Stats, Tensor, TensorMut,
    rpc::{Client, Replicas},
};

use crate::{
    child::LocalServer,
    common::{Node, as_client, blocking, invalid, say},
    device::Memory,
    echo::Echo,
    replicas::{all_lost, stats_of_any},
};

/// Without `--rounds`, it goes on until it has done this many and taken this long.
const ENOUGH: (usize, Duration) = (6, Duration::from_secs(2));

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An `echo` server; with --via rpc, repeat it or give a name for several replicas [default:
    /// start one on loopback, with a throwaway key]
    #[arg(long, value_name = "ADDR")]
    connect: Vec<Address>,
    /// What carries the tensor
    #[arg(long, value_enum, default_value_t = Via::Pipe)]
    via: Via,
    /// The size of the f32 tensor
    #[arg(long, value_name = "N", default_value_t = 40_000_000)]
    bytes: usize,
    /// How many echoes to time [default: at least 6, and at least 2 seconds' worth]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,
    /// How the tensor travels, both ways: exact, f16, bf16 or int8
    #[arg(long, value_name = "E", default_value_t)]
    encoding: Encoding,
    /// Where the tensors lie: cpu, cuda or cuda:N
    #[arg(long, value_name = "D", default_value_t)]
    device: Memory,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Node,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Via {
    Pipe,
    Rpc,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    if !args.bytes.is_multiple_of(4) {
        return Err(invalid(format!(
            "--bytes must be a multiple of 4, the size of an f32, not {}",
            args.bytes
        )));
    }
    if args.connect.len() > 1 && matches!(args.via, Via::Pipe) {
        return Err(invalid("a pipe has one server; give --connect once, or add --via rpc"));
    }
    args.device.check().await?;
    let (credentials, address, _server) = match args.connect.first() {
        Some(address) => (args.node.credentials()?, args.node.server(address)?, None),
        None => {
            let server =
                LocalServer::start(&["echo", "--device", &args.device.to_string()], &args.node)
                    .await?;
            (server.credentials.clone(), server.address.clone(), Some(server))
        }
    };
    let tensor = random(&[args.bytes / 4])?.with_encoding(args.encoding)?;
    let endpoint = Endpoint::with_config(credentials, args.node.config())?;
    let measured = as_client(&endpoint, async {
        match args.via {
            Via::Pipe => {
                let mut pipe = endpoint.connect(&address).await?;
                let rounds = time(&args, &tensor, async |tensor, buffers| {
                    echo(&mut pipe, tensor, buffers).await
                })
                .await?;
                let stats = pipe.stats();
                pipe.close().await.map(|()| (rounds, stats))
            }
            Via::Rpc if args.connect.len() > 1 || is_name(&address) => {
                time_replicas(&args, &endpoint, &tensor).await
            }
            Via::Rpc => {
                // A round may take as long as the link needs. A dead server still ends it.
                let client = Client::new(&endpoint, &address)?.with_timeout(Duration::MAX);
                endpoint.ping(&address).await?;
                let rounds = time(&args, &tensor, async |tensor, buffers| {
                    Ok(client
                        .call_into(
                            Echo::<false> { tensor, encoding: args.encoding.to_string() },
                            buffers,
                        )
                        .await?)
                })
                .await?;
                Ok((rounds, endpoint.ping(&address).await?.stats().clone()))
            }
        }
    });
    let (rounds, stats) = measured.await?;
    report(&args, rounds, &stats)
}

fn is_name(address: &Address) -> bool {
    address.to_string().parse::<SocketAddr>().is_err()
}

async fn time_replicas(
    args: &Args,
    endpoint: &Endpoint,
    tensor: &Tensor,
) -> Result<(Vec<f64>, Stats)> {
    let addresses = args.connect.iter().map(|address| args.node.server(address));
    let replicas = Replicas::new(endpoint, addresses.collect::<Result<Vec<_>>>()?)?;
    let client = Client::for_replicas(&replicas).with_timeout(Duration::MAX);
    let timed = async {
        stats_of_any(endpoint, &replicas).await;
        let rounds = time(args, tensor, async |tensor, buffers| {
            Ok(client
                .call_into(Echo::<true> { tensor, encoding: args.encoding.to_string() }, buffers)
                .await?)
        })
        .await?;
        Ok((rounds, stats_of_any(endpoint, &replicas).await))
    };
    let limit = args.node.timeout.unwrap_or(Duration::from_secs(30));
    tokio::select! {
        result = timed => result,
        error = all_lost(&replicas, limit) => Err(error),
    }
}

async fn echo(pipe: &mut Pipe, tensor: Tensor, buffers: Vec<TensorMut>) -> Result<Tensor> {
    if !buffers.is_empty() {
        pipe.post(buffers);
    }
    pipe.send(Message::new().with_tensor("x", tensor)).await?;
    let reply = pipe.recv().await?.ok_or_else(|| wrong("the server finished without an echo"))?;
    reply.tensor("x").cloned()
}

/// `echo` gets the tensor, and on a GPU a buffer for the reply.
async fn time(
    args: &Args,
    tensor: &Tensor,
    mut echo: impl AsyncFnMut(Tensor, Vec<TensorMut>) -> Result<Tensor>,
) -> Result<Vec<f64>> {
    let source = args.device.take_in(tensor.clone()).await?;
    let (began, mut rounds) = (Instant::now(), Vec::new());
    let enough = |done: usize| match args.rounds {
        Some(rounds) => done >= rounds.get(),
        None => done >= ENOUGH.0 && began.elapsed() >= ENOUGH.1,
    };
    while !enough(rounds.len()) {
        // A new one each round, so that an earlier echo cannot pass for this one.
        let mut buffers = Vec::new();
        if args.device.is_gpu() {
            buffers.push(args.device.zeros(tensor.spec()).await?);
        }
        let start = Instant::now();
        let reply = echo(source.clone(), buffers).await?;
        rounds.push(start.elapsed().as_secs_f64());
        let reply = reply.to_host().await?;
        let sent = tensor.clone();
        let verify = move || verify(&sent, &reply);
        // A long comparison must not keep the connection waiting.
        if args.bytes > 1 << 20 { blocking(verify).await? } else { verify()? }
    }
    Ok(rounds)
}

/// A lossy echo may be off by a step of its encoding, for values within ±1.
fn verify(sent: &Tensor, reply: &Tensor) -> Result<()> {
    let step = match sent.encoding() {
        Encoding::Exact if reply == sent => return Ok(()),
        Encoding::F16 => 1.0 / 2048.0,
        Encoding::BF16 => 1.0 / 256.0,
        Encoding::Int8 => 1.0 / 127.0,
        _ => return Err(wrong("the echo differs from what was sent")),
    };
    let mut pairs = sent.as_slice::<f32>()?.iter().zip(reply.as_slice::<f32>()?);
    let close = reply.spec() == sent.spec() && pairs.all(|(sent, got)| (sent - got).abs() <= step);
    close.then_some(()).ok_or_else(|| wrong("the echo differs by more than its encoding allows"))
}

fn report(args: &Args, mut rounds: Vec<f64>, stats: &Stats) -> Result<()> {
    let (count, first) = (rounds.len(), rounds[0]);
    let slowest = rounds.iter().copied().fold(first, f64::max);
    // The first round pays for finding the link's rate, so it counts only if it is alone.
    let steady = &mut rounds[usize::from(count > 1)..];
    steady.sort_by(f64::total_cmp);
    let p50 = steady[(steady.len() - 1) / 2].midpoint(steady[steady.len() / 2]);
    let p99 = steady[(steady.len() * 99).div_ceil(100) - 1];
    let rate = |seconds: f64| 2.0 * args.bytes as f64 / seconds / 1e6;
    // Small tensors take the network even where memory is shared.
    let path =
        if stats.shared_bytes_sent() > 0 { DataPath::SharedMemory } else { DataPath::Network };
    if args.json {
        return say(json!({
            "bytes": args.bytes,
            "rounds": count,
            "p50_us": p50 * 1e6,
            "p99_us": p99 * 1e6,
            "max_us": slowest * 1e6,
            "mb_per_s": rate(p50),
            "first_mb_per_s": rate(first),
            "data_path": path.to_string(),
            "carrier": stats.carrier().to_string(),
            "device": args.device.to_string(),
            "lanes": stats.lanes(),
        }));
    }
    let how = match (path, stats.lanes()) {
        (DataPath::SharedMemory, _) => "through shared memory".to_owned(),
        (_, 1) => "encrypted, on 1 lane".to_owned(),
        (_, lanes) => format!("encrypted, on {lanes} lanes"),
    };
    let over = if stats.carrier() == Carrier::Tcp && path == DataPath::Network {
        ", over TCP"
    } else {
        ""
    };
    let on = if args.device.is_gpu() { format!(" on {}", args.device) } else { String::new() };
    say(format!("{count} verified echoes of {} bytes{on}, {how}{over}", args.bytes))?;
    say(format!(
        "round trip: {:.3} ms median, {:.3} ms p99, {:.3} ms at most",
        p50 * 1e3,
        p99 * 1e3,
        slowest * 1e3
    ))?;
    say(format!("throughput: {:.1} MB/s ({:.1} MB/s in the first round)", rate(p50), rate(first)))
}

pub(crate) fn random(shape: &[usize]) -> Result<Tensor> {
    let (mut tensor, mut rng) =
        (TensorMut::zeros(DType::F32, shape)?, rand::make_rng::<SmallRng>());
    tensor.as_mut_slice::<f32>()?.fill_with(|| rng.random_range(-1.0..1.0));
    Ok(tensor.freeze())
}

fn wrong(text: &str) -> Error {
    Error::new(ErrorKind::Protocol, text)
}
