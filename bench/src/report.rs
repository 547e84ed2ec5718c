//! Medians and bars, as Markdown.

use std::time::Duration;

use crate::case::{Bar, Case, Unit};
use crate::runner::{Outcome, Row};

const MIB: f64 = (1 << 20) as f64;

/// One line of the table of bars.
pub type Verdict = [String; 5];

/// A case's table. The median is over the repeats, of each run's median without its first round.
pub fn medians(case: &Case, rows: &[Row]) -> String {
    let median_heading = match case.unit {
        Unit::MegabytesPerSecond => "Median, MB/s",
        Unit::Microseconds => "Median, µs",
        Unit::TailMicroseconds => "p99, µs",
        Unit::CallsPerSecond => "Median, calls/s",
    };
    let headings =
        ["", median_heading, "Range", "First round", "Client peak, MiB", "Server peak, MiB"];
    let mut text =
        table(headings, &rows.iter().map(|row| cells(case.unit, row)).collect::<Vec<_>>());
    for row in rows {
        if let Err(error) = &row.outcomes {
            text += &format!("\n{} failed: {error:#}\n", row.entry.label);
        }
    }
    text
}

fn cells(unit: Unit, row: &Row) -> [String; 6] {
    let show = |seconds: Option<f64>| match (seconds, unit) {
        (None, _) => "-".into(),
        (Some(seconds), Unit::MegabytesPerSecond) => format!("{:.0}", rate(row, seconds) / 1e6),
        (Some(seconds), Unit::CallsPerSecond) => {
            format!("{:.0}", row.entry.workload.messages_per_round() as f64 / seconds)
        }
        (Some(seconds), Unit::Microseconds | Unit::TailMicroseconds) => {
            format!("{:.1}", seconds * 1e6)
        }
    };
    let steady = steady_rounds(unit, row);
    let mut ends = [f64::min, f64::max].map(|pick| steady.iter().copied().reduce(pick));
    if let Unit::MegabytesPerSecond | Unit::CallsPerSecond = unit {
        ends.reverse();
    }
    let range = if steady.is_empty() { "-".into() } else { ends.map(show).join("-") };

    let [client, server] = peaks(row)
        .map(|peak| peak.map_or("-".into(), |bytes| format!("{:.0}", bytes as f64 / MIB)));
    [row.entry.label.into(), show(median(steady)), range, show(round(row, 1)), client, server]
}

/// Holds a case's rows against its bars. A skipped case has no rows.
pub fn verdicts(case: &Case, rows: &[Row]) -> Vec<Verdict> {
    let find = |label: &str| rows.iter().find(|row| row.entry.label == label);
    let speed =
        |label| find(label).and_then(|row| Some(rate(row, median(steady_rounds(case.unit, row))?)));
    let mut lines = Vec::new();
    let mut push = |what: String, ratio: Option<f64>, target: String, met: Option<bool>| {
        let result = match (ratio, met) {
            (None, _) => "not measured",
            (_, None) => "reported",
            (_, Some(true)) => "met",
            (_, Some(false)) => "MISSED",
        };
        let ratio = ratio.map_or("-".into(), |ratio| format!("{ratio:.3}"));
        lines.push([case.name.into(), what, ratio, target, result.into()]);
    };
    for bar in &case.bars {
        match *bar {
            Bar::Speed { of, over, at_least } => {
                let ratio = speed(of).zip(speed(over)).map(|(of, over)| of / over);
                let target = at_least.map_or("-".into(), |target| format!("≥ {target:.2}"));
                let met = ratio.zip(at_least).map(|(ratio, target)| ratio >= target);
                push(format!("speed of {of} ÷ {over}"), ratio, target, met);
            }
            Bar::Round { number, of, over, at_least } => {
                let time = |label| find(label).and_then(|row| round(row, number));
                let ratio = time(over).zip(time(of)).map(|(over, of)| over / of);
                push(
                    format!("round {number} of {of} ÷ {over}"),
                    ratio,
                    format!("≥ {at_least:.2}"),
                    ratio.map(|ratio| ratio >= at_least),
                );
            }
            Bar::Tail { of, over, at_most } => {
                let time =
                    |label, unit| find(label).and_then(|row| median(steady_rounds(unit, row)));
                let ratio = time(of, Unit::TailMicroseconds)
                    .zip(time(over, Unit::Microseconds))
                    .map(|(of, over)| of / over);
                push(
                    format!("p99 {of} ÷ median {over}"),
                    ratio,
                    format!("≤ {at_most:.2}"),
                    ratio.map(|ratio| ratio <= at_most),
                );
            }
            Bar::Share { of, link, at_least } => {
                let ratio = find(of).and_then(contested_rate).map(|speed| speed / link);
                push(
                    format!("speed of {of} ÷ the link"),
                    ratio,
                    format!("≥ {at_least:.2}"),
                    ratio.map(|ratio| ratio >= at_least),
                );
            }
            Bar::Dropped { of, at_most } => {
                let ratio = find(of)
                    .and_then(|row| outcomes(row).filter_map(|run| run.dropped).reduce(f64::max));
                let target = at_most.map_or("-".into(), |target| format!("≤ {target:.2}"));
                let met = ratio.zip(at_most).map(|(ratio, target)| ratio <= target);
                push(format!("packets of {of} dropped at the queue"), ratio, target, met);
            }
            Bar::Memory { of, slack } => {
                for (index, side) in ["client", "server"].into_iter().enumerate() {
                    let ratio = find(of).and_then(|row| {
                        let allowed = row.entry.workload.bytes as u64 + slack;
                        Some(peaks(row)[index]? as f64 / allowed as f64)
                    });
                    let what = format!("{side} peak ÷ (tensor + {} MiB)", slack as f64 / MIB);
                    push(what, ratio, "≤ 1.00".into(), ratio.map(|ratio| ratio <= 1.0));
                }
            }
        }
    }
    lines
}

pub fn at_least(case: &str, what: &str, ratio: f64, target: f64) -> Verdict {
    verdict(case, what, ratio, format!("≥ {target:.2}"), ratio >= target)
}

pub fn at_most(case: &str, what: &str, ratio: f64, target: f64) -> Verdict {
    verdict(case, what, ratio, format!("≤ {target:.2}"), ratio <= target)
}

fn verdict(case: &str, what: &str, ratio: f64, target: String, met: bool) -> Verdict {
    [
        case.into(),
        what.into(),
        format!("{ratio:.3}"),
        target,
        if met { "met" } else { "MISSED" }.into(),
    ]
}

pub fn bars(verdicts: &[Verdict]) -> String {
    table(["Case", "Bar", "Ratio", "Target", "Result"], verdicts)
}

fn outcomes<'a>(row: &'a Row) -> impl Iterator<Item = &'a Outcome> {
    row.outcomes.iter().flatten()
}

/// Each run's median round in seconds. The first pays for slow start, so it is left out.
fn steady_rounds(unit: Unit, row: &Row) -> Vec<f64> {
    let later =
        |run: &Outcome| run.client.rounds.iter().skip(1).map(Duration::as_secs_f64).collect();
    outcomes(row)
        .map(later)
        .filter_map(if unit == Unit::TailMicroseconds { p99 } else { median })
        .collect()
}

/// The mean rate of the rounds that ended while every flow was still sending.
fn contested_rate(row: &Row) -> Option<f64> {
    let run = |run: &Outcome| {
        let mut spent = Duration::ZERO;
        let ends = run.client.rounds.iter().map(|round| {
            spent += *round;
            spent
        });
        let (count, end) = (1..)
            .zip(ends)
            .take_while(|(count, end)| *count == 1 || *end <= row.entry.workload.min_time)
            .last()?;
        Some(rate(row, end.as_secs_f64() / f64::from(count)))
    };
    median(outcomes(row).filter_map(run).collect())
}

/// The median time of one round, counted from 1.
fn round(row: &Row, number: usize) -> Option<f64> {
    let times = outcomes(row).filter_map(|outcome| outcome.client.rounds.get(number - 1));
    median(times.map(Duration::as_secs_f64).collect())
}

/// The client's and the server's highest peak in any run.
fn peaks(row: &Row) -> [Option<u64>; 2] {
    [
        outcomes(row).map(|outcome| outcome.client.peak_memory).max(),
        outcomes(row).map(|outcome| outcome.server_peak_memory).max(),
    ]
}

fn rate(row: &Row, seconds: f64) -> f64 {
    row.entry.workload.bytes_per_round() as f64 / seconds
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

fn p99(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get((values.len() * 99).div_ceil(100).checked_sub(1)?).copied()
}

/// Padded, so that it reads as well in a terminal as rendered.
pub fn table<const N: usize>(headings: [&str; N], rows: &[[String; N]]) -> String {
    let headings = headings.map(String::from);
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().chain([&headings]).map(|row| row[column].chars().count()).fold(3, usize::max)
    });
    let rule = widths.map(|width| "-".repeat(width));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    [&headings, &rule].into_iter().chain(rows).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Entry;
    use crate::network::Network;
    use crate::worker::{ClientReport, Flavor};
    use crate::workload::{Pattern, Workload};

    fn case(bars: Vec<Bar>) -> Case {
        let min_time = Duration::ZERO;
        let workload =
            Workload { pattern: Pattern::Echo, bytes: 1_000_000, min_rounds: 1, min_time };
        Case {
            name: "case",
            title: "",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(&["a", "b"], workload),
            bars,
        }
    }

    fn row<'a>(entry: &'a Entry, millis: &[u64]) -> Row<'a> {
        let rounds = millis.iter().copied().map(Duration::from_millis).collect();
        let client = ClientReport { rounds, peak_memory: 1_000_100 };
        Row {
            entry,
            outcomes: Ok(vec![Outcome { client, server_peak_memory: 1_000_101, dropped: None }]),
        }
    }

    #[test]
    fn an_echo_counts_both_ways_and_keeps_its_first_round_apart() {
        let case = case(Vec::new());
        let cells = cells(case.unit, &row(&case.entries[0], &[100, 1, 3]));
        assert_eq!(cells[1..4], ["1000", "1000-1000", "20"]);
    }

    #[test]
    fn bars_are_met_at_their_target_and_missed_past_it() {
        let speed = |over, at_least| Bar::Speed { of: "a", over, at_least };
        let case = case(vec![
            speed("b", Some(2.0)),
            speed("b", Some(2.01)),
            speed("b", None),
            speed("absent", Some(1.0)),
            Bar::Memory { of: "a", slack: 100 },
        ]);
        let rows = [row(&case.entries[0], &[9, 1]), row(&case.entries[1], &[9, 2])];
        let results: Vec<_> = verdicts(&case, &rows).into_iter().map(|[.., last]| last).collect();
        assert_eq!(results, ["met", "MISSED", "reported", "not measured", "met", "MISSED"]);
    }
}
