//! Lets a connection send past its congestion window, whichever controller sets that.
//!
//! While data is pending, quinn holds even acknowledgements, keep-alives and the close behind the
//! window. After an outage the window is full of lost packets, so a busy connection would say
//! nothing until quinn's own probe, whose wait doubles without limit.

use std::{any::Any, sync::Arc, time::Instant};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory},
};

use super::hints::Hints;

/// More than is ever in flight, and more than quinn paces.
const OPEN_WINDOW: u64 = 1 << 33;

/// Wraps the controllers that another factory makes.
pub(in crate::transport) struct BypassFactory {
    pub(in crate::transport) inner: Arc<dyn ControllerFactory + Send + Sync>,
    pub(in crate::transport) hints: Arc<Hints>,
}

struct Bypass {
    inner: Box<dyn Controller>,
    hints: Arc<Hints>,
}

impl ControllerFactory for BypassFactory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        if let Some(mut kept) = self.hints.take_kept_controller() {
            kept.on_mtu_update(mtu);
            return kept;
        }
        let inner = self.inner.clone().build(now, mtu);
        Box::new(Bypass { inner, hints: self.hints.clone() })
    }
}

impl Controller for Bypass {
    fn window(&self) -> u64 {
        if self.hints.bypasses_window() { OPEN_WINDOW } else { self.inner.window() }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.inner.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, idle: bool, rtt: &RttEstimator) {
        self.hints.count_acknowledged(bytes);
        self.inner.on_ack(now, sent, bytes, idle, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, idle: bool, largest: Option<u64>) {
        self.inner.on_end_acks(now, in_flight, idle, largest);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, _: bool, lost: u64) {
        // quinn calls an outage persistent congestion, after which Cubic would start again from two
        // packets and take many seconds on a long link. It counts as one ordinary loss instead.
        self.inner.on_congestion_event(now, sent, false, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.inner.on_mtu_update(mtu);
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { inner: self.inner.clone_box(), hints: self.hints.clone() })
    }

    fn initial_window(&self) -> u64 {
        self.inner.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
