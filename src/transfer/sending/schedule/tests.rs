//! The schedule, with receivers that are only a model: each link moves so many blocks in a tick.

use std::collections::VecDeque;

use Behaviour::{Alone, Dies, Frozen, Good, Silent};

use super::*;
use crate::transfer::format::{Content, Entry, Kind};

const BLOCKS: u32 = 600;
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Good,
    /// No link to or from it comes up.
    Alone,
    /// It takes blocks, and never passes one on.
    Silent,
    /// It takes nothing.
    Frozen,
    /// It goes at this tick.
    Dies(u32),
}

/// The sender sends one block in each tick, and each receiver may fetch one. Returns the tick at
/// which the last receiver that can finish does, and how many blocks the sender has sent.
fn run(behaviours: &[Behaviour]) -> (u32, u32) {
    let content = Content::File { len: u64::from(BLOCKS) << 18, head: 0, executable: false };
    let manifest = Manifest::new(Kind::File, vec![Entry { name: Vec::new(), content }]).unwrap();
    let start = Instant::now();
    let count = behaviours.len();
    let mut schedule = Schedule::new(Arc::new(manifest), count, start);
    for number in 0..count {
        schedule.add(number, Some((([10, 0, 0, 1], 1).into(), String::new())));
        schedule.receive(number, Packet::Checked(vec![(Verdict::Whole, BLOCKS)]), start).unwrap();
    }
    let mut fetches = vec![VecDeque::new(); count];
    let mut sent = 0;
    for tick in 0..20 * BLOCKS {
        let now = start + TICK * tick;
        let mut arrivals = Vec::new();
        let mut turns = (0..count).map(|step| (step + tick as usize) % count);
        if let Some((number, (block, _))) =
            turns.find_map(|number| Some((number, schedule.next_block(number, 4, TICK, now)?)))
        {
            schedule.note_sent(number, block, 1);
            arrivals.push((number, block));
            sent += 1;
        }
        for (number, &behaviour) in behaviours.iter().enumerate() {
            for order in schedule.take_orders(number) {
                match order {
                    Packet::Peer { peer, .. } => {
                        let is_cut =
                            [behaviour, behaviours[peer as usize]].contains(&Behaviour::Alone);
                        let answer =
                            if is_cut { Packet::Unlinked(peer) } else { Packet::Linked(peer) };
                        schedule.receive(number, answer, now).unwrap();
                    }
                    Packet::Fetch { peer, blocks } => {
                        assert!(blocks.iter().all(|it| {
                            schedule.receivers[peer as usize]
                                .as_ref()
                                .is_none_or(|peer| peer.held.contains(it.0))
                        }));
                        if matches!(behaviours[peer as usize], Behaviour::Good | Behaviour::Dies(_))
                        {
                            fetches[number]
                                .extend(blocks.into_iter().map(|(block, _)| (peer, block)));
                        }
                    }
                    other => panic!("{other:?} is no order"),
                }
            }
            fetches[number].retain(|&(peer, _)| schedule.receivers[peer as usize].is_some());
            arrivals.extend(fetches[number].pop_front().map(|(_, block)| (number, block)));
            if behaviour == Behaviour::Dies(tick) {
                schedule.remove(number, now);
            }
        }
        for (number, block) in arrivals {
            if behaviours[number] != Behaviour::Frozen && schedule.receivers[number].is_some() {
                schedule.receive(number, Packet::Have(vec![block]), now).unwrap();
            }
        }
        let mut able = (0..count).filter(|&number| behaviours[number] != Behaviour::Frozen);
        let is_whole = |receiver: &Receiver| receiver.held_bytes == u64::from(BLOCKS) << 18;
        if able.all(|number| schedule.receivers[number].as_ref().is_none_or(is_whole)) {
            return (tick, sent);
        }
    }
    panic!("some receiver never finishes");
}

#[test]
fn many_receivers_take_about_the_time_of_one_and_the_sender_sends_each_block_about_once() {
    assert_eq!(run(&[Good]), (BLOCKS - 1, BLOCKS));
    for count in [2, 4, 7, 40] {
        let (ticks, sent) = run(&vec![Good; count]);
        assert!(ticks < BLOCKS * 11 / 10 && sent < BLOCKS * 11 / 10, "{count}: {ticks}, {sent}");
    }
}

#[test]
fn a_receiver_that_is_silent_frozen_or_dead_costs_the_others_little() {
    for (bad, most) in [(Frozen, 1.2), (Dies(300), 1.1), (Silent, 1.6)] {
        let (ticks, _) = run(&[Good, bad, Good, Good]);
        assert!(f64::from(ticks) < f64::from(BLOCKS) * most, "{ticks}");
    }
}

#[test]
fn receivers_that_cannot_reach_each_other_are_each_sent_every_block_once() {
    assert_eq!(run(&[Alone, Alone, Alone]).1, 3 * BLOCKS);
    let (_, sent) = run(&[Alone, Good, Good, Good]);
    assert!(sent < BLOCKS * 21 / 10, "{sent}");
}

#[test]
fn a_receiver_cannot_speak_of_blocks_that_it_has_not_checked_or_that_do_not_exist() {
    let content = Content::File { len: 1, head: 0, executable: false };
    let manifest = Manifest::new(Kind::File, vec![Entry { name: Vec::new(), content }]).unwrap();
    let now = Instant::now();
    let mut schedule = Schedule::new(Arc::new(manifest), 1, now);
    schedule.add(0, None);
    for (packet, is_allowed) in [
        (Packet::Have(vec![0]), false),
        (Packet::Missed { block: 0, needs_whole: true }, false),
        (Packet::Linked(u32::MAX), true),
        (Packet::Unlinked(u32::MAX), true),
        (Packet::Checked(vec![(Verdict::Whole, u32::MAX)]), false),
        (Packet::Sealed, false),
    ] {
        assert_eq!(schedule.receive(0, packet, now).is_ok(), is_allowed);
    }
}
