//! Keyed tables beside dense ones, and what one takes to grow.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command;
use crate::report::{self, at_least, at_most};
use crate::suites::dgl::{best, median, millions};

const LARGE_TABLE: u64 = 10_000_000;

/// That of `kv bench`'s rows by default.
const ROW_BYTES: f64 = 512.0;

#[derive(clap::Args)]
pub struct Options {
    /// How many times each kind of table runs
    #[arg(long, value_name = "N", default_value = "9")]
    repeats: NonZeroUsize,
}

pub fn run(options: &Options) -> Result<()> {
    let program = command::build()?;
    let keyed = |rows, batch| command::kv_bench_with(&program, rows, batch, &["--keyed"]);
    let (mut figures, mut bars) = (Vec::new(), Vec::new());
    for batch in [1000, 100_000] {
        let pair =
            |_| Ok([command::kv_bench(&program, 1_000_000, batch)?, keyed(1_000_000, batch)?]);
        let pairs = (0..options.repeats.get()).map(pair).collect::<Result<Vec<_>>>()?;
        for op in ["pull", "push"] {
            let (case, key) = (format!("{op} {batch}"), format!("{op}_rows_per_s"));
            let rate = |kind: usize| median(pairs.iter().map(|pair| pair[kind][&key].as_f64()));
            figures.push([case.clone(), millions(rate(1)?), millions(rate(0)?)]);
            // The machine's speed drifts, so each run is held against its own neighbour.
            let ratio =
                |[dense, keyed]: &[Value; 2]| Some(keyed[&key].as_f64()? / dense[&key].as_f64()?);
            bars.push(at_least(&case, "keyed ÷ dense", median(pairs.iter().map(ratio))?, 0.7));
        }
    }
    for batch in [1000, 100_000] {
        let runs = [keyed(LARGE_TABLE, batch)?, keyed(LARGE_TABLE, batch)?];
        let worst = |key| best(&runs, key).context("kv bench printed no figure");
        let case = format!("10 million rows, {batch} at a time");
        // All of the server's memory counts: its program, and the calls in flight.
        let beyond = worst("server_peak_bytes")? / LARGE_TABLE as f64 - ROW_BYTES;
        bars.push(at_most(&case, "bytes for a row beyond its values", beyond, 48.0));
        let slowest = worst("fill_max_us")? / 1000.0;
        bars.push(at_most(&case, "ms of the slowest call while it grows", slowest, 250.0));
    }
    let table = report::table(["Million rows/s", "Keyed", "Dense"], &figures);
    println!("{table}\n{}", report::bars(&bars));
    Ok(())
}
