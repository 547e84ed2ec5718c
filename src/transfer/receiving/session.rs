//! Gathers the blocks of one version: from what is held, from the sender and from other receivers.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    peers::{self, Arrival},
    version::{Checker, Version},
};
use crate::{
    Address, Endpoint, Error, ErrorKind, RecvHalf, Result, SendHalf,
    transfer::{
        format::{Counts, Hashes, Packet, Token, Verdict},
        summary::Progress,
    },
};

/// How many blocks are checked and written at a time. The others wait in their pipes.
const WRITES: usize = 4;

/// How much of what is held is looked at before the sender hears of it.
const CHECK_BYTES: usize = 8 << 20;

/// More than a sender ever links one receiver with.
const MAX_LINKS: usize = 1024;

/// What an offer says besides its manifest.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) token: Token,
    pub(super) has_base: bool,
    /// Whether this receiver and others pass blocks to each other.
    pub(super) relays: bool,
}

pub(super) struct Session {
    endpoint: Endpoint,
    version: Arc<Version>,
    terms: Terms,
    progress: Progress,
    hashes: Vec<Hashes>,
    is_sealed: bool,
    /// Of each block that has been checked.
    states: Vec<State>,
    held: u32,
    counts: Counts,
    /// `None` while it is at work.
    checker: Option<Checker>,
    jobs: JoinSet<Result<Finished>>,
    outbox: VecDeque<Packet>,
    /// What takes the blocks to ask each other receiver for.
    links: HashMap<u32, mpsc::UnboundedSender<(u32, bool)>>,
    fetches: JoinSet<()>,
    arrivals: (mpsc::Sender<Arrival>, mpsc::Receiver<Arrival>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Wanted,
    Writing,
    Held,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Sender,
    Peer,
}

enum Finished {
    Check(Checker, Vec<Verdict>),
    Write { block: u32, origin: Origin, delta_len: Option<usize>, is_good: bool },
}

impl Session {
    pub(super) fn new(
        endpoint: Endpoint,
        version: Arc<Version>,
        terms: Terms,
        progress: Progress,
    ) -> Self {
        Self {
            endpoint,
            checker: Some(Checker::new(version.clone())),
            version,
            terms,
            progress,
            hashes: Vec::new(),
            is_sealed: false,
            states: Vec::new(),
            held: 0,
            counts: Counts::default(),
            jobs: JoinSet::new(),
            outbox: VecDeque::new(),
            links: HashMap::new(),
            fetches: JoinSet::new(),
            arrivals: mpsc::channel(WRITES),
        }
    }

    /// Runs until every block is staged, and no write is under way.
    pub(super) async fn run(mut self, send: &mut SendHalf, recv: &mut RecvHalf) -> Result<Counts> {
        while !self.is_sealed || self.held < self.version.manifest.block_count() {
            self.start_check();
            let has_room = self.jobs.len() <= WRITES;
            let next = self.outbox.front();
            tokio::select! {
                biased;
                Some(job) = self.jobs.join_next() => self.finish(job.map_err(std::io::Error::other)??)?,
                sent = async { send.send(next.expect("there is one").encode()).await }, if next.is_some() => {
                    // If the pipe has ended, reading it says why.
                    if sent.is_err() {
                        self.outbox.clear();
                    }
                    self.outbox.pop_front();
                }
                Some((packet, payload)) = self.arrivals.1.recv(), if has_room => match packet {
                    Packet::Block { block, is_delta } => self.take_block(block, is_delta, payload, Origin::Peer),
                    Packet::Unavailable(block) => self.miss(block, false),
                    about_link => self.outbox.push_back(about_link),
                },
                message = recv.recv(), if has_room => {
                    let (packet, payload) = Packet::expect(message?)?;
                    self.take_packet(packet, payload)?;
                }
            }
        }
        // Other receivers may still want the last blocks from here.
        for packet in self.outbox.drain(..) {
            let _ = send.send(packet.encode()).await;
        }
        Ok(self.counts)
    }

    fn take_packet(&mut self, packet: Packet, payload: Bytes) -> Result<()> {
        let count = self.version.manifest.block_count() as usize;
        match packet {
            Packet::Hashes if !self.is_sealed => {
                self.hashes.extend(Hashes::decode(&payload, self.terms.has_base)?);
                if self.hashes.len() > count {
                    return Err(Error::protocol("it sends more hashes than there are blocks"));
                }
            }
            Packet::Sealed if self.hashes.len() == count => self.is_sealed = true,
            Packet::Block { block, is_delta } if (block as usize) < self.states.len() => {
                self.take_block(block, is_delta, payload, Origin::Sender);
            }
            Packet::Peer { peer, .. } if !self.terms.relays || self.links.len() >= MAX_LINKS => {
                self.outbox.push_back(Packet::Unlinked(peer));
            }
            Packet::Peer { peer, addr, name } => {
                let address = (peer, Address::from(addr).expect_name(name));
                let (ask, wanted) = mpsc::unbounded_channel();
                self.links.insert(peer, ask);
                let arrivals = self.arrivals.0.clone();
                let endpoint = self.endpoint.clone();
                self.fetches.spawn(peers::fetch(
                    endpoint,
                    address,
                    self.terms.token,
                    wanted,
                    arrivals,
                ));
            }
            // If the link has ended, the sender has been told so.
            Packet::Fetch { peer, blocks } => {
                if let Some(ask) = self.links.get(&peer) {
                    blocks.into_iter().for_each(|block| _ = ask.send(block));
                }
            }
            other => return Err(other.out_of_place()),
        }
        Ok(())
    }

    /// A block may come twice, where the sender has taken it over from a slow receiver.
    fn take_block(&mut self, block: u32, is_delta: bool, payload: Bytes, origin: Origin) {
        self.counts.sent += payload.len() as u64;
        if origin == Origin::Peer {
            self.counts.relayed += payload.len() as u64;
        }
        let Some(state @ State::Wanted) = self.states.get_mut(block as usize) else { return };
        *state = State::Writing;
        let version = self.version.clone();
        let expected = self.hashes[block as usize].new;
        self.jobs.spawn_blocking(move || {
            let is_good = version.store(block, &expected, &payload, is_delta)?;
            Ok(Finished::Write {
                block,
                origin,
                delta_len: is_delta.then_some(payload.len()),
                is_good,
            })
        });
    }

    fn start_check(&mut self) {
        let unchecked = self.states.len() as u32..self.hashes.len() as u32;
        let Some(mut checker) = self.checker.take_if(|_| !unchecked.is_empty()) else { return };
        let blocks = self.version.manifest.first_blocks(unchecked, CHECK_BYTES);
        let hashes = self.hashes[blocks.start as usize..blocks.end as usize].to_vec();
        self.jobs.spawn_blocking(move || {
            let verdicts = blocks.zip(&hashes).map(|(block, hashes)| checker.check(block, hashes));
            let verdicts = verdicts.collect::<Result<_>>()?;
            Ok(Finished::Check(checker, verdicts))
        });
    }

    fn finish(&mut self, job: Finished) -> Result<()> {
        match job {
            Finished::Check(checker, verdicts) => {
                self.checker = Some(checker);
                for &verdict in &verdicts {
                    let block = self.states.len() as u32;
                    self.states.push(State::Wanted);
                    if verdict == Verdict::Held {
                        self.counts.reused += self.hold(block);
                    }
                }
                let runs = verdicts.chunk_by(Verdict::eq).map(|run| (run[0], run.len() as u32));
                self.outbox.push_back(Packet::Checked(runs.collect()));
            }
            Finished::Write { block, delta_len, is_good: true, .. } => {
                let len = self.hold(block);
                self.counts.reused += delta_len.map_or(0, |delta| len.saturating_sub(delta as u64));
                match self.outbox.back_mut() {
                    Some(Packet::Have(blocks)) => blocks.push(block),
                    _ => self.outbox.push_back(Packet::Have(vec![block])),
                }
            }
            Finished::Write { block, origin: Origin::Sender, delta_len: None, .. } => {
                let name = self.version.describe(block);
                let text = format!(
                    "a block of {name} does not match its hash, so it changed at the sender during \
                     the transfer"
                );
                return Err(Error::new(ErrorKind::Aborted, text));
            }
            Finished::Write { block, origin, .. } => {
                self.states[block as usize] = State::Wanted;
                self.miss(block, origin == Origin::Sender);
            }
        }
        Ok(())
    }

    /// Returns the block's size.
    fn hold(&mut self, block: u32) -> u64 {
        let len = self.version.manifest.block_len(block) as u64;
        self.states[block as usize] = State::Held;
        self.held += 1;
        self.progress.add(len);
        len
    }

    fn miss(&mut self, block: u32, needs_whole: bool) {
        if self.states.get(block as usize) == Some(&State::Wanted) {
            self.outbox.push_back(Packet::Missed { block, needs_whole });
        }
    }
}
