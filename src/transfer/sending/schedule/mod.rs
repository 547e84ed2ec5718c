//! Decides from whom each receiver gets each block. No I/O, and times are passed in.
//!
//! The sender's link is the scarce one, so it carries each block once if it can. A receiver is told
//! to fetch a block from another as soon as that one has it. What is left for the sender, in order:
//!
//! 1. Blocks that no receiver has had.
//! 2. Blocks that no receiver within this one's reach has had.
//! 3. Blocks that the others have had for a while, and found no room to pass on.
//! 4. Blocks that were asked of another receiver long ago.
//!
//! So every block arrives even if no receiver ever passes one on.

mod link;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, hash::BuildHasher, net::SocketAddr, sync::Arc, time::Duration};

use link::Link;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::time::Instant;

use super::block_set::BlockSet;
use crate::{
    Error, Result,
    transfer::format::{Manifest, Packet, Verdict},
};

/// A receiver is linked, both ways, with so many of those that came before it.
const NEIGHBOURS: usize = 6;

/// With two round trips, the least time that receivers get to pass a new block on.
const RELAY_PATIENCE: Duration = Duration::from_millis(250);

/// With eight round trips, how long a block that was asked of another receiver may take.
const FETCH_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Schedule {
    manifest: Arc<Manifest>,
    /// `None` before one has accepted, and after it has gone.
    receivers: Vec<Option<Receiver>>,
    /// The blocks that some receiver has had or been sent.
    seeded: BlockSet,
    /// Those first sent in the present period of `RELAY_PATIENCE`, and in the one before.
    recent: [BlockSet; 2],
    period_began: Instant,
    woken: Vec<usize>,
}

/// Where other receivers reach one, and the name that its certificate has.
pub(super) type Contact = (SocketAddr, String);

struct Receiver {
    contact: Option<Contact>,
    /// How many blocks it has given its verdict on.
    checked: u32,
    held: BlockSet,
    held_bytes: u64,
    /// What it lacks, and has not been sent or told to fetch.
    wanted: BlockSet,
    /// Where it holds the base's block.
    has_base: BlockSet,
    /// What another receiver has failed to give it.
    missed: BlockSet,
    /// What the sender has sent it, and the sizes of those that it has not confirmed.
    sent: BlockSet,
    unconfirmed: FxHashMap<u32, usize>,
    unconfirmed_bytes: usize,
    /// By the receiver that it fetches from.
    links: BTreeMap<usize, Link>,
    orders: Vec<Packet>,
    /// Once the version is in place, the base is gone.
    is_done: bool,
}

/// What receivers say.
impl Schedule {
    pub(super) fn new(manifest: Arc<Manifest>, receivers: usize, now: Instant) -> Self {
        let none = BlockSet::new(manifest.block_count());
        Self {
            manifest,
            receivers: (0..receivers).map(|_| None).collect(),
            recent: [none.clone(), none.clone()],
            seeded: none,
            period_began: now,
            woken: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, number: usize, contact: Option<Contact>) {
        let mut others = Vec::from_iter(self.numbers());
        others.sort_by_key(|&other| FxBuildHasher.hash_one((other, number)).swap_bytes());
        let none = BlockSet::new(self.manifest.block_count());
        self.receivers[number] = Some(Receiver {
            contact,
            checked: 0,
            held: none.clone(),
            held_bytes: 0,
            wanted: none.clone(),
            has_base: none.clone(),
            missed: none.clone(),
            sent: none,
            unconfirmed: FxHashMap::default(),
            unconfirmed_bytes: 0,
            links: BTreeMap::new(),
            orders: Vec::new(),
            is_done: false,
        });
        self.woken.push(number);
        for other in others.into_iter().take(NEIGHBOURS) {
            self.introduce(other, number);
            self.introduce(number, other);
        }
    }

    pub(super) fn remove(&mut self, number: usize, now: Instant) {
        self.receivers[number] = None;
        for other in Vec::from_iter(self.numbers()) {
            self.unlink(other, number, now);
        }
    }

    /// Takes in a packet of the receiver `number`, which has been added. Returns the bytes that it
    /// holds now.
    pub(super) fn receive(&mut self, number: usize, packet: Packet, now: Instant) -> Result<u64> {
        match packet {
            Packet::Checked(runs) => self.take_verdicts(number, runs, now)?,
            Packet::Have(blocks) => {
                let mut freed = Vec::new();
                for block in blocks {
                    self.check_known(number, block)?;
                    freed.extend(self.note_held(number, block, now));
                }
                freed.dedup();
                freed.into_iter().for_each(|source| self.ask(source, number, now));
                self.offer(number, now);
            }
            Packet::Missed { block, needs_whole } => {
                self.check_known(number, block)?;
                let receiver = self.get_mut(number);
                if !receiver.held.contains(block) {
                    receiver.settle(block);
                    receiver.links.values_mut().for_each(|link| _ = link.forget(block));
                    receiver.wanted.insert(block);
                    receiver.missed.insert(block);
                    if needs_whole {
                        receiver.has_base.remove(block);
                    }
                }
            }
            Packet::Linked(source) => {
                let links = &mut self.get_mut(number).links;
                links.entry(source as usize).and_modify(|link| link.is_up = true);
                self.ask(source as usize, number, now);
            }
            Packet::Unlinked(source) => self.unlink(number, source as usize, now),
            Packet::Done(_) => self.get_mut(number).is_done = true,
            other => return Err(other.out_of_place()),
        }
        self.woken.push(number);
        Ok(self.get(number).held_bytes)
    }

    fn take_verdicts(
        &mut self,
        number: usize,
        runs: Vec<(Verdict, u32)>,
        now: Instant,
    ) -> Result<()> {
        for (verdict, count) in runs {
            for _ in 0..count {
                let block = self.get(number).checked;
                self.manifest.check_block(block)?;
                let receiver = self.get_mut(number);
                receiver.checked += 1;
                receiver.wanted.insert(block);
                match verdict {
                    Verdict::Held => _ = self.note_held(number, block, now),
                    Verdict::Delta => _ = receiver.has_base.insert(block),
                    Verdict::Whole => {}
                }
            }
        }
        self.ask_all(number, now);
        self.offer(number, now);
        Ok(())
    }

    /// Returns the receiver that it was asked of, if any.
    fn note_held(&mut self, number: usize, block: u32, now: Instant) -> Option<usize> {
        self.seeded.insert(block);
        let len = self.manifest.block_len(block);
        let receiver = self.get_mut(number);
        if receiver.held.insert(block) {
            receiver.held_bytes += len as u64;
        }
        receiver.wanted.remove(block);
        receiver.settle(block);
        let mut links = receiver.links.iter_mut();
        links.find_map(|(&source, link)| link.on_arrival(block, now).then_some(source))
    }

    fn check_known(&self, number: usize, block: u32) -> Result<()> {
        if block < self.get(number).checked {
            return Ok(());
        }
        Err(Error::protocol(format!("it speaks of block {block} before its verdict on it")))
    }
}

/// What receivers fetch from each other.
impl Schedule {
    fn introduce(&mut self, source: usize, to: usize) {
        let Some((addr, name)) = self.get(source).contact.clone() else { return };
        let receiver = self.get_mut(to);
        if !receiver.is_done {
            receiver.links.insert(source, Link::new());
            receiver.orders.push(Packet::Peer { peer: source as u32, addr, name });
            self.woken.push(to);
        }
    }

    fn unlink(&mut self, number: usize, source: usize, now: Instant) {
        let receiver = self.get_mut(number);
        let Some(link) = receiver.links.remove(&source) else { return };
        link.into_asked().for_each(|block| _ = receiver.wanted.insert(block));
        self.woken.push(number);
        self.ask_all(number, now);
    }

    /// Has the others fetch what `source` holds.
    fn offer(&mut self, source: usize, now: Instant) {
        for to in 0..self.receivers.len() {
            self.ask(source, to, now);
        }
    }

    fn ask_all(&mut self, to: usize, now: Instant) {
        for source in Vec::from_iter(self.get(to).links.keys().copied()) {
            self.ask(source, to, now);
        }
    }

    /// Fills the link from `source` to `to`, if there is one.
    fn ask(&mut self, source: usize, to: usize, now: Instant) {
        let mut blocks = Vec::new();
        while let (Some(Some(giver)), Some(taker)) =
            (self.receivers.get(source), &self.receivers[to])
            && taker.links.get(&source).is_some_and(|link| link.has_room(now))
            && let Some(block) =
                taker.wanted.first_in(|at| giver.held.word(at) & giver.suits(taker, at))
        {
            let len = self.manifest.block_len(block);
            let taker = self.get_mut(to);
            taker.wanted.remove(block);
            taker.links.entry(source).and_modify(|link| link.ask(block, len, now));
            blocks.push((block, taker.has_base.contains(block)));
        }
        if !blocks.is_empty() {
            self.get_mut(to).orders.push(Packet::Fetch { peer: source as u32, blocks });
            self.woken.push(to);
        }
    }
}

/// What the sender does.
impl Schedule {
    /// The receivers that have orders, or may have a block to be sent, since the last call.
    pub(super) fn take_woken(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.woken)
    }

    pub(super) fn take_orders(&mut self, number: usize) -> Vec<Packet> {
        let receiver = self.receivers[number].as_mut();
        receiver.map(|receiver| std::mem::take(&mut receiver.orders)).unwrap_or_default()
    }

    /// The next block to send to the receiver `number`, and whether a delta will do. There is none
    /// while it has `window` bytes to confirm.
    pub(super) fn next_block(
        &mut self,
        number: usize,
        window: usize,
        round_trip: Duration,
        now: Instant,
    ) -> Option<(u32, bool)> {
        if now > self.period_began + RELAY_PATIENCE + round_trip * 2 {
            self.period_began = now;
            self.recent.swap(0, 1);
            self.recent[0].clear();
        }
        let taker = self.receivers[number].as_ref().filter(|it| it.unconfirmed_bytes < window)?;
        let within_reach = |at| {
            let links = taker.links.iter().filter(|(_, link)| !link.is_resting(now));
            let givers = links.filter_map(|(&source, _)| self.receivers[source].as_ref());
            givers.fold(0, |all, it| {
                all | ((it.held.word(at) | it.sent.word(at)) & it.suits(taker, at))
            })
        };
        let wanted = &taker.wanted;
        let block = (wanted.first_in(|at| !self.seeded.word(at)))
            .or_else(|| wanted.first_in(|at| !within_reach(at)))
            .or_else(|| wanted.first_in(|at| !(self.recent[0].word(at) | self.recent[1].word(at))));
        let block = block.or_else(|| {
            let mut links = self.get_mut(number).links.values_mut();
            links.find_map(|link| link.take_overdue(FETCH_PATIENCE + round_trip * 8, now))
        })?;
        if self.seeded.insert(block) {
            self.recent[0].insert(block);
        }
        let taker = self.get_mut(number);
        taker.wanted.remove(block);
        taker.sent.insert(block);
        Some((block, taker.has_base.contains(block)))
    }

    /// Whether every block that the receiver `number` lacks has been sent, or asked of another.
    pub(super) fn has_dealt_all(&self, number: usize) -> bool {
        self.receivers[number].as_ref().is_some_and(|receiver| {
            receiver.checked == self.manifest.block_count()
                && receiver.wanted.first_in(|_| !0).is_none()
        })
    }

    /// `block` has left for the receiver `number`, as `bytes`.
    pub(super) fn note_sent(&mut self, number: usize, block: u32, bytes: usize) {
        let receiver = self.get_mut(number);
        receiver.settle(block);
        if !receiver.held.contains(block) {
            receiver.unconfirmed.insert(block, bytes);
            receiver.unconfirmed_bytes += bytes;
        }
    }

    /// The bytes that the receiver which is furthest holds.
    pub(super) fn most_held(&self) -> Option<u64> {
        self.receivers.iter().flatten().map(|receiver| receiver.held_bytes).max()
    }

    fn numbers(&self) -> impl Iterator<Item = usize> {
        (0..self.receivers.len()).filter(|&number| self.receivers[number].is_some())
    }

    fn get(&self, number: usize) -> &Receiver {
        self.receivers[number].as_ref().expect("the receiver has been added")
    }

    fn get_mut(&mut self, number: usize) -> &mut Receiver {
        self.receivers[number].as_mut().expect("the receiver has been added")
    }
}

impl Receiver {
    /// Of the blocks of one word, those that it would give `taker` as cheaply as the sender would.
    fn suits(&self, taker: &Self, at: usize) -> u64 {
        let makes_delta = if self.is_done { 0 } else { self.has_base.word(at) };
        (makes_delta | !taker.has_base.word(at)) & !taker.missed.word(at)
    }

    fn settle(&mut self, block: u32) {
        self.unconfirmed_bytes -= self.unconfirmed.remove(&block).unwrap_or(0);
    }
}
