//! One pipe's two directions, and its life from marker to the end of its stream.
//!
//! Each end closes its side of the stream when it has nothing more to say in either role. The
//! state is freed when both sides are closed and no handle is left.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;

use super::{inbound::Inbound, outbound::Outbound, session::Common};
use crate::{
    Error,
    wire::{Encoder, Frame, Reason},
};

#[derive(Debug, Default)]
pub(super) struct PipeState {
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
    /// Frames that the driver has not taken.
    pub(super) out: Encoder,
    pub(super) handles: u8,
    /// A client's place among the pipes that the server allows.
    pub(super) permit: Option<OwnedSemaphorePermit>,
    /// Whether the pipe is in the session's list of that name.
    pub(super) dirty: bool,
    pub(super) striping: bool,
    aborted: bool,
    closed_here: bool,
    closed_there: bool,
}

impl PipeState {
    pub(super) fn receive(&mut self, frame: Frame, common: &mut Common) {
        self.outbound.told |=
            matches!(frame, Frame::Abort(_) | Frame::Stop(_)) && !self.outbound.has_failed();
        let result = match frame {
            Frame::Inline(_) | Frame::Striped { .. } | Frame::Finish | Frame::Quit(_) => {
                self.inbound.arrive(frame, common)
            }
            Frame::Abort(reason) => {
                self.aborted = true;
                self.inbound.abandon(reason.to_error(), common);
                self.outbound.fail(reason.to_error(), common);
                self.outbound.release(common);
                Ok(())
            }
            Frame::Stop(reason) => {
                self.outbound.stopped(reason.to_error(), common);
                self.outbound.release(common);
                Ok(())
            }
            answer => self.outbound.answer(answer, &mut self.out, common),
        };
        if let Err(error) = result {
            self.break_off(error, common);
        }
    }

    /// The peer has closed its side of the stream.
    pub(super) fn peer_closed(&mut self, common: &mut Common) {
        self.closed_there = true;
        if !(self.inbound.has_ended() && self.outbound.is_answered()) {
            self.break_off(Error::protocol("the pipe's stream ended in mid-conversation"), common);
        }
        self.outbound.release(common);
    }

    /// Aborts because of what the peer sent, and gives both ends the same error.
    pub(super) fn break_off(&mut self, error: Error, common: &mut Common) {
        tracing::debug!(%error, "pipe broken off");
        self.abort(Reason::from(&error), error, common);
    }

    /// Ends both directions now. The peer gets `reason`, and waiters here get `error`.
    pub(super) fn abort(&mut self, reason: Reason, error: Error, common: &mut Common) {
        if !std::mem::replace(&mut self.aborted, true) && !self.closed_here {
            // The receipt goes first, so the peer knows exactly which messages were taken.
            self.inbound.report_taken(&mut self.out);
            self.out.control(&Frame::Abort(reason));
        }
        self.inbound.abandon(error.clone(), common);
        self.outbound.fail(error, common);
    }

    /// The connection is gone. Messages that arrived whole can still be taken.
    pub(super) fn disconnect(&mut self, error: &Error, common: &mut Common) {
        (self.closed_here, self.closed_there) = (true, true);
        self.inbound.fail(error.clone(), common);
        self.outbound.fail(error.clone(), common);
        common.discard(std::mem::take(&mut self.out));
    }

    pub(super) fn has_output(&self) -> bool {
        !self.closed_here
            && (!self.out.is_empty()
                || self.inbound.report_is_due()
                || self.outbound.end_is_due()
                || self.is_settled())
    }

    /// Moves all output to `chunks`. Returns whether our side of the stream ends after it.
    pub(super) fn collect(&mut self, chunks: &mut VecDeque<Bytes>) -> bool {
        if !self.closed_here {
            // Receipts precede our end, so a confirmed end confirms them too.
            self.inbound.report(&mut self.out);
            self.outbound.collect(&mut self.out);
            chunks.extend(self.out.drain());
            self.closed_here = self.is_settled();
        }
        self.closed_here
    }

    /// Whether both sides of the stream are closed.
    pub(super) fn is_over(&self) -> bool {
        self.closed_here && self.closed_there
    }

    fn is_settled(&self) -> bool {
        self.outbound.is_settled() && self.inbound.is_settled()
    }
}
