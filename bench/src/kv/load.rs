//! A KV server's memory under many large calls, and how soon it answers during slow work.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rand::RngExt;
use tensorduct::kv::{Init, Rule, Table, TableSpec};
use tensorduct::{DType, Tensor};
use tokio::time::sleep;

use super::server::KvServer;
use crate::command;
use crate::report::{self, at_most};

const WIDTH: usize = 128;
const ROWS_IN_A_MIB: usize = (1 << 20) / (WIDTH * size_of::<f32>());

const CLIENTS: usize = 48;
const MOST_MIB: f64 = 1400.0;
const SLOWEST: Duration = Duration::from_millis(250);

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    let program = command::build()?;
    let mut verdicts = Vec::new();
    for (case, pushes) in [("pull", false), ("push", true)] {
        let peak = crowd(&program, pushes).await?;
        println!("{CLIENTS} clients each {case} 64 MiB: the server peaks at {peak} MiB.");
        verdicts.push(at_most(case, "peak ÷ 1,400 MiB", peak as f64 / MOST_MIB, 1.0));
    }
    for (case, slowest) in stalls(&program).await? {
        println!("The slowest small pull during {case} takes {slowest:.1?}.");
        verdicts.push(at_most(case, "slowest ÷ 250 ms", slowest.div_duration_f64(SLOWEST), 1.0));
    }
    println!("\n{}", report::bars(&verdicts));
    Ok(())
}

fn table(name: &str, rows: usize) -> TableSpec {
    TableSpec::new(name, DType::F32, &[rows, WIDTH])
}

fn ones(rows: usize) -> Result<Tensor> {
    Ok(Tensor::from_vec(&[rows, WIDTH], vec![1.0_f32; rows * WIDTH])?)
}

/// The server's peak in MiB, when every client pulls or pushes a whole table at once.
async fn crowd(program: &Path, pushes: bool) -> Result<u64> {
    let (server, rows) = (KvServer::start(program)?, 64 * ROWS_IN_A_MIB);
    let open = async |_| {
        let spec = table("t", rows).init(Init::Constant(1.0));
        anyhow::Ok(server.client().await?.create(spec).await?)
    };
    let tables = try_join_all((0..CLIENTS).map(open)).await?;
    let (ids, update) = ((0..rows as i64).collect::<Vec<_>>(), ones(rows)?);
    if pushes {
        let push = async |table: &Table| anyhow::Ok(table.push(&ids, &update).await?.await?);
        try_join_all(tables.iter().map(push)).await?;
    }
    let (readers, expected) = if pushes { (1, 1.0 + CLIENTS as f32) } else { (CLIENTS, 1.0) };
    let check = async |table: &Table| {
        let pulled = table.pull(&ids).await?;
        ensure!(pulled.as_slice::<f32>()?.iter().all(|&value| value == expected), "wrong rows");
        Ok(())
    };
    try_join_all(tables[..readers].iter().map(check)).await?;
    server.memory("VmHWM")
}

/// The slowest answer to another client during each kind of slow work.
async fn stalls(program: &Path) -> Result<[(&'static str, Duration); 3]> {
    let server = KvServer::start(program)?;
    let kv = server.client().await?;
    let small = server.client().await?.create(table("small", 1)).await?;

    let rows = 2_000_000;
    let create = async { Ok(kv.create(table("adam", rows).rule(Rule::adam(0.01))).await?) };
    let (adam, creating) = slowest_pull(&small, create).await?;
    let update = ones(2 * ROWS_IN_A_MIB)?;
    let ids: Vec<i64> =
        (0..update.shape()[0]).map(|_| rand::rng().random_range(0..rows as i64)).collect();
    let push = async { Ok(adam.push(&ids, &update).await?.await?) };
    let ((), pushing) = slowest_pull(&small, push).await?;

    kv.create(table("large", 2048 * ROWS_IN_A_MIB).init(Init::Constant(1.0))).await?;
    let before = server.memory("VmRSS")?;
    let delete = async {
        kv.delete("large").await?;
        // The memory goes back after the call has returned.
        let began = Instant::now();
        while server.memory("VmRSS")? + 2000 > before {
            ensure!(began.elapsed().as_secs() < 60, "the table's memory is not freed");
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    let ((), deleting) = slowest_pull(&small, delete).await?;
    Ok([
        ("the creation of an Adam table of 2 million rows", creating),
        ("a first scattered push to it", pushing),
        ("the deletion of 2 GiB", deleting),
    ])
}

/// Pulls from `small` again and again while `work` runs.
async fn slowest_pull<T>(
    small: &Table,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, Duration)> {
    let done = std::cell::Cell::new(false);
    let work = async {
        let result = work.await;
        done.set(true);
        result
    };
    let pulls = async {
        let mut slowest = Duration::ZERO;
        while !done.get() {
            let began = Instant::now();
            small.pull(&[0]).await?;
            slowest = slowest.max(began.elapsed());
            sleep(Duration::from_millis(1)).await;
        }
        Ok(slowest)
    };
    tokio::try_join!(work, pulls)
}
