//! What the soak's processes have reported, and the verdict on it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{plan::Plan, waits::Report};
use crate::report;

#[derive(Default)]
pub struct Ledger {
    /// By server and life: each cell whose add has a sure outcome, and whether it was applied.
    adds: HashMap<(u32, u32), Vec<(usize, bool)>>,
    audited: usize,
    /// By what was waited for: the successes and the failures.
    waits: BTreeMap<String, [u64; 2]>,
    /// When each process last succeeded at each kind of wait.
    progress: BTreeMap<(String, String), Option<Instant>>,
    gauges: BTreeMap<String, Vec<[u64; 3]>>,
    faults: Vec<String>,
    /// The latest events, to explain a failure.
    history: VecDeque<(Instant, String)>,
}

impl Ledger {
    pub fn record(&mut self, plan: &Plan, report: Report) {
        match report {
            Report::Add { server, life, cell, applied } => {
                self.adds.entry((server, life)).or_default().push((cell, applied))
            }
            Report::Waited { what, ok } => {
                self.waits.entry(what.clone()).or_default()[usize::from(!ok)] += 1;
                if !what.contains("connect") {
                    let last = self.progress.entry((plan.name(), what)).or_default();
                    *last = ok.then(Instant::now).or(*last);
                }
            }
            Report::Gauges(gauges) if plan.rank == 0 => {
                self.gauges.entry(plan.name()).or_default().push(gauges)
            }
            Report::Gauges(_) => {}
            Report::Failed(text) => self.note(format!("{}: {text}", plan.name())),
            Report::Fault(text) => {
                eprintln!("{}: {text}", plan.name());
                self.faults.push(format!("{}: {text}", plan.name()));
            }
        }
    }

    pub fn note(&mut self, event: String) {
        if !self.history.iter().take(4).any(|(_, last)| *last == event) {
            self.history.truncate(60);
            self.history.push_front((Instant::now(), event));
        }
    }

    pub fn print_history(&self) {
        for (time, event) in self.history.iter().rev() {
            eprintln!("{:.1?} ago: {event}", time.elapsed());
        }
    }

    /// Whether the group has met, which is the last part of the start. If so, the gauges begin now.
    pub fn end_start(&mut self) -> bool {
        let has_met = self.waits.get("all-reduce").is_some_and(|[ok, _]| *ok > 0);
        if has_met {
            self.gauges.clear();
        }
        has_met
    }

    pub fn take_adds(&mut self, server: u32, life: u32) -> Vec<(usize, bool)> {
        let adds = self.adds.remove(&(server, life)).unwrap_or_default();
        self.audited += adds.iter().filter(|(_, applied)| *applied).count();
        adds
    }

    /// Prints the counts. Fails on any fault, on growth, or on a role that was idle for the last `calm`.
    pub fn conclude(&mut self, calm: Duration) -> Result<()> {
        let waits = self
            .waits
            .iter()
            .map(|(what, [ok, failed])| [what.clone(), ok.to_string(), failed.to_string()]);
        println!(
            "{}",
            report::table(["Wait", "Succeeded", "Failed in time"], &Vec::from_iter(waits))
        );
        let mut rows = Vec::new();
        for (name, samples) in &self.gauges {
            let quarter = samples.len() / 4;
            let (calm_start, calm_end) = (&samples[3..8], &samples[samples.len() - 7..]);
            // Memory may grow until buffers reach their size. The others must come back to their start.
            let gauges = [
                (
                    "resident KiB",
                    &samples[quarter..2 * quarter],
                    &samples[3 * quarter..],
                    1.2,
                    4096.0,
                ),
                ("tasks", calm_start, calm_end, 1.0, 1.0),
                ("descriptors", calm_start, calm_end, 1.0, 1.0),
            ];
            for (gauge, (what, early, late, factor, slack)) in gauges.into_iter().enumerate() {
                // A transfer has tasks and descriptors of its own while it lasts. A leak raises the least.
                let level = |samples: &[[u64; 3]]| {
                    let values = samples.iter().map(|sample| sample[gauge] as f64);
                    let level = match what {
                        "resident KiB" => report::median(values.collect()),
                        _ => values.reduce(f64::min),
                    };
                    level.unwrap_or(0.0)
                };
                let (early, late) = (level(early), level(late));
                if late > early * factor + slack {
                    self.faults.push(format!("{name}: {what} grew from {early} to {late}"));
                }
                rows.push([format!("{name}, {what}"), early.to_string(), late.to_string()]);
            }
        }
        println!("{}", report::table(["Level", "Early", "Late"], &rows));
        let stuck =
            self.progress.iter().filter(|(_, last)| last.is_none_or(|last| last.elapsed() > calm));
        self.faults.extend(stuck.map(|((name, what), _)| {
            format!("{name}: no {what} succeeds after the faults have ended")
        }));
        println!(
            "{} acknowledged adds were audited, and {} faults found",
            self.audited,
            self.faults.len()
        );
        if !self.faults.is_empty() {
            self.print_history();
        }
        ensure!(self.faults.is_empty() && self.audited > 0, "the soak failed: {:#?}", self.faults);
        Ok(())
    }
}
