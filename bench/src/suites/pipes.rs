//! Echoes and one-way transfers over pipes.

use std::time::Duration;

use crate::case::{Bar, Case, Entry, Unit};
use crate::network::Network;
use crate::peers::{POSTED, SHARED, SMALL_BUFFERS};
use crate::worker::Flavor;
use crate::workload::{Pattern, Workload};

pub const OURS: &str = "tensorduct";
const ALL: &[&str] = &[OURS, "tcp", "rustls", "tonic", "quinn"];

pub fn cases() -> Vec<Case> {
    let large = echo(40_000_000, 600);
    let pipelined = Workload {
        pattern: Pattern::OneWay { messages: 20_000 },
        bytes: 1024,
        min_rounds: 4,
        min_time: Duration::from_millis(1000),
    };
    let gibibyte = Workload {
        pattern: Pattern::OneWay { messages: 1 },
        bytes: 1 << 30,
        min_rounds: 1,
        min_time: Duration::ZERO,
    };
    vec![
        Case {
            name: "echo-single",
            title: "40 MB echo on loopback, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(ALL, large),
            bars: vec![beat("tonic", 1.3), beat("rustls", 0.8)],
        },
        Case {
            name: "echo-multi",
            title: "40 MB echo on loopback, multi-thread runtime",
            network: Network::loopback,
            flavor: Flavor::MultiThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(ALL, large),
            bars: vec![beat("tonic", 1.1)],
        },
        Case {
            name: "threads",
            title: "40 MB echo on loopback, multi-thread runtime against one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: vec![
                Entry { flavor: Some(Flavor::MultiThread), ..Entry::new("threads", OURS, large) },
                Entry::new("one thread", OURS, large),
            ],
            bars: vec![Bar::Speed { of: "threads", over: "one thread", at_least: Some(1.0) }],
        },
        Case {
            name: "one-host",
            title: "40 MB echo through shared memory, against plain TCP on loopback",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: vec![
                Entry::new(SHARED, SHARED, large),
                Entry::new("tcp", "tcp", large),
                Entry { flavor: Some(Flavor::MultiThread), ..Entry::new("threads", SHARED, large) },
            ],
            bars: vec![
                Bar::Speed { of: SHARED, over: "tcp", at_least: Some(1.2) },
                Bar::Speed { of: "threads", over: SHARED, at_least: None },
            ],
        },
        Case {
            name: "small-buffers",
            title: "40 MB echo on loopback with socket buffers of 208 KiB, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(&[SMALL_BUFFERS, "tonic"], large),
            bars: vec![Bar::Speed { of: SMALL_BUFFERS, over: "tonic", at_least: Some(1.0) }],
        },
        Case {
            name: "round-trip",
            title: "64-byte round trip on loopback, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::Microseconds,
            entries: Entry::each(ALL, echo(64, 300)),
            bars: vec![beat("tonic", 1.0), beat("rustls", 1.0 / 1.8)],
        },
        Case {
            name: "pipelined",
            title: "1 KiB messages one way on loopback, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(ALL, pipelined),
            bars: vec![beat("rustls", 0.5)],
        },
        Case {
            name: "memory",
            title: "1 GiB one way on loopback, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(&[OURS], gibibyte),
            bars: vec![Bar::Memory { of: OURS, slack: 128 << 20 }],
        },
        Case {
            name: "scaling",
            title: "400 MB echo against 40 MB on loopback, one thread a process",
            network: Network::loopback,
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: vec![
                Entry::new("400 MB", OURS, echo(400_000_000, 0)),
                Entry::new("40 MB", OURS, large),
            ],
            bars: vec![Bar::Speed { of: "400 MB", over: "40 MB", at_least: Some(0.8) }],
        },
        Case {
            name: "veth",
            title: "40 MB echo between two network namespaces at MTU 1,500, one thread a process",
            network: || Network::veth(1500),
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(&[OURS, "rustls", "tonic", "quinn"], large),
            bars: vec![beat("quinn", 0.95), beat("tonic", 1.3), beat("rustls", 0.9)],
        },
        Case {
            name: "veth-jumbo",
            title: "40 MB echo between two network namespaces at MTU 9,000, one thread a process",
            network: || Network::veth(9000),
            flavor: Flavor::CurrentThread,
            unit: Unit::MegabytesPerSecond,
            entries: Entry::each(&[OURS, "rustls", "tonic"], large),
            bars: vec![beat("rustls", 1.4)],
        },
        posted("A run of 4 MB messages on loopback, posted and plain", Network::loopback),
    ]
}

/// A run of messages into posted buffers, against the same run with plain `recv`.
pub fn posted(title: &'static str, network: fn() -> anyhow::Result<Network>) -> Case {
    let run = Workload { pattern: Pattern::OneWay { messages: 50 }, ..echo(4_000_000, 1500) };
    Case {
        name: "posted",
        title,
        network,
        flavor: Flavor::CurrentThread,
        unit: Unit::MegabytesPerSecond,
        entries: Entry::each(&[POSTED, OURS], run),
        bars: vec![Bar::Speed { of: POSTED, over: OURS, at_least: Some(0.95) }],
    }
}

pub fn echo(bytes: usize, millis: u64) -> Workload {
    let min_time = Duration::from_millis(millis);
    Workload { pattern: Pattern::Echo, bytes, min_rounds: 4, min_time }
}

pub fn beat(peer: &'static str, ratio: f64) -> Bar {
    Bar::Speed { of: OURS, over: peer, at_least: Some(ratio) }
}
