//! What all pipes of a connection share.

use std::sync::Arc;

use super::{
    credit::{Demand, MemoryUsage, ReceiveCredit, SendCredit, Terms},
    effects::Effects,
};
use crate::{
    Result,
    wire::{CreditNotice, Hello, Layout},
};

/// The least that a pipe may send ahead, which keeps a local link busy while its reader works.
const MIN_PATH_WINDOW: u64 = 4 << 20;

/// With lanes, stripes are 128 KiB, so that all lanes finish a message at about the same time.
const LANE_STRIPE_SHIFT: u8 = 17;

/// They are larger if a lane's window would hold more than this many, since streams are limited.
const STRIPES_IN_A_WINDOW: u64 = 128;

/// The part of a connection's state that each pipe's state machine reads and changes.
#[derive(Debug)]
pub(crate) struct ConnectionState {
    /// The peer's credit, which our messages use.
    pub(super) sending: SendCredit,
    /// Our credit, which the peer's messages use.
    pub(super) receiving: ReceiveCredit,
    /// The capability bits of the peer's hello.
    peer_capabilities: u64,
    /// What the peer was last told of credit, by a notice or at first by our hello.
    last_notice: CreditNotice,
    /// How many bytes a pipe must send ahead to keep the path full.
    pub(super) path_window: u64,
    /// Whether there are several lanes, and the congestion window of an average one.
    has_lanes: bool,
    lane_window: u64,
    pub(crate) effects: Effects,
}

impl ConnectionState {
    /// `our_budget` is the one in our hello, and `endpoint` counts our endpoint's memory.
    pub(crate) fn new(our_budget: u64, endpoint: Arc<MemoryUsage>, theirs: &Hello) -> Self {
        Self {
            sending: SendCredit::new(theirs.budget, theirs.largest_budget.unwrap_or(0))
                .with_long_path_budget(theirs.long_path_budget.unwrap_or(0)),
            receiving: ReceiveCredit::new(our_budget, endpoint),
            peer_capabilities: theirs.capabilities,
            last_notice: CreditNotice { target: our_budget, ..CreditNotice::default() },
            path_window: MIN_PATH_WINDOW,
            has_lanes: false,
            lane_window: 0,
            effects: Effects::default(),
        }
    }

    /// Whether the peer's hello had the `capability` bit.
    pub(crate) fn peer_has(&self, capability: u64) -> bool {
        self.peer_capabilities & capability != 0
    }

    /// `window` is the congestion window, summed over so many `lanes`.
    pub(crate) fn set_congestion_window(&mut self, window: u64, lanes: usize) {
        self.lane_window = window / lanes as u64;
        // A message stays in flight for one round trip, its receipt takes another, and each
        // repair of a loss one more.
        self.path_window = window.saturating_mul(4).max(MIN_PATH_WINDOW);
        self.sending.set_path_window(self.path_window);
    }

    /// Cuts later messages into stripes that several lanes can share, or that suit one.
    pub(crate) fn expect_lanes(&mut self, several: bool) {
        self.has_lanes = several;
    }

    /// A new message is cut into stripes of `1 << stripe_shift` bytes.
    pub(super) fn stripe_shift(&self) -> u8 {
        let largest = *Layout::SHIFTS.end();
        let for_window = (self.lane_window / STRIPES_IN_A_WINDOW).max(1).ilog2() as u8;
        if self.has_lanes { for_window.clamp(LANE_STRIPE_SHIFT, largest) } else { largest }
    }

    /// Takes in what our endpoint's budget now offers the peer.
    pub(crate) fn set_terms(&mut self, terms: Terms) {
        self.receiving.set_terms(terms);
    }

    /// The notice to send, if the peer takes notices and there is news for it.
    pub(crate) fn take_notice(&mut self) -> Option<CreditNotice> {
        if !self.peer_has(Hello::CREDIT_NOTICES) {
            return None;
        }
        let Terms { granted, target, heard } = self.receiving.terms();
        let Demand { returned, wanted } = self.sending.demand();
        let notice = CreditNotice { granted, target, heard, returned, wanted };
        (notice != std::mem::replace(&mut self.last_notice, notice)).then_some(notice)
    }

    /// Takes in the peer's newest notice, and returns the part that is for our endpoint's budget.
    pub(super) fn on_notice(&mut self, notice: CreditNotice) -> Result<Demand> {
        let CreditNotice { granted, target, heard, returned, wanted } = notice;
        let demand = Demand { returned, wanted };
        self.receiving.set_demand(demand)?;
        self.sending.set_terms(Terms { granted, target, heard });
        Ok(demand)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_have_small_stripes_unless_their_windows_would_run_out_of_streams() {
        let hello = Hello::new(crate::Limits::default(), 0, 0);
        let mut connection = ConnectionState::new(0, Arc::default(), &hello);
        for (window, lanes, shift) in [(1, 1, 20), (16, 2, 17), (64, 2, 18), (500, 2, 20)] {
            connection.expect_lanes(lanes > 1);
            connection.set_congestion_window(window << 20, lanes);
            assert_eq!(connection.stripe_shift(), shift);
        }
    }
}
