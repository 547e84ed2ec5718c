//! What the crate reports through the `metrics` facade. `docs/metrics.md` is the manual.
//!
//! The recorder is looked up for each report, so one that is installed late misses only the past.

// Each feature uses only some of the metrics.
#![cfg_attr(not(all(feature = "group", feature = "kv")), allow(dead_code, unused_imports))]

pub(crate) mod catalog;
mod level;
#[cfg(feature = "prometheus")]
mod prometheus;
mod series;

pub(crate) use level::{Level, Portion};
#[cfg(feature = "prometheus")]
pub use prometheus::serve_metrics;
pub(crate) use series::{InFlight, Series, label_of};

/// Tells the recorder what each metric means, and what the gauges hold now.
pub(crate) fn announce() {
    series::stop_if_forked();
    catalog::ALL.iter().for_each(|metric| metric.describe());
    catalog::LEVELS.iter().for_each(|level| level.publish());
}
