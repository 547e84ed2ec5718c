//! What a session knows of its lanes.

use std::{collections::BTreeMap, task::Context};

use crate::{pipe::proto::Effects, sync::Waiter, transport::PathStats, wire::MAX_LANES};

/// A session's connections other than the primary.
#[derive(Debug, Default)]
pub(super) struct Lanes {
    live: BTreeMap<u64, Lane>,
    last_id: u64,
    /// The counts of lanes that have gone.
    gone: PathStats,
}

#[derive(Debug, Default)]
struct Lane {
    task: Waiter,
    path: PathStats,
    has_stripes: bool,
}

impl Lanes {
    /// The new lane's id, if there is room.
    pub(super) fn add(&mut self) -> Option<u64> {
        if self.count() >= MAX_LANES {
            return None;
        }
        self.last_id += 1;
        self.live.insert(self.last_id, Lane::default());
        Some(self.last_id)
    }

    pub(super) fn remove(&mut self, id: u64) {
        if let Some(lane) = self.live.remove(&id) {
            self.gone = self.gone.plus(&PathStats { window: 0, ..lane.path });
        }
    }

    pub(super) fn register(
        &mut self,
        id: u64,
        path: PathStats,
        has_stripes: bool,
        cx: &Context<'_>,
    ) {
        let lane = self.live.get_mut(&id).expect("a lane is removed only as its task ends");
        lane.path = path;
        lane.has_stripes = has_stripes;
        lane.task.register(cx);
    }

    /// How many connections there are, counting the primary.
    pub(super) fn count(&self) -> usize {
        1 + self.live.len()
    }

    /// Whether any lane has stripes under way.
    pub(super) fn have_stripes(&self) -> bool {
        self.live.values().any(|lane| lane.has_stripes)
    }

    /// The `primary` connection's path, with every lane's window and counts added.
    pub(super) fn total(&self, primary: PathStats) -> PathStats {
        self.live.values().fold(primary.plus(&self.gone), |sum, lane| sum.plus(&lane.path))
    }

    pub(super) fn wake(&mut self, effects: &mut Effects) {
        for lane in self.live.values_mut() {
            effects.wake(&mut lane.task);
        }
    }
}
