//! Against DGL, whose side is the scripts in `peers/`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::{self, json_lines};
use crate::report::{self, at_least, at_most};

const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Options {
    /// A Python that has DGL 1.1.3; docs/benchmarks.md says how to make one
    #[arg(long, value_name = "PATH")]
    python: PathBuf,
    /// How many times each side runs
    #[arg(long, value_name = "N", default_value = "5")]
    pub repeats: NonZeroUsize,
}

pub fn kv(options: &Options) -> Result<()> {
    let program = command::build()?;
    let ours = |rows, batch| command::kv_bench(&program, rows, batch);
    let mut runs = Vec::new();
    for _ in 0..options.repeats.get() {
        let dgl = options.script("dgl_kv.py", "--seconds 1 --repeats 1")?;
        let tables =
            [1_000_000, 10_000_000].map(|rows| [1000, 100_000].map(|batch| ours(rows, batch)));
        runs.push((dgl, tables.into_iter().flatten().collect::<Result<Vec<_>>>()?));
    }

    let (mut figures, mut bars) = (Vec::new(), Vec::new());
    for op in ["pull", "push"] {
        for (index, batch) in [1000, 100_000].into_iter().enumerate() {
            let case = format!("{op} {batch}");
            let dgl = median(runs.iter().map(|(lines, _)| {
                best(
                    lines.iter().filter(|line| line["op"] == op && line["batch"] == batch),
                    "rows_per_s",
                )
            }))?;
            let key = format!("{op}_rows_per_s");
            let rate =
                |index: usize| median(runs.iter().map(|(_, ours)| ours[index][&key].as_f64()));
            let (small, large) = (rate(index)?, rate(index + 2)?);
            figures.push([case.clone(), millions(small), millions(dgl), millions(large)]);
            bars.push(at_least(&case, "tensorduct ÷ DGL", small / dgl, 1.8));
            bars.push(at_least(&case, "10 million rows ÷ 1 million", large / small, 0.7));
        }
    }
    let peak = best(runs.iter().flat_map(|(_, ours)| &ours[2..]), "server_peak_bytes")
        .context("no peak memory")?;
    bars.push(at_most(
        "memory",
        "server peak ÷ (1.1 × table + 256 MiB)",
        peak / (1.1 * 1e7 * 512.0 + 256.0 * MIB),
        1.0,
    ));
    let headings = ["Million rows/s", "tensorduct", "DGL", "tensorduct, 10 × the table"];
    println!("{}\n{}", report::table(headings, &figures), report::bars(&bars));
    Ok(())
}

impl Options {
    /// The lines of a script with glibc's defaults, and again with glibc keeping freed memory.
    /// DGL is faster with one on some work and with the other on the rest.
    pub fn script(&self, name: &str, args: &str) -> Result<Vec<Value>> {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(name);
        let run = |tunables| {
            json_lines(
                Command::new(&self.python)
                    .arg(&script)
                    .args(args.split(' '))
                    .env("GLIBC_TUNABLES", tunables),
            )
        };
        Ok([run("")?, run(crate::runner::ALLOCATOR)?].concat())
    }
}

pub fn best<'a>(lines: impl IntoIterator<Item = &'a Value>, key: &str) -> Option<f64> {
    lines.into_iter().filter_map(|line| line[key].as_f64()).reduce(f64::max)
}

pub fn median(values: impl Iterator<Item = Option<f64>>) -> Result<f64> {
    values.collect::<Option<_>>().and_then(report::median).context("a run printed no figure")
}

pub fn millions(rate: f64) -> String {
    format!("{:.2}", rate / 1e6)
}
