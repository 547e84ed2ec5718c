//! Congestion control from a model of the bottleneck's rate and the minimum round trip.
//!
//! quinn paces at 1.25 × window ÷ round trip whatever a controller would like, so the model
//! steers by the window alone. This file only adapts it to quinn.

mod bypass;
mod claim;
mod delivery;
mod duplex;
mod hints;
mod loss;
mod model;
mod peak;
mod round_trip;

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) use bypass::BypassFactory;
pub(super) use hints::Hints;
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
        self.hints.repeat_nothing();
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
        if !app_limited {
            self.factory.hints.repeat_nothing();
        }
        let Some((bytes, sent)) = self.batch.take() else { return };
        self.model.set_peer_buffer(self.factory.hints.peer_buffer());
        if self.factory.hints.has_company() {
            self.model.start_cautiously();
        }
        let received = self.factory.hints.take_received();
        self.model.on_acks(Acks {
            now: self.since(now),
            sent,
            bytes,
            received,
            in_flight,
            app_limited,
        });
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, _: bool, lost_bytes: u64) {
        let random = self.model.on_loss(self.since(now), self.since(sent), lost_bytes);
        match random && self.app_limited {
            true => self.factory.hints.repeat_repairs(lost_bytes, self.model.window()),
            false => self.factory.hints.repeat_nothing(),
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
