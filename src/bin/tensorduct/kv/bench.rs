//! `tensorduct kv bench`.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::SmallRng};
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
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (rows, dim, batch) = (args.rows.get(), args.dim.get(), args.batch.get());
    let update = random(&[batch, dim])?;
    // The figures are to stand for a server on another host.
    let node = Node::without_shared_memory();
    let server = LocalServer::start(&["kv", "serve", "--clients", "1"], &node).await?;
    let endpoint = Endpoint::with_config(server.credentials.clone(), node.config())?;
    let (pull, push, peak) = as_client(&endpoint, async {
        let kv = Client::connect(&endpoint, 0, [&server.address]).await?;
        let init = Init::Uniform { low: -1.0, high: 1.0, seed: rand::random() };
        let table = kv.create(TableSpec::new("bench", DType::F32, &[rows, dim]).init(init)).await?;
        let pull = rate(rows, batch, async |ids| table.pull(ids).await.map(drop)).await?;
        let push =
            rate(rows, batch, async |ids| Ok(table.push(ids, &update).await?.await?)).await?;
        verify(&table, &update.rows(0..batch.min(rows))?).await?;
        Ok((pull, push, server.peak_memory()))
    })
    .await?;
    if args.json {
        return say(
            json!({"pull_rows_per_s": pull, "push_rows_per_s": push, "server_peak_bytes": peak}),
        );
    }
    say(format!(
        "batches of {batch} from a table of {rows} x {dim} f32, one at a time, encrypted over loopback"
    ))?;
    say(format!("pull: {pull:.0} rows/s\npush: {push:.0} rows/s, each until it is applied"))
}

/// Rows a second, not counting the time to choose them.
async fn rate(
    rows: usize,
    batch: usize,
    mut operation: impl AsyncFnMut(&[i64]) -> Result<()>,
) -> Result<f64> {
    let (mut rng, mut ids) = (rand::make_rng::<SmallRng>(), vec![0; batch]);
    let (mut batches, mut spent) = (0, Duration::ZERO);
    while spent < MEASURE {
        ids.fill_with(|| rng.random_range(0..rows) as i64);
        let start = Instant::now();
        operation(&ids).await?;
        batches += 1;
        if batches > WARM_UP {
            spent += start.elapsed();
        }
    }
    Ok(((batches - WARM_UP) * batch) as f64 / spent.as_secs_f64())
}

async fn verify(table: &Table, update: &Tensor) -> Result<()> {
    let ids: Vec<i64> = (0..update.shape()[0] as i64).collect();
    let before = table.pull(&ids).await?;
    table.push(&ids, update).await?;
    let sums =
        before.as_slice::<f32>()?.iter().zip(update.as_slice::<f32>()?).map(|(old, new)| old + new);
    if !sums.eq(table.pull(&ids).await?.as_slice::<f32>()?.iter().copied()) {
        return Err(Error::new(ErrorKind::Protocol, "a pull does not show the push before it"));
    }
    Ok(())
}
