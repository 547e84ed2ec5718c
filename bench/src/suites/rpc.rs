//! Calls, against tonic.

use super::pipes::echo;
use crate::case::{Bar, Case, Entry, Unit};
use crate::network::Network;
use crate::worker::Flavor::{CurrentThread, MultiThread};
use crate::workload::{Pattern, Workload};

pub const OURS: &str = "tensorduct rpc";

pub fn cases() -> Vec<Case> {
    let crowd = Workload { pattern: Pattern::Crowd { tasks: 64, calls: 100 }, ..echo(64, 700) };
    let beside = Workload {
        pattern: Pattern::Beside { bulk: 40_000_000 },
        min_rounds: 200,
        ..echo(64, 2500)
    };
    let case = |name, title, flavor, unit, workload, at_least| Case {
        name,
        title,
        network: Network::loopback,
        flavor,
        unit,
        entries: Entry::each(&[OURS, "tonic"], workload),
        bars: vec![Bar::Speed { of: OURS, over: "tonic", at_least }],
    };
    vec![
        case(
            "call",
            "64-byte call, one thread a process",
            CurrentThread,
            Unit::Microseconds,
            echo(64, 400),
            Some(1.0),
        ),
        case(
            "crowd",
            "64-byte calls, 64 in flight, one thread a process",
            CurrentThread,
            Unit::CallsPerSecond,
            crowd,
            Some(1.5),
        ),
        case(
            "crowd-multi",
            "64-byte calls, 64 in flight, multi-thread runtime",
            MultiThread,
            Unit::CallsPerSecond,
            crowd,
            None,
        ),
        case(
            "large",
            "40 MB echo call, one thread a process",
            CurrentThread,
            Unit::MegabytesPerSecond,
            echo(40_000_000, 800),
            Some(1.3),
        ),
        case(
            "beside",
            "64-byte calls beside 40 MB calls, one thread a process",
            CurrentThread,
            Unit::TailMicroseconds,
            beside,
            Some(2.0),
        ),
    ]
}
