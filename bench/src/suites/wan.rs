//! Across emulated wide-area links, beside TCP on the kernel's BBR with large buffers.

use super::pipes::{OURS, beat, echo, posted};
use super::rpc;
use crate::case::{Bar, Case, Entry, Unit};
use crate::network::Network;
use crate::peers::{ACCEPTS_TCP, INT8, LANES};
use crate::worker::Flavor;
use crate::workload::{Pattern, Workload};

/// What `region` carries, in bytes a second.
const REGION_RATE: f64 = 125e6;

pub fn cases() -> Vec<Case> {
    let large = Workload { min_rounds: 6, ..echo(40_000_000, 0) };
    let first = || Bar::Round { number: 1, of: OURS, over: "rustls", at_least: 0.8 };
    let drops = |of| Bar::Dropped { of, at_most: Some(0.03) };
    let case = |name, title, network| Case {
        name,
        title,
        network,
        flavor: Flavor::CurrentThread,
        unit: Unit::MegabytesPerSecond,
        entries: Entry::each(&[OURS, "rustls", "tonic"], large),
        bars: vec![beat("rustls", 0.92), first(), drops(OURS)],
    };
    let mut region =
        case("region", "40 MB echo at 1 Gbit/s, 20 ms", || Network::wan("region", "bbr"));
    region.entries.extend(Entry::each(&[INT8, LANES], large));
    region.bars.extend([
        Bar::Speed { of: INT8, over: "rustls", at_least: Some(2.6) },
        drops(INT8),
        drops(LANES),
    ]);
    let mut lossy =
        case("lossy", "40 MB echo at 1 Gbit/s, 100 ms, 1% loss", || Network::wan("lossy", "bbr"));
    lossy.bars.push(beat("tonic", 1.05));
    let blocked = Case {
        entries: Entry::each(&[ACCEPTS_TCP, "rustls"], large),
        bars: vec![Bar::Speed { of: ACCEPTS_TCP, over: "rustls", at_least: Some(0.9) }],
        ..case("udp-blocked", "40 MB echo on region, with UDP blocked", || {
            Network::wan("region", "bbr")?.without_udp()
        })
    };
    let finds_lanes = || Bar::Round { number: 4, of: OURS, over: "rustls", at_least: 5.0 };
    let capped = Case {
        entries: Entry::each(
            &[OURS, LANES, "rustls", "tonic"],
            Workload { min_rounds: 4, ..large },
        ),
        bars: vec![
            Bar::Speed { of: LANES, over: "rustls", at_least: Some(5.0) },
            first(),
            finds_lanes(),
            drops(OURS),
            drops(LANES),
        ],
        ..case("capped", "40 MB echo at 1 Gbit/s, 40 ms, 125 Mbit/s a flow", || {
            Network::wan("capped", "bbr")
        })
    };
    let other_cap = |name, title, bytes, network| Case {
        entries: Entry::each(&[OURS, "rustls"], echo(bytes, 0)),
        bars: vec![finds_lanes(), drops(OURS)],
        ..case(name, title, network)
    };
    let beside =
        Workload { pattern: Pattern::Beside { bulk: 40_000_000 }, min_rounds: 400, ..echo(64, 0) };
    let calls = Case {
        unit: Unit::TailMicroseconds,
        entries: vec![
            Entry::new("idle", rpc::OURS, echo(64, 1000)),
            Entry::new("beside bulk", rpc::OURS, beside),
        ],
        bars: vec![Bar::Tail { of: "beside bulk", over: "idle", at_most: 2.0 }],
        ..case("calls", "64-byte calls beside 40 MB calls, on region", || {
            Network::wan("region", "bbr")
        })
    };
    let steady = Workload { pattern: Pattern::OneWay { messages: 10 }, ..echo(4_000_000, 15_000) };
    let keeps = |of| Bar::Share { of, link: REGION_RATE, at_least: 0.25 };
    let share = |name, title, rival, network| Case {
        entries: vec![
            Entry::new(OURS, OURS, steady),
            Entry { joins: true, ..Entry::new("rival", rival, steady) },
        ],
        bars: vec![keeps(OURS), keeps("rival"), Bar::Dropped { of: OURS, at_most: None }],
        ..case(name, title, network)
    };
    let crowd = Case {
        entries: ["first", "second", "third", "fourth", "fifth", "sixth"]
            .map(|label| Entry { joins: true, ..Entry::new(label, OURS, steady) })
            .into(),
        bars: vec![drops("first")],
        ..case("share-many", "One way on region, six flows of our own", || {
            Network::wan("region", "bbr")
        })
    };
    vec![
        region,
        blocked,
        case("ocean", "40 MB echo at 1 Gbit/s, 100 ms, 0.01% loss", || {
            Network::wan("ocean", "bbr")
        }),
        lossy,
        case("shallow", "40 MB echo at 200 Mbit/s, 60 ms, 0.1% loss, a 10 ms queue", || {
            Network::wan("shallow", "bbr")
        }),
        case("shuffled", "40 MB echo at 500 Mbit/s, 60 ms, 2% reordered", || {
            Network::wan("shuffled", "bbr")
        }),
        capped,
        other_cap(
            "capped-low",
            "8 MB echo at 400 Mbit/s, 20 ms, 25 Mbit/s a flow",
            8_000_000,
            || Network::wan("400,20,0,30,25", "bbr"),
        ),
        other_cap(
            "capped-near",
            "40 MB echo at 1 Gbit/s, 5 ms, 150 Mbit/s a flow",
            40_000_000,
            || Network::wan("1000,5,0,20,150", "bbr"),
        ),
        calls,
        posted("A run of 4 MB messages on ocean, posted and plain", || {
            Network::wan("ocean", "bbr")
        }),
        share("share-self", "One way on region, beside a flow of our own", OURS, || {
            Network::wan("region", "bbr")
        }),
        crowd,
        share("share-bbr", "One way on region, beside TCP BBR", "tcp", || {
            Network::wan("region", "bbr")
        }),
        share("share-cubic", "One way on region, beside TCP Cubic", "tcp", || {
            Network::wan("region", "cubic")
        }),
    ]
}
