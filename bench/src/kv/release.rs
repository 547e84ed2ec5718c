//! Pulls, pushes, saves and restores, beside the command of an earlier commit.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use tensorduct::DType;
use tensorduct::kv::{Init, TableSpec};

use super::server::KvServer;
use crate::command;
use crate::report::{self, at_least};

/// Of `f32`, which makes 1 GB.
const SAVED_SHAPE: [usize; 2] = [2_000_000, 125];

/// Each server saves and restores this often, and its fastest time counts. A virtual machine may
/// hand free memory back to its host, and then takes many times as long for its first use of it.
const TRIES: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// An earlier `tensorduct` command, which `bench/build-at COMMIT --command` makes
    #[arg(long, value_name = "PROGRAM")]
    against: PathBuf,
    /// How many times each side runs
    #[arg(long, value_name = "N", default_value = "7")]
    repeats: NonZeroUsize,
}

/// One measurement, of which more is better.
struct Rate {
    case: String,
    value: f64,
    /// The least ratio to the earlier command's.
    bar: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let programs = [command::build()?, options.against.clone()];
    let mut cases: BTreeMap<String, (f64, [Vec<f64>; 2])> = BTreeMap::new();
    for repeat in 0..options.repeats.get() {
        for measure in [calls, snapshots] {
            // They take turns to go first.
            for side in [repeat % 2, 1 - repeat % 2] {
                for Rate { case, value, bar } in measure(&programs[side])? {
                    cases.entry(case).or_insert((bar, Default::default())).1[side].push(value);
                }
            }
        }
    }
    let (mut figures, mut bars) = (Vec::new(), Vec::new());
    for (case, (bar, sides)) in cases {
        let [ours, theirs] = sides.map(|rates| report::median(rates).expect("each side has run"));
        bars.push(at_least(&case, "this ÷ earlier", ours / theirs, bar));
        figures.push([case, format!("{ours:.2}"), format!("{theirs:.2}")]);
    }
    println!("{}\n{}", report::table(["Case", "This", "Earlier"], &figures), report::bars(&bars));
    Ok(())
}

fn calls(program: &Path) -> Result<Vec<Rate>> {
    let mut rates = Vec::new();
    for batch in [1000, 100_000] {
        let line = command::kv_bench(program, 1_000_000, batch)?;
        for op in ["pull", "push"] {
            let rate = line[format!("{op}_rows_per_s")].as_f64().context("no rate is printed")?;
            let case = format!("{op} {batch}, million rows/s");
            rates.push(Rate { case, value: rate / 1e6, bar: 0.95 });
        }
    }
    Ok(rates)
}

fn snapshots(program: &Path) -> Result<Vec<Rate>> {
    let server = KvServer::start(program)?;
    create_table(&server)?;
    let time = |op: &str| {
        let mut value = 0.0;
        for _ in 0..TRIES {
            let began = Instant::now();
            server.run(&format!("{op} s"))?;
            value = f64::max(value, 1.0 / began.elapsed().as_secs_f64());
        }
        Ok(Rate { case: format!("{op} 1 GB, GB/s"), value, bar: 0.8 })
    };
    ["save", "restore"].into_iter().map(time).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn create_table(server: &KvServer) -> Result<()> {
    let kv = server.client().await?;
    let init = Init::Uniform { low: -1.0, high: 1.0, seed: 1 };
    kv.create(TableSpec::new("t", DType::F32, &SAVED_SHAPE).init(init)).await?;
    Ok(kv.close().await?)
}
