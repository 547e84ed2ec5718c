//! Feeds stripes to a connection, only as fast as it sends them.
//!
//! A stripe that QUIC holds cannot be cancelled or given to another pipe's turn, so a connection
//! takes the next one only when it is about to run dry.

use std::collections::VecDeque;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::{
    pipe::{proto::Stripe, session::Session},
    transport::{Connection, PathStats, Stream, Written},
};

/// Unsent bytes below which another stripe is taken: more than a connection sends in one turn.
const LOW_WATER: u64 = 384 << 10;

/// A little under what QUIC adds to each packet, so that the backlog is never overestimated.
const PACKET_OVERHEAD: u64 = 30;

#[derive(Default)]
pub(super) struct StripeSender {
    /// A stripe that waits for a stream, or for room in its stream.
    current: Option<Sending>,
    /// Each stripe that is not wholly acknowledged with its length, and the sum of those. A stripe
    /// that was handed back leaves only its length.
    open: FxHashMap<Stream, (Option<Stripe>, u64)>,
    unacknowledged: u64,
    /// An estimate of the bytes that QUIC holds and has not sent, since quinn does not tell.
    backlog: u64,
    payload_sent: u64,
}

struct Sending {
    stripe: Option<Stripe>,
    stream: Option<Stream>,
    chunks: VecDeque<Bytes>,
}

impl StripeSender {
    /// The peer has acknowledged `stream`.
    pub(super) fn retire(&mut self, stream: Stream) {
        self.unacknowledged -= self.open.remove(&stream).map_or(0, |(_, len)| len);
    }

    /// The peer wants no more of `stream`.
    pub(super) fn stopped(&mut self, conn: &mut Connection, stream: Stream) {
        conn.reset(stream);
        self.retire(stream);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty() && self.current.is_none()
    }

    /// Lets other connections send what the peer has not acknowledged.
    pub(super) fn hand_back(&mut self, session: &Session) {
        let open = self.open.values_mut().map(|(stripe, _)| stripe);
        let current = self.current.as_mut().map(|sending| &mut sending.stripe);
        let mut stripes: Vec<_> = open.chain(current).filter_map(Option::take).collect();
        if stripes.is_empty() {
            return;
        }
        stripes.sort_by_key(|stripe| (stripe.header.message, stripe.header.index));
        session.with(|state| state.table.return_stripes(stripes));
    }

    /// Gives `conn` stripes until it has enough to send, or the session has no more.
    pub(super) fn feed(&mut self, conn: &mut Connection, session: &Session) {
        let PathStats { bytes_sent, packets_sent, window, .. } = conn.stats();
        let payload = bytes_sent.saturating_sub(PACKET_OVERHEAD * packets_sent);
        let sent = payload.saturating_sub(self.payload_sent);
        self.payload_sent = payload;
        self.backlog = self.backlog.saturating_sub(sent).min(self.unacknowledged);
        // The estimate drifts low. This bounds what the drift can add up to.
        let most = window.saturating_mul(5).saturating_add(4 << 20);

        // A turn sends no more than the window, and a slow lane must not hoard.
        let low_water = LOW_WATER.min(window + (32 << 10));

        while self.write(conn) && self.backlog < low_water && self.unacknowledged < most {
            let Some(stripe) = session.with(|state| state.take_stripe_for_network()) else {
                return;
            };
            if let Some(pieces) = cut(&stripe, session) {
                let chunks = std::iter::once(stripe.header.encode()).chain(pieces).collect();
                self.current = Some(Sending { stripe: Some(stripe), stream: None, chunks });
            }
        }
    }

    /// Hands over the current stripe. Returns whether all of it went.
    fn write(&mut self, conn: &mut Connection) -> bool {
        let Some(sending) = &mut self.current else { return true };
        let stream = match sending.stream {
            Some(stream) => stream,
            None => {
                let Some(stream) = conn.open_one_way() else { return false };
                let len = sending.chunks.iter().map(|chunk| chunk.len() as u64).sum();
                self.open.insert(stream, (sending.stripe.take(), len));
                self.unacknowledged += len;
                self.backlog += len;
                *sending.stream.insert(stream)
            }
        };
        if conn.write(stream, &mut sending.chunks) == Written::Blocked {
            return false;
        }
        conn.finish(stream);
        self.current = None;
        true
    }
}

/// The bytes of `stripe`. If they cannot be had, its pipe is aborted.
pub(super) fn cut(stripe: &Stripe, session: &Session) -> Option<Vec<Bytes>> {
    let abort = |error| {
        session.with(|state| {
            state
                .table
                .change(stripe.header.pipe, |pipe, connection| pipe.abort_for(error, connection))
        })
    };
    stripe.cut().map_err(abort).ok()
}
