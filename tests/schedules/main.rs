//! Seeded fault schedules on the simulated network. `bench schedules` runs any number of them.
#![cfg(all(feature = "group", feature = "kv", feature = "sim"))]

mod schedule;

use schedule::Subject;

/// For each subject. `SCHEDULE_SEEDS=FROM..TO` runs others.
const SEEDS: std::ops::Range<u64> = 0..75;

/// How many of those are run twice.
const REPLAYED: usize = 10;

fn check(subject: Subject) {
    let seeds = std::env::var("SCHEDULE_SEEDS").map_or(SEEDS, |range| {
        let (from, to) = range.split_once("..").expect("FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let mut faults = Vec::new();
    for (index, seed) in seeds.enumerate() {
        faults.extend(schedule::run(subject, seed, index < REPLAYED).err());
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn pipes_survive_their_schedules() {
    check(Subject::Pipes);
}

#[test]
fn the_queue_survives_its_schedules() {
    check(Subject::Queue);
}

#[test]
fn calls_survive_their_schedules() {
    check(Subject::Rpc);
}

#[test]
fn the_kv_store_survives_its_schedules() {
    check(Subject::Kv);
}

#[test]
fn groups_survive_their_schedules() {
    check(Subject::Groups);
}

/// In this one, a client's handshake reaches a server that has restarted.
#[test]
fn a_schedule_replays_though_connection_ids_are_random() {
    for _ in 0..8 {
        schedule::run(Subject::Queue, 231, true).unwrap();
    }
}
