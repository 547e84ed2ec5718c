//! `group bench` beside gloo, with every rank on this host.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tensorduct::ClusterKey;

use crate::command::{self, json_lines};
use crate::report::{self, at_least};

const RANKS: u32 = 4;

#[derive(clap::Args)]
pub struct Options {
    /// A Python that has PyTorch
    #[arg(long, value_name = "PROGRAM")]
    python: PathBuf,
    /// How many times each program runs
    #[arg(long, value_name = "N", default_value = "5")]
    repeats: NonZeroUsize,
}

pub fn run(options: &Options) -> Result<()> {
    let program = command::build()?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/gloo_collectives.py");
    let scratch = tempfile::tempdir()?;
    let key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&key)?;
    let (mut ours, mut gloo) = (Vec::new(), Vec::new());
    for _ in 0..options.repeats.get() {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let meet = format!("--meet=127.0.0.1:{port}");
        let arguments = ["group", "bench", "--json", &meet].map(OsStr::new);
        ours.push(seconds(&program, &arguments, port, &key)?);
        gloo.push(seconds(&options.python, &[script.as_os_str()], port, &key)?);
    }
    let [ours, gloo] = [ours, gloo].map(|runs| report::median(runs).expect("there was a run"));
    let figures = [("tensorduct", ours), ("gloo", gloo)];
    let figures = figures.map(|(label, seconds)| [label.into(), format!("{seconds:.3}")]);
    let bar = at_least("all-reduce, one host", "speed ÷ gloo's", gloo / ours, 1.0);
    println!(
        "{}\n{}",
        report::table(["40 MB all-reduce", "Seconds"], &figures),
        report::bars(&[bar])
    );
    Ok(())
}

/// Runs `program` as each rank, and returns the median time that rank 0 prints.
fn seconds(program: &Path, arguments: &[&OsStr], port: u16, key: &Path) -> Result<f64> {
    let run_rank = |rank: u32| {
        let mut command = Command::new(program);
        command.args(arguments).args(["--rounds", "10"]).env("TENSORDUCT_KEY_FILE", key);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", RANKS.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        json_lines(command.env("GLOO_SOCKET_IFNAME", "lo"))
    };
    let lines = std::thread::scope(|scope| {
        let ranks = Vec::from_iter((0..RANKS).map(|rank| scope.spawn(move || run_rank(rank))));
        let ranks = ranks.into_iter().map(|rank| rank.join().expect("it does not panic"));
        ranks.collect::<Result<Vec<_>>>()
    })?;
    let micros = lines[0].iter().find_map(|line| line["p50_us"].as_f64());
    Ok(micros.context("rank 0 printed no time")? / 1e6)
}
