//! What a session knows of its lanes.

use std::collections::{BTreeMap, VecDeque};

use super::session::{Common, Stripe};
use crate::{sync::Waiter, transport::PathStats};

/// The most connections in a session, counting the first.
pub(super) const MAX_LANES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Lanes {
    live: BTreeMap<u64, Slot>,
    next_id: u64,
    /// The counts of lanes that have gone.
    gone: PathStats,
    /// Stripes that a lane took and may not have delivered. They go before any other.
    pub(super) returned: VecDeque<Stripe>,
}

#[derive(Debug, Default)]
pub(super) struct Slot {
    pub(super) waiter: Waiter,
    pub(super) path: PathStats,
}

impl Lanes {
    /// The new lane's id, if there is room.
    pub(super) fn join(&mut self) -> Option<u64> {
        (self.count() < MAX_LANES).then(|| {
            self.next_id += 1;
            self.live.insert(self.next_id, Slot::default());
            self.next_id
        })
    }

    pub(super) fn leave(&mut self, id: u64) {
        if let Some(slot) = self.live.remove(&id) {
            self.gone = self.gone.plus(&PathStats { window: 0, ..slot.path });
        }
    }

    pub(super) fn slot(&mut self, id: u64) -> &mut Slot {
        self.live.get_mut(&id).expect("a lane leaves only as it ends")
    }

    /// With the first connection.
    pub(super) fn count(&self) -> usize {
        1 + self.live.len()
    }

    /// The first connection's path, with every lane's window and counts added.
    pub(super) fn total(&self, first: PathStats) -> PathStats {
        self.live.values().fold(first.plus(&self.gone), |sum, slot| sum.plus(&slot.path))
    }

    pub(super) fn wake(&mut self, common: &mut Common) {
        self.live.values_mut().for_each(|slot| common.wake_quietly(&mut slot.waiter));
    }
}
