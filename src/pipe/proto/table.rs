//! All pipes of one connection, by number.

use std::collections::VecDeque;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::{
    connection::ConnectionState,
    credit::Demand,
    inbound::Destination,
    outgoing::Stripe,
    pipe::PipeState,
    schedule::{Listed, Schedule},
};
use crate::{
    Error, Result,
    wire::{CreditNotice, Hello, Marker, StripeHeader},
};

/// A new pipe has one handle for sending and one for receiving.
const HANDLES: u8 = 2;

/// One end of a connection.
///
/// Every change to a pipe goes through [`change`](Self::change), which then schedules whatever the
/// pipe has to send. A pipe is forgotten once its stream is closed and it has no handle.
#[derive(Debug)]
pub(crate) struct PipeTable {
    pipes: FxHashMap<u64, Box<Entry>>,
    /// The number of the first pipe that has not been opened.
    next_id: u64,
    schedule: Schedule,
    pub(crate) connection: ConnectionState,
    phase: Phase,
    /// Whether a stripe has been told to wait since those that wait were last woken.
    stripe_waits: bool,
}

#[derive(Debug, Default)]
struct Entry {
    pipe: PipeState,
    listed: Listed,
    /// How many of the application's handles refer to it.
    handles: u8,
    /// Whether it counts against the number of pipes that the server allows.
    holds_slot: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// No pipe can be opened, and those there are deliver what they have committed.
    ShuttingDown,
    Disconnected,
}

impl PipeTable {
    pub(crate) fn new(connection: ConnectionState) -> Self {
        Self {
            pipes: FxHashMap::default(),
            next_id: 0,
            schedule: Schedule::default(),
            connection,
            phase: Phase::Open,
            stripe_waits: false,
        }
    }

    /// Opens a pipe, with its handles counted. `None` if the connection is ending.
    pub(crate) fn open(&mut self, marker: &Marker) -> Option<u64> {
        if self.phase != Phase::Open {
            return None;
        }
        let pipe = PipeState::opening(marker);
        let id =
            self.insert(Entry { pipe, handles: HANDLES, holds_slot: true, ..Entry::default() });
        // That schedules its marker.
        self.change(id, |_, _| ());
        Some(id)
    }

    /// Adds the next pipe, which the peer has opened. It has no handles until its marker comes.
    pub(crate) fn accept(&mut self) -> u64 {
        self.insert(Entry::default())
    }

    /// Counts the handles of an accepted pipe. Returns false if the pipe is gone.
    pub(crate) fn add_handles(&mut self, id: u64) -> bool {
        self.pipes.get_mut(&id).map(|entry| entry.handles = HANDLES).is_some()
    }

    /// Stops counting one of a pipe's handles, which makes its `last_change`.
    pub(crate) fn drop_handle(
        &mut self,
        id: u64,
        last_change: impl FnOnce(&mut PipeState, &mut ConnectionState),
    ) {
        if let Some(entry) = self.pipes.get_mut(&id) {
            entry.handles -= 1;
            self.change(id, last_change);
        }
    }

    /// Changes a pipe, if it still exists, and then schedules or forgets it as its state requires.
    pub(crate) fn change<T>(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut PipeState, &mut ConnectionState) -> T,
    ) -> Option<T> {
        let entry = self.pipes.get_mut(&id)?;
        let result = change(&mut entry.pipe, &mut self.connection);
        let effects = &mut self.connection.effects;
        self.schedule.add(id, &entry.pipe, &mut entry.listed, effects);
        if entry.pipe.is_over() {
            if std::mem::take(&mut entry.holds_slot) {
                effects.ended_pipes += 1;
            }
            if entry.handles == 0
                && let Some(entry) = self.pipes.remove(&id)
            {
                // It may still hold wakers.
                effects.discard_boxed(entry);
            }
        }
        Some(result)
    }

    /// Has every connection look again at its stripes that wait. It is called after a batch of
    /// frames, which may hold their descriptors, and when a message has been given its memory.
    pub(crate) fn retry_waiting_stripes(&mut self) {
        if std::mem::take(&mut self.stripe_waits) {
            self.connection.effects.wake_driver = true;
            self.connection.effects.wake_lanes = true;
        }
    }

    /// Adds to `ids` the pipes that have come to have frames since the last call.
    pub(crate) fn pipes_with_frames(&mut self, ids: &mut Vec<u64>) {
        self.schedule.drain_with_frames(ids);
    }

    /// Moves a pipe's frames to `chunks`, which lets the stripes that they describe leave. Returns
    /// whether the stream ends after them, or `None` if the pipe is gone.
    pub(crate) fn take_frames(&mut self, id: u64, chunks: &mut VecDeque<Bytes>) -> Option<bool> {
        self.pipes.get_mut(&id)?.listed.for_frames = false;
        self.change(id, |pipe, _| pipe.drain_frames(chunks))
    }

    /// The next stripe for any connection to send.
    pub(crate) fn take_stripe(&mut self) -> Option<Stripe> {
        if let Some(stripe) = self.schedule.returned.pop_front() {
            return Some(stripe);
        }
        while let Some(id) = self.schedule.next_turn() {
            let Some(entry) = self.pipes.get_mut(&id) else { continue };
            let next = entry.pipe.pop_stripe(id, &mut self.connection);
            self.schedule.end_turn(id, &entry.pipe, &mut entry.listed);
            if next.is_some() {
                return next;
            }
        }
        None
    }

    /// Takes back stripes that a lane may not have delivered, to be sent again.
    pub(crate) fn return_stripes(&mut self, stripes: Vec<Stripe>) {
        let effects = &mut self.connection.effects;
        if self.phase == Phase::Disconnected {
            return effects.discard(stripes);
        }
        self.schedule.returned.extend(stripes);
        effects.wake_driver = true;
        effects.wake_lanes = true;
    }

    /// Finds where one of the peer's stripes goes. One that breaks the rules aborts its pipe.
    pub(crate) fn locate_stripe(&mut self, header: &StripeHeader) -> Destination {
        let found = self.change(header.pipe, |pipe, connection| {
            pipe.destination(header.message).unwrap_or_else(|error| {
                pipe.abort_for(error, connection);
                Destination::Gone
            })
        });
        let destination = match found {
            Some(destination) => destination,
            None if header.pipe >= self.next_id => Destination::NotYetKnown,
            None => Destination::Gone,
        };
        if matches!(destination, Destination::NotYetKnown) {
            self.stripe_waits = true;
        }
        destination
    }

    /// Takes in the peer's newest notice, and returns the part that is for our endpoint's budget.
    /// An error ends the connection.
    pub(crate) fn on_notice(&mut self, notice: CreditNotice) -> Result<Demand> {
        if !self.connection.peer_has(Hello::CREDIT_NOTICES) {
            return Err(Error::protocol("a credit notice came, though the hello offered none"));
        }
        let demand = self.connection.on_notice(notice)?;
        self.change_all(PipeState::on_credit);
        Ok(demand)
    }

    /// Stops wanting credit that has not been needed lately. It is called every few seconds.
    pub(crate) fn age_credit(&mut self) {
        self.connection.sending.age();
        // A message that still waits notes its need again.
        self.change_all(PipeState::on_credit);
    }

    /// How many pipes there have ever been, or `None` if one is still open.
    pub(crate) fn pipes_so_far_if_idle(&self) -> Option<u64> {
        self.pipes.values().all(|entry| entry.pipe.is_over()).then_some(self.next_id)
    }

    /// Lets each pipe deliver what it has committed, and nothing more. Waiters get `error`.
    pub(crate) fn shut_down(&mut self, error: &Error) {
        if self.phase == Phase::Open {
            self.phase = Phase::ShuttingDown;
        }
        self.change_all(|pipe, connection| pipe.shut_down(error, connection));
    }

    /// The connection has ended, and every waiter gets `error`.
    pub(crate) fn disconnect(&mut self, error: &Error) {
        self.phase = Phase::Disconnected;
        self.connection.receiving.disconnect();
        self.change_all(|pipe, connection| pipe.disconnect(error, connection));
        let effects = &mut self.connection.effects;
        effects.discard(std::mem::take(&mut self.schedule.returned));
        effects.wake_lanes = true;
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.phase == Phase::Disconnected
    }

    fn insert(&mut self, entry: Entry) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        self.pipes.insert(id, Box::new(entry));
        id
    }

    fn change_all(&mut self, change: impl Fn(&mut PipeState, &mut ConnectionState)) {
        let ids: Vec<u64> = self.pipes.keys().copied().collect();
        for id in ids {
            self.change(id, &change);
        }
    }
}
