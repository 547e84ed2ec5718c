//! Bounds the parts that wait at their owners.
//!
//! A link is always read, so that agreement never waits behind data. But a part may have to wait for
//! its owner's call, or for the other members' parts. So its sender is charged for it until it has
//! been used. Results need no credit, as they are used at once.

use crate::{Error, Result, Tensor};

/// What may wait at one member, from all others. It fills 10 Gbit/s with a round trip of 100 ms.
const TOTAL_BYTES: u64 = 128 << 20;

/// What may wait from each member however many there are, which is eight chunks on
/// the network.
const LEAST_WINDOW: u64 = 1 << 20;

/// The memory that a part takes beyond its payload.
const PART_OVERHEAD: u64 = 256;

pub(super) struct Credit {
    window: u64,
    /// By place.
    accounts: Vec<Account>,
}

#[derive(Clone, Default)]
struct Account {
    /// What this member has been charged by that one.
    spent: u64,
    /// What that member has been charged, and how much of it is used and may be given back.
    held: u64,
    used: u64,
}

pub(super) fn cost(payload: &Tensor) -> u64 {
    payload.byte_len() as u64 + PART_OVERHEAD
}

impl Credit {
    pub(super) fn new(members: usize) -> Self {
        let window = (TOTAL_BYTES / (members as u64 - 1).max(1)).max(LEAST_WINDOW);
        Self { window, accounts: vec![Account::default(); members] }
    }

    pub(super) fn may_send(&self, to: usize) -> bool {
        self.accounts[to].spent < self.window
    }

    pub(super) fn spend(&mut self, to: usize, cost: u64) {
        self.accounts[to].spent += cost;
    }

    pub(super) fn regain(&mut self, from: usize, bytes: u64) {
        self.accounts[from].spent = self.accounts[from].spent.saturating_sub(bytes);
    }

    pub(super) fn hold(&mut self, from: usize, cost: u64) -> Result<()> {
        if self.accounts[from].held >= self.window {
            return Err(Error::protocol("it sends parts beyond its credit"));
        }
        self.accounts[from].held += cost;
        Ok(())
    }

    pub(super) fn note_used(&mut self, from: usize, cost: u64) {
        self.accounts[from].used += cost;
    }

    /// What to give back to `to`, once that is worth a packet.
    pub(super) fn take_refund(&mut self, to: usize) -> Option<u64> {
        let account = &mut self.accounts[to];
        if account.used < self.window / 4 {
            return None;
        }
        account.held -= account.used;
        Some(std::mem::take(&mut account.used))
    }
}
