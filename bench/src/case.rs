//! What a suite is made of.

use std::path::PathBuf;

use anyhow::Result;

use crate::network::Network;
use crate::worker::Flavor;
use crate::workload::Workload;

/// One table of the report.
pub struct Case {
    /// What `--only` matches.
    pub name: &'static str,
    pub title: &'static str,
    /// Sets up the network, afresh for each run. An error skips the case, and is printed as the reason.
    pub network: fn() -> Result<Network>,
    pub flavor: Flavor,
    pub unit: Unit,
    pub entries: Vec<Entry>,
    pub bars: Vec<Bar>,
}

/// One row of a case's table.
pub struct Entry {
    /// How the table and the bars refer to this row.
    pub label: &'static str,
    pub contender: &'static str,
    pub workload: Workload,
    /// Whether it runs at the same time as the row above, on the same network.
    pub joins: bool,
    /// Its runtime, if not the case's.
    pub flavor: Option<Flavor>,
    /// The program that runs both sides, if not this one.
    pub program: Option<PathBuf>,
}

impl Entry {
    pub fn new(label: &'static str, contender: &'static str, workload: Workload) -> Self {
        Self { label, contender, workload, joins: false, flavor: None, program: None }
    }

    /// The same workload for each contender, labelled with the contender's name.
    pub fn each(contenders: &[&'static str], workload: Workload) -> Vec<Self> {
        contenders.iter().map(|&contender| Self::new(contender, contender, workload)).collect()
    }
}

/// How a case shows the time of a round.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    MegabytesPerSecond,
    Microseconds,
    /// The 99th percentile of a run, where the others take its median.
    TailMicroseconds,
    CallsPerSecond,
}

/// A figure that the report holds against a target.
pub enum Bar {
    /// One row's speed divided by another's. Without a target it is only reported.
    Speed { of: &'static str, over: &'static str, at_least: Option<f64> },
    /// As `Speed`, for one round on a new connection, counted from 1.
    Round { number: usize, of: &'static str, over: &'static str, at_least: f64 },
    /// One row's 99th percentile divided by another's median.
    Tail { of: &'static str, over: &'static str, at_most: f64 },
    /// A row's speed divided by the link's bytes a second.
    Share { of: &'static str, link: f64, at_least: f64 },
    /// The highest share of packets that the link's queue dropped in any repeat.
    Dropped { of: &'static str, at_most: Option<f64> },
    /// Each side's highest peak memory in any repeat, against the payload plus `slack` bytes.
    Memory { of: &'static str, slack: u64 },
}
