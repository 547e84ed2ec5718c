//! Three replicas under steady load, each a process of its own.

pub mod cost;
mod counters;
mod crowd;
mod faults;
mod files;
pub mod replica;

use anyhow::Result;
use clap::ValueEnum;

use crate::report;

#[derive(clap::Args)]
pub struct Options {
    /// The cases to run [default: all]
    #[arg(value_enum)]
    cases: Vec<Case>,
    /// How many times to run each case, but for the rotations and the crowd
    #[arg(long, value_name = "N", default_value_t = 5)]
    repeats: usize,
    /// How many clients the crowd has
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    clients: usize,
    /// How many of them start in each second
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    arrivals: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    Lost,
    Restart,
    Rotation,
    Slow,
    Counters,
    Cost,
    Crowd,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let Options { cases, repeats, clients, arrivals } = options;
    let mut verdicts = Vec::new();
    for case in if cases.is_empty() { Case::value_variants() } else { cases } {
        verdicts.extend(match case {
            Case::Lost => faults::lost(*repeats).await?,
            Case::Restart => faults::restart(*repeats).await?,
            Case::Rotation => faults::rotation().await?,
            Case::Slow => faults::slow().await?,
            Case::Counters => counters::run().await?,
            Case::Cost => cost::run(*repeats).await?,
            Case::Crowd => crowd::run(*clients, *arrivals).await?,
        });
    }
    println!("\n{}", report::bars(&verdicts));
    Ok(())
}
