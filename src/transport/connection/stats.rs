//! What a connection knows of its path.

use std::time::Duration;

use crate::transport::Carrier;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PathStats {
    pub(crate) carrier: Carrier,
    pub(crate) rtt: Duration,
    pub(crate) min_rtt: Duration,
    pub(crate) mtu: u16,
    pub(crate) window: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) acks_received: u64,
    pub(crate) packets_sent: u64,
    pub(crate) packets_lost: u64,
    pub(crate) bytes_acknowledged: u64,
    /// How many probes the peer's host has answered with "port unreachable".
    pub(crate) refusals: u64,
    pub(crate) send_buffer: usize,
    pub(crate) receive_buffer: usize,
}

impl PathStats {
    /// With the window and the counts of `other` added.
    pub(crate) fn plus(self, other: &Self) -> Self {
        Self {
            window: self.window + other.window,
            bytes_sent: self.bytes_sent + other.bytes_sent,
            bytes_received: self.bytes_received + other.bytes_received,
            packets_sent: self.packets_sent + other.packets_sent,
            packets_lost: self.packets_lost + other.packets_lost,
            bytes_acknowledged: self.bytes_acknowledged + other.bytes_acknowledged,
            refusals: self.refusals + other.refusals,
            ..self
        }
    }
}
