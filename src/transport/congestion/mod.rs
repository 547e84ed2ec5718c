//! Congestion control from a model of the bottleneck's rate and the minimum round trip.
//!
//! quinn paces at 1.25 × window ÷ round trip whatever a controller would like, so the model
//! steers by the window alone. This file only adapts it to quinn.

mod claim;
mod delivery;
mod loss;
mod model;
mod peak;
mod round_trip;

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use model::{Acks, Model};
use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory},
};

/// How an endpoint decides how fast to send.
///
/// ```
/// use tensorduct::{Config, Congestion};
///
/// let config = Config::default().congestion(Congestion::Cubic);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Congestion {
    /// Follows the path's measured rate and round trip. It keeps queues short, and tolerates a few
    /// percent of random loss.
    #[default]
    Model,
    /// Cubic (RFC 9438), which takes every loss for congestion. It is slow on long or lossy links.
    Cubic,
}

/// Makes the controller of one connection, and a new one if its path changes.
#[derive(Debug)]
pub(super) struct Factory {
    pub(super) initial_window: u64,
    pub(super) hints: Arc<Hints>,
}

/// What a connection and its controller tell each other, past quinn.
#[derive(Debug, Default)]
pub(super) struct Hints {
    /// The size of the peer's socket buffer, or 0 until its hello says.
    pub(super) peer_buffer: AtomicU64,
    /// How many of the next bytes to send twice.
    ///
    /// Once all else is sent, a repair that is lost costs the message another round trip, and on
    /// a long, lossy link one usually is. The link is idle then, so a second copy is free.
    twice: AtomicU64,
}

impl Hints {
    /// Whether to send a second copy of these `bytes`, which the peer drops if it has the first.
    pub(super) fn repeats(&self, bytes: usize) -> bool {
        let left = self.twice.load(Ordering::Relaxed).checked_sub(bytes as u64);
        left.inspect(|&left| self.twice.store(left, Ordering::Relaxed)).is_some()
    }
}

#[derive(Debug, Clone)]
struct Adapter {
    factory: Arc<Factory>,
    model: Model,
    epoch: Instant,
    /// The bytes of the batch of acknowledgements under way, and when the newest were sent.
    batch: Option<(u64, Duration)>,
    app_limited: bool,
}

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let model = Model::new(self.initial_window, mtu.into());
        Box::new(Adapter { factory: self, model, epoch: now, batch: None, app_limited: false })
    }
}

impl Adapter {
    fn since(&self, time: Instant) -> Duration {
        time.saturating_duration_since(self.epoch)
    }
}

impl Controller for Adapter {
    fn on_ack(&mut self, _: Instant, sent: Instant, bytes: u64, _: bool, _: &RttEstimator) {
        let (total, newest) = self.batch.unwrap_or_default();
        self.batch = Some((total + bytes, newest.max(self.since(sent))));
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, _: Option<u64>) {
        self.app_limited = app_limited;
        let Some((bytes, sent)) = self.batch.take() else { return };
        self.model.set_peer_buffer(self.factory.hints.peer_buffer.load(Ordering::Relaxed));
        self.model.on_acks(Acks { now: self.since(now), sent, bytes, in_flight, app_limited });
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, _: bool, lost_bytes: u64) {
        self.model.on_loss(self.since(now), self.since(sent), lost_bytes);
        let twice = &self.factory.hints.twice;
        if self.app_limited && self.model.loses_at_random() {
            // A repair can be a little larger than what was lost.
            let bytes = twice.load(Ordering::Relaxed) + lost_bytes * 5 / 4;
            twice.store(bytes.min(self.model.window() / 16), Ordering::Relaxed);
        } else {
            twice.store(0, Ordering::Relaxed);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.model.set_mtu(mtu.into());
    }

    fn window(&self) -> u64 {
        self.model.window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        self.factory.initial_window
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
