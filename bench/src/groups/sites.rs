//! `group bench` beside gloo, on sites that `bench/wan/sites` emulates.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tensorduct::ClusterKey;

use crate::command;
use crate::report::{self, at_least, at_most};

/// Where rank 0 listens.
pub const MEET: &str = "10.77.0.1:30050";

const SLOW_SITE: &str = "400/400/400/100,20,0,20";

/// Each has a name, the links, the arguments of both programs, further ones of ours, and the least
/// ratio of our speed to gloo's.
const CASES: [(&str, &str, &str, &str, f64); 7] = [
    ("all-reduce, near", "near", "", "", 1.4),
    ("all-reduce, far", "far", "", "", 2.6),
    ("all-reduce, rough", "rough", "", "", 5.2),
    ("all-reduce in int8, rough", "rough", "", "--encoding int8", 13.0),
    ("broadcast, far", "far", "--op broadcast", "", 2.1),
    ("all-reduce of 1 KiB, far", "far", "--bytes 1024", "", 4.0),
    ("all-reduce, one slow site", SLOW_SITE, "", "", 1.25),
];

#[derive(clap::Args)]
pub struct Options {
    /// A Python that has PyTorch
    #[arg(long, value_name = "PROGRAM")]
    python: PathBuf,
    /// How many sites there are
    #[arg(long, value_name = "N", default_value_t = 4)]
    sites: u32,
    /// How many times each program runs the operation; the first is left out
    #[arg(long, value_name = "N", default_value_t = 6)]
    rounds: u32,
    /// Run only the cases whose name contains this
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    only: String,
}

/// What rank 0 printed, and the share of all packets that a full queue dropped.
pub struct Run {
    pub json: Value,
    pub dropped: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let program = command::build()?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/gloo_collectives.py");
    let time = |profile: &str, program: &[&Path], flags: &str| {
        let flags = format!("--rounds {} {flags}", options.rounds);
        let command = program.iter().map(OsString::from);
        let run = on_sites(
            options.sites,
            profile,
            command.chain(flags.split_whitespace().map(Into::into)),
        )?;
        anyhow::Ok((run.json["p50_us"].as_f64().context("no time is printed")? / 1e6, run.dropped))
    };
    let ours = [&program, Path::new("group"), Path::new("bench")];
    let (mut figures, mut bars) = (Vec::new(), Vec::new());
    for (name, profile, flags, own_flags, bar) in CASES {
        if !name.contains(&options.only) {
            continue;
        }
        let own_flags = format!("--meet {MEET} --json {flags} {own_flags}");
        let (gloo, _) = time(profile, &[&options.python, &script], flags)?;
        let (fixed, dropped) = time(profile, &ours, &own_flags)?;
        let (elastic, elastic_dropped) = time(profile, &ours, &format!("{own_flags} --elastic"))?;
        let dropped = dropped.max(elastic_dropped);
        bars.push(at_least(name, "speed ÷ gloo's", gloo / fixed, bar));
        bars.push(at_most(name, "share dropped at the queues", dropped, 0.03));
        if flags.is_empty() {
            bars.push(at_least(name, "speed of elastic ÷ fixed", fixed / elastic, 0.9));
        }
        let [gloo, fixed, elastic] = [gloo, fixed, elastic].map(|seconds| format!("{seconds:.3}"));
        figures.push([name.to_owned(), fixed, elastic, gloo, format!("{:.1}%", dropped * 100.0)]);
    }
    let headings = ["Case", "Fixed, s", "Elastic, s", "gloo, s", "Queue drops"];
    println!("{}\n{}", report::table(headings, &figures), report::bars(&bars));
    Ok(())
}

/// Runs `command` once at each of so many sites, with a key in its environment.
pub fn on_sites(
    count: u32,
    profile: &str,
    command: impl IntoIterator<Item = OsString>,
) -> Result<Run> {
    let scratch = tempfile::tempdir()?;
    let key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&key)?;
    let wan = Path::new(env!("CARGO_MANIFEST_DIR")).join("wan");
    let mut sites = Command::new(wan.join("sites"));
    sites.args([&count.to_string(), profile]).arg(wan.join("ranks")).args(command);
    let output = sites.env("TENSORDUCT_KEY_FILE", key).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{sites:?} failed: {errors}");

    // "sites: 9 packets, 1 lost, 2 dropped at a full queue; ..."
    let summary = errors.lines().rfind(|line| line.starts_with("sites: ")).context("no summary")?;
    let counts: Vec<f64> = summary.split(' ').filter_map(|word| word.parse().ok()).collect();
    let json = serde_json::from_slice(&output.stdout).context("rank 0 printed no JSON")?;
    Ok(Run { json, dropped: counts[2] / counts[0] })
}
