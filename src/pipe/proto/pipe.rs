//! One pipe: its two directions, and the stream that they share.
//!
//! Each end is both a sender and a receiver, and writes the frames of both roles to one stream.
//! It closes its side of that stream when it has nothing more to write in either role.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;

use super::{
    connection::ConnectionState,
    ending::{End, Origin},
    inbound::{Destination, Inbound, Next},
    incoming::Incoming,
    outbound::Outbound,
    outgoing::{Outgoing, Stripe},
};
use crate::{
    Error, ErrorKind, Result, TensorMut,
    wire::{Assembly, Encoder, Frame, Marker, Reason},
};

#[derive(Debug, Default)]
pub(crate) struct PipeState {
    outbound: Outbound,
    inbound: Inbound,
    /// Frames that the driver has not taken.
    out: Encoder,
    closed: ClosedSides,
}

/// Which ends have closed their side of the pipe's stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum ClosedSides {
    #[default]
    Neither,
    Ours,
    Theirs,
    Both,
}

/// What the application does as a sender.
impl PipeState {
    pub(crate) fn poll_ready(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<()>> {
        self.outbound.poll_ready(cx, connection)
    }

    /// See [`Outbound::poll_backlog_below`].
    #[cfg(any(feature = "group", feature = "transfer"))]
    pub(crate) fn poll_backlog_below(
        &mut self,
        most: usize,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<()> {
        self.outbound.poll_backlog_below(most, cx, connection)
    }

    /// See [`Outbound::commit`].
    pub(crate) fn commit(
        &mut self,
        slot: &mut Option<Outgoing>,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        self.outbound.commit(slot, &mut self.out, connection)
    }

    /// See [`Outbound::poll_delivered`].
    pub(crate) fn poll_delivered(
        &mut self,
        cx: &Context<'_>,
        with_end: bool,
        connection: &mut ConnectionState,
    ) -> Poll<Result<()>> {
        self.outbound.poll_delivered(cx, with_end, connection)
    }

    pub(crate) fn finish(&mut self) {
        self.outbound.end(|| End::Finish);
    }

    /// The sending handle is gone. Unless it had finished, the reader gets an error at the end.
    pub(crate) fn drop_sender(&mut self) {
        let text = "the peer dropped the pipe without finishing it";
        self.outbound.end(|| End::Quit(Reason::new(ErrorKind::Aborted, text)));
    }

    /// How many messages the peer has taken or refused.
    pub(crate) fn delivered(&self) -> u64 {
        self.outbound.receipted()
    }

    /// Whether the peer takes no more messages, or is gone.
    pub(crate) fn sending_has_failed(&self) -> bool {
        self.outbound.ending().has_failed()
    }

    /// Whether the last message that was sent waits for the peer's reader to want it.
    #[cfg(feature = "rpc")]
    pub(crate) fn waits_for_reader(&self) -> bool {
        self.outbound.waits_for_reader()
    }

    /// Resolves once [`sending_has_failed`](Self::sending_has_failed).
    #[cfg(feature = "rpc")]
    pub(crate) fn poll_sending_failed(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<()> {
        self.outbound.poll_failed(cx, connection)
    }

    /// Whether the peer has said that it will take no message of ours, and has taken none.
    #[cfg(feature = "rpc")]
    pub(crate) fn was_turned_away(&self) -> bool {
        self.peers_refusal().is_some() && self.delivered() == 0
    }

    /// Why the peer takes no more messages, if it has said so itself.
    #[cfg(feature = "rpc")]
    pub(crate) fn peers_refusal(&self) -> Option<ErrorKind> {
        let failure = self.outbound.ending().failure()?;
        (failure.origin == Origin::Peer).then(|| failure.error.kind())
    }
}

/// What the application does as a receiver.
impl PipeState {
    /// Waits for the next message's descriptor, or for the end.
    pub(crate) fn poll_head(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<Option<&mut Incoming>>> {
        self.inbound.poll_head(cx, connection)
    }

    /// Waits for the whole of the next message, or for the end.
    pub(crate) fn poll_next(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<Next>> {
        self.inbound.poll_next(cx, connection)
    }

    /// See [`Inbound::post`].
    pub(crate) fn post(&mut self, buffers: Vec<TensorMut>) {
        self.inbound.post(buffers, &mut self.out);
    }

    /// See [`Inbound::post_first`].
    pub(crate) fn post_first(&mut self, buffers: Vec<TensorMut>) -> Option<Vec<TensorMut>> {
        self.inbound.post_first(buffers, &mut self.out)
    }

    /// How many posted sets of buffers have not been received or taken back.
    pub(crate) fn posted(&mut self) -> usize {
        self.inbound.posted().len()
    }

    /// Takes back the posted buffers that no message has been matched with.
    pub(crate) fn unpost(&mut self) -> VecDeque<Vec<TensorMut>> {
        self.inbound.posted().take_waiting()
    }

    /// Says whether the peer's large messages must wait to be accepted.
    pub(crate) fn set_ask_first(&mut self, ask_first: bool) {
        self.inbound.set_wishes(None, ask_first, &mut self.out);
    }

    /// Asks the sender to keep at most `bytes` ahead of the reader.
    pub(crate) fn set_window(&mut self, bytes: u64) {
        self.inbound.set_wishes(Some(bytes), false, &mut self.out);
    }

    /// Declines the next message.
    pub(crate) fn refuse(&mut self, reason: Reason, connection: &mut ConnectionState) {
        self.inbound.refuse(reason, &mut self.out, connection);
    }

    /// Takes no more messages, and tells the peer why.
    #[cfg(feature = "rpc")]
    pub(crate) fn stop_receiving(&mut self, error: &Error, connection: &mut ConnectionState) {
        self.inbound.stop(|| (error.clone(), Reason::from(error)), &mut self.out, connection);
    }

    /// The receiving handle is gone.
    pub(crate) fn drop_receiver(&mut self, connection: &mut ConnectionState) {
        let why = || {
            let error = Error::new(ErrorKind::Closed, "the peer has stopped receiving");
            let reason = Reason::from(&error);
            (error, reason)
        };
        self.inbound.stop(why, &mut self.out, connection);
        if self.posted() > 0 {
            connection.effects.discard(std::mem::take(self.inbound.posted()));
        }
    }

    /// How many messages were taken or refused.
    pub(crate) fn received(&self) -> u64 {
        self.inbound.taken()
    }

    /// See [`Inbound::copied`].
    pub(crate) fn copied(&self) -> u64 {
        self.inbound.copied()
    }
}

/// What ends both directions.
impl PipeState {
    /// The application ends the pipe now, and the peer gets `reason`.
    pub(crate) fn abort(&mut self, reason: Reason, connection: &mut ConnectionState) {
        let error = Error::new(ErrorKind::Aborted, "this end aborted the pipe");
        self.abort_with(reason, error, connection);
    }

    /// Aborts because of something that went wrong, and gives both ends the same error.
    pub(crate) fn abort_for(&mut self, error: Error, connection: &mut ConnectionState) {
        connection.effects.log("pipe broken off", &error);
        self.abort_with(Reason::from(&error), error, connection);
    }

    /// Stops receiving, and ends sending after the messages that are committed.
    pub(super) fn shut_down(&mut self, error: &Error, connection: &mut ConnectionState) {
        let reason = Reason::new(ErrorKind::Closed, "the peer is shutting down");
        self.inbound.stop(|| (error.clone(), reason.clone()), &mut self.out, connection);
        self.outbound.end(|| End::Quit(reason));
        self.outbound.wake_sender(connection);
    }

    /// The connection is gone. Messages that arrived whole can still be taken.
    pub(super) fn disconnect(&mut self, error: &Error, connection: &mut ConnectionState) {
        self.closed = ClosedSides::Both;
        self.inbound.fail(error.clone(), Origin::Local, connection);
        self.outbound.fail(error.clone(), Origin::Local, connection);
        connection.effects.discard(std::mem::take(&mut self.out));
    }

    /// The peer gets `reason`, and waiters here get `error`.
    fn abort_with(&mut self, reason: Reason, error: Error, connection: &mut ConnectionState) {
        // If both directions have failed, frames that tell the peer so are written or read already.
        let peer_knows = self.inbound.ending().has_failed() && self.sending_has_failed();
        if !peer_knows && !self.closed.includes_ours() {
            // The receipt goes first, so the peer knows exactly which messages were taken.
            self.inbound.write_receipt(&mut self.out);
            self.out.control(&Frame::Abort(reason));
        }
        self.inbound.abandon(error.clone(), Origin::Local, connection);
        self.outbound.fail(error, Origin::Local, connection);
    }
}

/// What passes to and from the network.
impl PipeState {
    /// The state of a pipe that this end opens.
    pub(super) fn opening(marker: &Marker) -> Self {
        let mut pipe = Self::default();
        pipe.out.marker(marker);
        pipe
    }

    /// Takes in one of the peer's frames. One that breaks the rules aborts the pipe.
    pub(crate) fn on_frame(&mut self, frame: Frame, connection: &mut ConnectionState) {
        let result = match frame {
            Frame::Inline(_) | Frame::Striped { .. } | Frame::Finish | Frame::Quit(_) => {
                self.inbound.on_frame(frame, &mut self.out, connection)
            }
            Frame::Abort(reason) => {
                self.inbound.abandon(reason.to_error(), Origin::Peer, connection);
                self.outbound.fail(reason.to_error(), Origin::Peer, connection);
                self.outbound.release_credit(connection);
                Ok(())
            }
            Frame::Stop(reason) => {
                self.outbound.on_stop(reason.to_error(), connection);
                self.outbound.release_credit(connection);
                Ok(())
            }
            answer => self.outbound.on_answer(answer, &mut self.out, connection),
        };
        if let Err(error) = result {
            self.abort_for(error, connection);
        }
    }

    /// The connection's credit has changed, which may let a message that waits go.
    pub(super) fn on_credit(&mut self, connection: &mut ConnectionState) {
        if let Err(error) = self.outbound.send_held(&mut self.out, connection) {
            self.abort_for(error, connection);
        }
    }

    /// The peer has closed its side of the stream.
    pub(crate) fn on_stream_end(&mut self, connection: &mut ConnectionState) {
        self.closed =
            if self.closed.includes_ours() { ClosedSides::Both } else { ClosedSides::Theirs };
        // It must have ended its own direction, and have confirmed or stopped ours.
        if self.inbound.ending().is_open() || !self.outbound.ending().is_final() {
            let error = Error::protocol("the pipe's stream ended in mid-conversation");
            self.abort_for(error, connection);
        }
        self.outbound.release_credit(connection);
    }

    /// Where the stripes of the peer's message `number` go.
    pub(super) fn destination(&mut self, number: u64) -> Result<Destination> {
        self.inbound.destination(number)
    }

    /// See [`Inbound::install`].
    pub(crate) fn install(&mut self, number: u64, assembly: &Arc<Assembly>) {
        self.inbound.install(number, assembly, &mut self.out);
    }

    /// See [`Inbound::lack_memory`].
    pub(crate) fn lack_memory(
        &mut self,
        number: u64,
        error: Error,
        connection: &mut ConnectionState,
    ) {
        self.inbound.lack_memory(number, error, connection);
    }

    /// One of the peer's messages may have become whole.
    pub(crate) fn on_whole(&mut self, connection: &mut ConnectionState) {
        self.inbound.on_whole(connection);
    }

    /// Whether `drain_frames` would give anything, be it only the end of the stream.
    pub(super) fn has_frames(&self) -> bool {
        !self.closed.includes_ours()
            && (!self.out.is_empty()
                || self.inbound.report_is_due()
                || self.outbound.end_is_due()
                || self.is_done_writing())
    }

    /// Moves all frames to `chunks`. Returns whether our side of the stream ends after them.
    pub(super) fn drain_frames(&mut self, chunks: &mut VecDeque<Bytes>) -> bool {
        if self.closed.includes_ours() {
            return true;
        }
        // Receipts precede our end, so a confirmed end confirms them too.
        self.inbound.report(&mut self.out);
        self.outbound.announce(&mut self.out);
        chunks.extend(self.out.drain());
        if self.is_done_writing() {
            self.closed = match self.closed {
                ClosedSides::Theirs => ClosedSides::Both,
                _ => ClosedSides::Ours,
            };
        }
        self.closed.includes_ours()
    }

    pub(super) fn has_stripes(&self) -> bool {
        self.outbound.has_stripes()
    }

    /// See [`Outbound::pop_stripe`].
    pub(super) fn pop_stripe(
        &mut self,
        id: u64,
        connection: &mut ConnectionState,
    ) -> Option<Stripe> {
        self.outbound.pop_stripe(id, connection)
    }

    /// Whether both sides of the stream are closed.
    pub(super) fn is_over(&self) -> bool {
        self.closed == ClosedSides::Both
    }

    fn is_done_writing(&self) -> bool {
        self.outbound.is_done_writing() && self.inbound.ending().is_final()
    }
}

impl ClosedSides {
    fn includes_ours(self) -> bool {
        matches!(self, Self::Ours | Self::Both)
    }
}
