//! `tensorduct kv bench`.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tensorduct::{
    DType, Endpoint, Error, ErrorKind, Result, Tensor,
    kv::{Client, Init, Table, TableSpec},
};

use crate::{
    bench::random,
    child::LocalServer,
    common::{Node, as_client, say},
};

const WARM_UP: usize = 3;
const MEASURE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The table's rows
    #[arg(long, value_name = "N", default_value = "1000000")]
    rows: NonZeroUsize,
    /// The f32 values in a row
    #[arg(long, value_name = "N", default_value = "128")]
    dim: NonZeroUsize,
    /// The random ids in a pull or push
    #[arg(long, value_name = "N", default_value = "1000")]
    batch: NonZeroUsize,
    /// Use a table that is keyed by random 64-bit ids, and fill it first
    #[arg(long)]
    keyed: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// The ids of the table's rows.
#[derive(Clone, Copy)]
struct Ids {
    rows: usize,
    /// For a keyed table.
    salt: Option<u64>,
}

impl Ids {
    fn of_row(self, row: usize) -> i64 {
        match self.salt {
            Some(salt) => SmallRng::seed_from_u64(salt ^ row as u64).random(),
            None => row as i64,
        }
    }
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (rows, dim, batch) = (args.rows.get(), args.dim.get(), args.batch.get());
    let update = random(&[batch, dim])?;
    // The figures are to stand for a server on another host.
    let node = Node::without_shared_memory();
    let server = LocalServer::start(&["kv", "serve", "--clients", "1"], &node).await?;
    let endpoint = Endpoint::with_config(server.credentials.clone(), node.config())?;
    let ids = Ids { rows, salt: args.keyed.then(rand::random) };
    let (pull, push, slowest_fill, peak) = as_client(&endpoint, async {
        let kv = Client::connect(&endpoint, 0, [&server.address]).await?;
        let spec = match args.keyed {
            true => TableSpec::keyed("bench", DType::F32, &[dim]),
            false => TableSpec::new("bench", DType::F32, &[rows, dim]),
        };
        let init = Init::Uniform { low: -1.0, high: 1.0, seed: rand::random() };
        let table = kv.create(spec.init(init)).await?;
        let slowest_fill = if args.keyed { Some(fill(&table, ids, batch).await?) } else { None };
        let pull = rate(ids, batch, async |ids| table.pull(ids).await.map(drop)).await?;
        let push = rate(ids, batch, async |ids| Ok(table.push(ids, &update).await?.await?)).await?;
        verify(&table, ids, &update.rows(0..batch.min(rows))?).await?;
        Ok((pull, push, slowest_fill, server.peak_memory()))
    })
    .await?;
    if args.json {
        let mut report =
            json!({"pull_rows_per_s": pull, "push_rows_per_s": push, "server_peak_bytes": peak});
        if let Some(slowest) = slowest_fill {
            report["fill_max_us"] = json!(slowest.as_micros());
        }
        return say(report);
    }
    let kind = if args.keyed { "keyed table" } else { "table" };
    say(format!(
        "batches of {batch} from a {kind} of {rows} x {dim} f32, one at a time, encrypted over loopback"
    ))?;
    if let Some(slowest) = slowest_fill {
        say(format!("fill: the slowest pull took {slowest:.1?} while the table grew"))?;
    }
    say(format!("pull: {pull:.0} rows/s\npush: {push:.0} rows/s, each until it is applied"))
}

/// Has a keyed table make all of its rows. Returns the time of the slowest call.
async fn fill(table: &Table, all: Ids, batch: usize) -> Result<Duration> {
    let mut slowest = Duration::ZERO;
    for first in (0..all.rows).step_by(batch) {
        let ids = Vec::from_iter((first..all.rows).take(batch).map(|row| all.of_row(row)));
        let start = Instant::now();
        table.pull(&ids).await?;
        slowest = slowest.max(start.elapsed());
        if table.contains(&ids[ids.len() - 1..]).await? != [true] {
            let text = format!("the server has no memory for more than {first} rows");
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
    }
    Ok(slowest)
}

/// Rows a second, not counting the time to choose them.
async fn rate(
    all: Ids,
    batch: usize,
    mut operation: impl AsyncFnMut(&[i64]) -> Result<()>,
) -> Result<f64> {
    let (mut rng, mut ids) = (rand::make_rng::<SmallRng>(), vec![0; batch]);
    let (mut batches, mut spent) = (0, Duration::ZERO);
    while spent < MEASURE {
        ids.fill_with(|| all.of_row(rng.random_range(0..all.rows)));
        let start = Instant::now();
        operation(&ids).await?;
        batches += 1;
        if batches > WARM_UP {
            spent += start.elapsed();
        }
    }
    Ok(((batches - WARM_UP) * batch) as f64 / spent.as_secs_f64())
}

async fn verify(table: &Table, all: Ids, update: &Tensor) -> Result<()> {
    let ids = Vec::from_iter((0..update.shape()[0]).map(|row| all.of_row(row)));
    let before = table.pull(&ids).await?;
    table.push(&ids, update).await?;
    let sums =
        before.as_slice::<f32>()?.iter().zip(update.as_slice::<f32>()?).map(|(old, new)| old + new);
    if !sums.eq(table.pull(&ids).await?.as_slice::<f32>()?.iter().copied()) {
        return Err(Error::new(ErrorKind::Protocol, "a pull does not show the push before it"));
    }
    Ok(())
}
