//! `tensorduct group bench`: times one collective operation on `f32`, and verifies its results.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Instant,
};

use clap::ValueEnum;
use serde_json::json;
use tensorduct::{
    Address, DType, Encoding, Endpoint, Rank, Result, Tensor, TensorMut,
    group::{Group, GroupConfig, ReduceOp},
};

use super::values;
use crate::{
    common::{Node, as_client, blocking, say},
    device::Memory,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where the ranks meet; rank 0 listens on that port
    #[arg(long, value_name = "HOST:PORT")]
    meet: Address,
    /// The operation to time
    #[arg(long, value_enum, default_value_t = Op::AllReduce)]
    op: Op,
    /// The size of the tensor; for all-gather and reduce-scatter, of all ranks' parts together
    #[arg(long, value_name = "N", default_value_t = 40_000_000)]
    bytes: usize,
    /// How many times to run it; the first is left out of the median
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rounds: u32,
    /// How the elements travel: exact, f16, bf16 or int8
    #[arg(long, value_name = "E", default_value_t = Encoding::Exact)]
    encoding: Encoding,
    /// Where the tensors lie: cpu, cuda or cuda:N
    #[arg(long, value_name = "D", default_value_t)]
    device: Memory,
    /// Use an elastic group, instead of a fixed one
    #[arg(long)]
    elastic: bool,
    /// Have rank 0 print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Node,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Op {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
}

/// One rank's part in the benchmark.
#[derive(Clone, Copy)]
struct Job {
    op: Op,
    encoding: Encoding,
    memory: Memory,
    rank: u32,
    size: u32,
    /// The elements of the whole tensor.
    len: usize,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let rank = Rank::from_env()?;
    let (rank, size) = (rank.rank(), rank.world_size());
    let mut len = args.bytes / size_of::<f32>();
    if matches!(args.op, Op::AllGather | Op::ReduceScatter) {
        len -= len % size as usize;
    }
    let job = Job { op: args.op, encoding: args.encoding, memory: args.device, rank, size, len };
    job.memory.check().await?;
    let endpoint = args.node.endpoint()?;
    let seconds = as_client(&endpoint, async {
        let group = join(&endpoint, &args, job).await?;
        let seconds = job.time_rounds(&group, args.rounds).await;
        group.leave().await;
        seconds
    })
    .await?;
    if rank == 0 { report(&args, job, &seconds) } else { Ok(()) }
}

async fn join(endpoint: &Endpoint, args: &Args, job: Job) -> Result<Group> {
    let ip = match args.meet.host().parse::<IpAddr>() {
        Ok(ip) if ip.is_loopback() => ip,
        Ok(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    let mut config = GroupConfig::new(job.size).rank(job.rank).elastic(args.elastic);
    if let Some(timeout) = args.node.timeout {
        config = config.join_timeout(timeout);
    }
    let (port, meet) = match job.rank {
        0 => (args.meet.port(), None),
        _ => (0, Some(args.node.server(&args.meet)?)),
    };
    let group = Group::join(endpoint, SocketAddr::new(ip, port), meet, config).await?;
    Ok(group.with_encoding(job.encoding))
}

impl Job {
    /// How long the slowest rank took in each round.
    async fn time_rounds(self, group: &Group, rounds: u32) -> Result<Vec<f64>> {
        let len = if self.op == Op::AllGather { self.part_len() } else { self.len };
        let mut tensor = TensorMut::zeros(DType::F32, &[len])?;
        let mut seconds = Vec::new();
        for round in 0..rounds {
            tensor = blocking(move || {
                values::fill(tensor.as_mut_slice()?, round, self.rank);
                Ok(tensor)
            })
            .await?;
            tensor = self
                .memory
                .take_in(tensor.freeze())
                .await?
                .try_into_mut()
                .expect("it has one owner");
            group.barrier().await?;
            let began = Instant::now();
            let (whole, received) = self.operate(group, tensor).await?;
            seconds.push(began.elapsed().as_secs_f64());
            // Checking takes the processor from ranks on this host that are still being timed.
            group.barrier().await?;
            let whole = if self.memory.is_gpu() { whole.to_host().await? } else { whole };
            tensor = blocking(move || self.check(round, whole, &received)).await?;
        }
        let exact = group.with_encoding(Encoding::Exact);
        if matches!(self.op, Op::AllReduce | Op::Broadcast) {
            exact.sync_checked([("the last result", &mut tensor)]).await?;
        }
        let mut slowest = TensorMut::from_vec(&[seconds.len()], seconds)?;
        exact.all_reduce(&mut slowest, ReduceOp::Max).await?;
        Ok(slowest.as_mut_slice()?.to_vec())
    }

    /// Returns `tensor`, and what was received beside it.
    async fn operate(self, group: &Group, mut tensor: TensorMut) -> Result<(Tensor, Vec<Tensor>)> {
        match self.op {
            Op::AllReduce => drop(group.all_reduce(&mut tensor, ReduceOp::Sum).await?),
            Op::Broadcast => drop(group.broadcast(&mut tensor, 0).await?),
            Op::AllGather | Op::ReduceScatter => {}
        }
        let tensor = tensor.freeze();
        let received = match self.op {
            Op::AllReduce | Op::Broadcast => Vec::new(),
            Op::AllGather => group.all_gather(tensor.clone()).await?.into_tensors(),
            Op::ReduceScatter => {
                let part = |rank| tensor.rows(rank * self.part_len()..(rank + 1) * self.part_len());
                let parts = (0..self.size as usize).map(part).collect::<Result<Vec<_>>>()?;
                group.reduce_scatter(parts, ReduceOp::Sum).await?.into_tensors()
            }
        };
        Ok((tensor, received))
    }

    /// Returns a tensor for the next round.
    fn check(self, round: u32, tensor: Tensor, received: &[Tensor]) -> Result<TensorMut> {
        let check = |result: &Tensor, ranks, first| {
            values::check(result.as_slice()?, round, ranks, first, self.encoding)
        };
        match self.op {
            Op::AllReduce => check(&tensor, 0..self.size, 0)?,
            Op::Broadcast => check(&tensor, 0..1, 0)?,
            Op::AllGather => {
                (0..).zip(received).try_for_each(|(rank, part)| check(part, rank..rank + 1, 0))?;
            }
            Op::ReduceScatter => {
                check(&received[0], 0..self.size, self.rank as usize * self.part_len())?;
            }
        }
        tensor.try_into_mut().or_else(|shared| TensorMut::zeros(DType::F32, shared.shape()))
    }

    fn part_len(self) -> usize {
        self.len / self.size as usize
    }
}

fn report(args: &Args, job: Job, seconds: &[f64]) -> Result<()> {
    let mut later = seconds[1.min(seconds.len() - 1)..].to_vec();
    later.sort_by(f64::total_cmp);
    let median = (later[later.len() / 2] + later[(later.len() - 1) / 2]) / 2.0;
    let op = args.op.to_possible_value().expect("none is hidden");
    let (op, bytes) = (op.get_name(), job.len * size_of::<f32>());
    if args.json {
        return say(json!({
            "op": op,
            "bytes": bytes,
            "ranks": job.size,
            "encoding": job.encoding.to_string(),
            "device": job.memory.to_string(),
            "p50_us": median * 1e6,
            "rounds_us": Vec::from_iter(seconds.iter().map(|seconds| (seconds * 1e6).round())),
        }));
    }
    say(format!(
        "{op} of {bytes} bytes among {} ranks: {:.3} ms in the median round, {:.1} MB/s",
        job.size,
        median * 1e3,
        bytes as f64 / median / 1e6
    ))
}
