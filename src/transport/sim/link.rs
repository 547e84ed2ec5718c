//! A bottleneck with a drop-tail queue, delay, loss and reordering.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, rngs::SmallRng};

/// IPv4 and UDP headers, which take their share of the link.
const HEADERS: usize = 28;

/// How late a reordered packet is.
const REORDER_DELAY: Duration = Duration::from_millis(1);

/// Each direction of the path between two hosts.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    /// The bottleneck's rate, in Mbit/s.
    pub mbit: f64,
    /// The round trip with empty queues.
    pub round_trip: Duration,
    /// The longest wait in the bottleneck's queue. Packets that would wait longer are dropped.
    pub queue: Duration,
    /// The share of packets lost at random.
    pub loss: f64,
    /// The share of packets that come a millisecond late.
    pub reorder: f64,
    /// A cap on each pair of ports, in Mbit/s.
    pub flow_mbit: Option<f64>,
}

/// Packets by their fate, and how busy the hosts have been.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// All that were sent.
    pub offered: u64,
    /// Batches that a killed process, or a host that cannot send, tried to send.
    pub unsent: u64,
    /// Those lost at random.
    pub lost: u64,
    /// Those dropped at a full queue.
    pub overflowed: u64,
    /// Those sent with an ECN mark.
    pub marked: u64,
    /// How often a host has looked at the clock, as each turn of a connection does.
    pub clock_reads: u64,
}

/// When the bottleneck, and each flow's shaper, will have sent all that waits.
#[derive(Debug, Default)]
pub(super) struct Queue {
    busy_until: Duration,
    flows: BTreeMap<(u16, u16), Duration>,
}

impl Link {
    /// A clean link whose queue holds one round trip, or 5 ms if that is more.
    pub fn new(mbit: f64, round_trip: Duration) -> Self {
        let queue = round_trip.max(Duration::from_millis(5));
        Self { mbit, round_trip, queue, loss: 0.0, reorder: 0.0, flow_mbit: None }
    }

    /// When a packet that is sent `now` arrives, if it does.
    pub(super) fn carry(
        &self,
        queue: &mut Queue,
        ports: (u16, u16),
        len: usize,
        now: Duration,
        rng: &mut SmallRng,
        counts: &mut Counts,
    ) -> Option<Duration> {
        let time_at = |mbit: f64| Duration::from_secs_f64((len + HEADERS) as f64 * 8e-6 / mbit);
        let flow = queue.flows.entry(ports).or_default();
        if queue.busy_until.max(*flow) > now + self.queue {
            counts.overflowed += 1;
            return None;
        }
        queue.busy_until = queue.busy_until.max(now) + time_at(self.mbit);
        let mut due = queue.busy_until;
        if let Some(cap) = self.flow_mbit {
            *flow = due.max(*flow) + time_at(cap);
            due = *flow;
        }
        if rng.random::<f64>() < self.loss {
            counts.lost += 1;
            return None;
        }
        let late = rng.random::<f64>() < self.reorder;
        Some(due + self.round_trip / 2 + if late { REORDER_DELAY } else { Duration::ZERO })
    }
}
