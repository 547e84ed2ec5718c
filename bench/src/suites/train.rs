//! The accuracy and the time of `examples/train`, on one host and with its KV servers far away.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tensorduct::ClusterKey;

use super::dgl::best;
use crate::command::json_lines;
use crate::helper::Helper;
use crate::network::Network;
use crate::report::{self, at_least, at_most};

#[derive(clap::Args)]
pub struct Options {
    /// A directory with Cora's edges.csv and nodes.safetensors
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Also train across the `region` link, with exact and int8 pushes; needs root
    #[arg(long)]
    wan: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let mut build = Command::new("cargo");
    build
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .args("build --release --example train --message-format json".split(' '));
    let built = json_lines(&mut build)?;
    let program = built
        .iter()
        .find_map(|line| line["executable"].as_str())
        .context("cargo built no program")?;
    let mut rows = Vec::new();
    let mut train = |label: &str, seeds: u32, command: &dyn Fn() -> Command| {
        let (mut accuracies, mut longest) = (Vec::new(), 0.0_f64);
        for seed in 0..seeds {
            let start = Instant::now();
            let lines = json_lines(
                command().arg("--data").arg(&options.data).arg(format!("--seed={seed}")),
            )?;
            accuracies.push(
                100.0 * best(&lines, "test_accuracy").context("the run printed no accuracy")?,
            );
            longest = longest.max(start.elapsed().as_secs_f64());
        }
        let mean = accuracies.iter().sum::<f64>() / f64::from(seeds);
        rows.push([
            label.into(),
            format!("{mean:.1}"),
            format!("{accuracies:.1?}"),
            format!("{longest:.1}"),
        ]);
        anyhow::Ok((mean, longest))
    };
    let (mean, longest) = train("one host", 5, &|| Command::new(program))?;
    let mut bars = vec![
        at_least("one host", "mean test accuracy, %", mean, 79.0),
        at_most("one host", "longest run, s", longest, 15.0),
    ];

    if options.wan {
        let (network, scratch) = (Network::wan("region", "bbr")?, tempfile::tempdir()?);
        let key = scratch.path().join("cluster.key");
        ClusterKey::generate()?.save(&key)?;
        let serve = || {
            let flags = ["--role=kv", "--until-eof", &format!("--listen={}", network.listen)];
            Helper::start(behind(&network.server_prefix, program, &key).args(flags))
        };
        let mut servers = [serve()?, serve()?];
        let addresses =
            format!("{},{}", servers[0].line()?, servers[1].line()?).replace("listening on ", "");
        ensure!(!addresses.contains(' '), "the KV servers printed {addresses:?}");
        let mut across = |encoding| {
            train(&format!("region, {encoding} pushes"), 3, &|| {
                let mut command = behind(&network.client_prefix, program, &key);
                command.args(["--kv", &addresses, "--encoding", encoding]);
                command
            })
        };
        let gap = (across("exact")?.0 - across("int8")?.0).abs();
        bars.push(at_most("region", "points between int8 and exact", gap, 1.5));
    }
    println!(
        "{}\n{}",
        report::table(["", "Mean test accuracy, %", "By seed", "Longest run, s"], &rows),
        report::bars(&bars)
    );
    Ok(())
}

fn behind(prefix: &[String], program: &str, key: &Path) -> Command {
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).args([program, "--key"]).arg(key);
    command
}
