//! The sending direction of one pipe.
//!
//! ```text
//!  commit ─▶ held ─┬─ within credit: Inline or Striped ─┬─▶ unreceipted ─ Receipt ─▶ forgotten
//!                  └─ too large for it: Ask ─ Grant ────┘
//! ```
//!
//! A message's frame is written to the pipe's encoder, from which the driver takes it. Only then
//! may its stripes leave, so that they seldom reach the peer before their descriptor.

use std::{
    collections::VecDeque,
    task::{Context, Poll},
};

use super::{
    connection::ConnectionState,
    credit::Account,
    ending::{End, Ending, Failure, Loss, Origin},
    outgoing::{Outgoing, Source, Stripe},
    uploads::Uploads,
};
use crate::{
    Descriptor, Error, ErrorKind, Result,
    sync::Waiter,
    wire::{Encoder, Frame, Layout, MAX_INLINE_BYTES, RESERVE},
};

#[derive(Debug, Default)]
pub(super) struct Outbound {
    /// A committed message that waits for credit.
    held: Option<Outgoing>,
    /// The cost of each message that was written and has no receipt, oldest first.
    unreceipted: VecDeque<u64>,
    /// How many messages the peer has taken or refused.
    receipted: u64,
    /// How many messages' frames the driver has taken.
    announced: u64,
    uploads: Uploads,
    /// The number of the message that waits for a grant. Nothing is sent after it until then.
    asking: Option<u64>,
    /// One more than the number of the last striped message.
    striped_until: u64,
    account: Account,
    /// From the receiver's last Window frame: a cap on credit, and whether large messages must ask.
    window: Option<u64>,
    ask_first: bool,
    ending: Ending,
    /// The first refusal that no `flush` has reported.
    refusal: Option<Error>,
    /// The task in `send`, `flush` or `close`.
    sender: Waiter,
    /// A task that waits only for a failure.
    watcher: Waiter,
    /// A task that waits for `uploads` to shorten.
    feeder: Waiter,
}

/// What credit allows a message to do now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Admission {
    OnCredit,
    /// No receipt could make it fit, so it waits for the reader to want it.
    Ask,
    Wait,
}

impl Outbound {
    /// Resolves once `commit` may be called.
    pub(super) fn poll_ready(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<()>> {
        self.check_open()?;
        if self.held.is_none() && self.asking.is_none() {
            return Poll::Ready(Ok(()));
        }
        connection.effects.register(&mut self.sender, cx);
        Poll::Pending
    }

    /// Resolves once fewer than `most` messages have stripes that no connection has taken.
    #[cfg(any(feature = "group", feature = "transfer"))]
    pub(super) fn poll_backlog_below(
        &mut self,
        most: usize,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<()> {
        if self.uploads.len() < most {
            return Poll::Ready(());
        }
        connection.effects.register(&mut self.feeder, cx);
        Poll::Pending
    }

    /// Sends the message in `slot`, or holds it until there is credit.
    ///
    /// A message that was encoded whole, or that met an error, stays in `slot`. That lets the
    /// caller drop it outside the lock.
    pub(super) fn commit(
        &mut self,
        slot: &mut Option<Outgoing>,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        self.check_open()?;
        if self.held.is_some() {
            return Err(Error::invalid("start_send was called before poll_ready was ready"));
        }
        if !self.try_send(slot, out, connection)? {
            self.held = slot.take();
        }
        Ok(())
    }

    /// Resolves once every message is taken and, if `with_end`, the peer has confirmed the end.
    pub(super) fn poll_delivered(
        &mut self,
        cx: &Context<'_>,
        with_end: bool,
        connection: &mut ConnectionState,
    ) -> Poll<Result<()>> {
        let result = match &self.ending {
            Ending::Confirmed(_) => Ok(()),
            Ending::Failed(failure) => match failure.loss {
                Loss::Nothing(_) => Ok(()),
                Loss::End if !with_end => Ok(()),
                Loss::End | Loss::Messages => Err(failure.error.clone()),
            },
            _ if !with_end && self.all_are_taken() => Ok(()),
            _ => {
                connection.effects.register(&mut self.sender, cx);
                return Poll::Pending;
            }
        };
        // A refusal came before any failure, so it is reported first.
        Poll::Ready(self.refusal.take().map_or(result, Err))
    }

    /// Whether the last message has not begun to leave, because the reader has not made room for it.
    #[cfg(feature = "rpc")]
    pub(super) fn waits_for_reader(&self) -> bool {
        self.held.is_some() || self.asking.is_some()
    }

    /// Resolves once this direction has failed.
    #[cfg(feature = "rpc")]
    pub(super) fn poll_failed(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<()> {
        if self.ending.has_failed() {
            return Poll::Ready(());
        }
        connection.effects.register(&mut self.watcher, cx);
        Poll::Pending
    }

    /// Ends after the messages committed so far, unless it has ended already.
    pub(super) fn end(&mut self, end: impl FnOnce() -> End) {
        if self.ending.is_open() {
            self.ending = Ending::Due(end());
        }
    }

    /// Makes a waiting `send` look again, as it must if another task has ended this direction.
    pub(super) fn wake_sender(&mut self, connection: &mut ConnectionState) {
        connection.effects.wake(&mut self.sender);
    }

    /// Takes in a frame by which the peer answers our messages.
    pub(super) fn on_answer(
        &mut self,
        frame: Frame,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        if self.ending.has_failed() {
            return Ok(());
        }
        match (frame, &self.ending) {
            (Frame::Receipt(count), _) => self.on_receipt(count, connection)?,
            (Frame::Grant(number), _) if self.asking == Some(number) => self.asking = None,
            (Frame::Refuse(number, reason), _) if number >= self.receipted => {
                self.on_receipt(number.saturating_add(1), connection)?;
                let error = reason.to_error().context(format!("message {number} was refused"));
                connection.effects.log("message refused", &error);
                self.refusal.get_or_insert(error);
            }
            (Frame::Drained, Ending::Announced(end)) if self.unreceipted.is_empty() => {
                self.ending = Ending::Confirmed(end.clone());
            }
            (Frame::Window { bytes, ask }, _) => {
                self.window = Some(bytes);
                self.ask_first = ask;
            }
            (frame, _) => {
                return Err(Error::protocol(format!("the frame {frame:?} is out of turn")));
            }
        }
        connection.effects.wake(&mut self.sender);
        self.send_held(out, connection)
    }

    /// Sends the held message, if there is one and credit now allows it.
    pub(super) fn send_held(
        &mut self,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        if self.held.is_none() {
            return Ok(());
        }
        let mut slot = self.held.take();
        let sent = self.try_send(&mut slot, out, connection);
        match sent {
            Ok(true) => {
                connection.effects.discard(slot);
                connection.effects.wake(&mut self.sender);
            }
            Ok(false) | Err(_) => self.held = slot,
        }
        sent.map(drop)
    }

    /// The peer takes no more messages.
    pub(super) fn on_stop(&mut self, error: Error, connection: &mut ConnectionState) {
        // A reader that took everything and then stopped on purpose will never read the end, and
        // has no need to. `close` succeeds.
        let on_purpose = error.kind() == ErrorKind::Closed;
        if on_purpose && !self.ending.has_failed() && self.all_are_taken() {
            self.ending = Ending::Confirmed(End::Finish);
        }
        self.fail(error, Origin::Peer, connection);
    }

    /// Drops all that is unsent, unless this direction has failed already.
    ///
    /// Its credit stays in use until `release_credit`, since the peer may still hold the messages.
    pub(super) fn fail(&mut self, error: Error, origin: Origin, connection: &mut ConnectionState) {
        let loss = match &self.ending {
            Ending::Failed(_) => return,
            Ending::Confirmed(end) => Loss::Nothing(end.clone()),
            _ if self.all_are_taken() => Loss::End,
            _ => Loss::Messages,
        };
        self.ending = Ending::Failed(Failure { error, origin, loss });
        self.unreceipted = VecDeque::new();
        connection.effects.discard((self.held.take(), std::mem::take(&mut self.uploads)));
        connection.effects.wake(&mut self.watcher);
        connection.effects.wake(&mut self.feeder);
        connection.effects.wake(&mut self.sender);
    }

    /// The peer holds none of our messages any more, and this direction has failed or ended.
    pub(super) fn release_credit(&mut self, connection: &mut ConnectionState) {
        connection.sending.release_all(&mut self.account);
    }

    /// Writes the end if it is due, and notes that the driver is about to take all of `out`.
    pub(super) fn announce(&mut self, out: &mut Encoder) {
        if let Ending::Due(end) = &self.ending
            && self.held.is_none()
        {
            out.control(&end.to_frame());
            self.ending = Ending::Announced(end.clone());
        }
        self.announced = self.written();
    }

    /// Whether `announce` would write the end.
    pub(super) fn end_is_due(&self) -> bool {
        matches!(self.ending, Ending::Due(_)) && self.held.is_none()
    }

    /// Whether a stripe may leave now.
    pub(super) fn has_stripes(&self) -> bool {
        let number = self.uploads.ready_message();
        number.is_some_and(|number| number < self.announced && self.asking != Some(number))
    }

    /// The next stripe that may leave. `id` is the pipe's number.
    pub(super) fn pop_stripe(
        &mut self,
        id: u64,
        connection: &mut ConnectionState,
    ) -> Option<Stripe> {
        if !self.has_stripes() {
            return None;
        }
        let (stripe, is_last) = self.uploads.pop_stripe(id)?;
        if is_last {
            connection.effects.wake(&mut self.feeder);
        }
        Some(stripe)
    }

    /// Whether no more frames will be written. Until a striped message is taken one may be: an
    /// abort, which stops its upload.
    pub(super) fn is_done_writing(&self) -> bool {
        match self.ending {
            Ending::Open | Ending::Due(_) => false,
            Ending::Announced(_) => self.receipted >= self.striped_until,
            Ending::Confirmed(_) | Ending::Failed(_) => true,
        }
    }

    pub(super) fn ending(&self) -> &Ending {
        &self.ending
    }

    /// How many messages the peer has taken or refused.
    pub(super) fn receipted(&self) -> u64 {
        self.receipted
    }

    /// How many messages have been written to the encoder.
    fn written(&self) -> u64 {
        self.receipted + self.unreceipted.len() as u64
    }

    fn all_are_taken(&self) -> bool {
        self.held.is_none() && self.unreceipted.is_empty()
    }

    fn check_open(&self) -> Result<()> {
        match &self.ending {
            Ending::Open => Ok(()),
            Ending::Failed(failure) => Err(failure.error.clone()),
            _ => Err(Error::new(ErrorKind::Closed, "this end has finished sending")),
        }
    }

    /// The peer has taken or refused `count` messages in all.
    fn on_receipt(&mut self, count: u64, connection: &mut ConnectionState) -> Result<()> {
        if !(self.receipted..=self.announced).contains(&count) {
            let sent = self.announced;
            return Err(Error::protocol(format!("a receipt counts {count} of {sent} messages")));
        }
        let cost = self.unreceipted.drain(..(count - self.receipted) as usize).sum();
        connection.sending.release(&mut self.account, cost);
        self.receipted = count;
        // A refused message may still be asking, or have stripes left.
        self.asking.take_if(|number| *number < count);
        while let Some(upload) = self.uploads.pop_before(count) {
            connection.effects.discard(upload);
        }
        Ok(())
    }

    /// Writes the message in `slot`, or returns false if it must wait. It takes the message only
    /// if stripes remain to be cut from it.
    fn try_send(
        &mut self,
        slot: &mut Option<Outgoing>,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Result<bool> {
        let Some(outgoing) = slot else { return Ok(true) };
        let descriptor = outgoing.message.descriptor();
        let (ask, cost) = match self.admit(descriptor, connection) {
            Admission::Wait => return Ok(false),
            Admission::OnCredit => (false, descriptor.cost()),
            Admission::Ask => (true, 0),
        };

        let is_as_it_lies = !descriptor.is_lossy() && outgoing.on_fetched.is_none();
        if !ask && descriptor.byte_len() <= MAX_INLINE_BYTES && is_as_it_lies {
            out.inline(&outgoing.message, &outgoing.descriptor)?;
        } else {
            let number = self.written();
            let stripe_shift = connection.stripe_shift();
            let stripes = Layout::count_stripes(descriptor, stripe_shift);
            out.striped(descriptor, &outgoing.descriptor, stripe_shift, ask);
            if ask {
                self.asking = Some(number);
            }
            self.striped_until = number + 1;
            if let Some(outgoing) = slot.take_if(|_| stripes > 0) {
                self.uploads.push(Source::new(number, outgoing, stripe_shift), stripes);
            }
        }
        connection.sending.charge(&mut self.account, cost);
        self.unreceipted.push_back(cost);
        Ok(true)
    }

    /// Applies the rules under "Credit" in `docs/protocol.md`.
    fn admit(&self, descriptor: &Descriptor, connection: &mut ConnectionState) -> Admission {
        if self.asking.is_some() {
            return Admission::Wait;
        }
        let cost = descriptor.cost();
        let cap = self.window.map_or(u64::MAX, |window| window.max(RESERVE));
        let must_ask = self.ask_first && descriptor.byte_len() > MAX_INLINE_BYTES;
        if must_ask || cost > cap || !connection.sending.could_allow(&self.account, cost) {
            return Admission::Ask;
        }
        if !connection.sending.allows(&self.account, cost) {
            // More credit may be had for the asking. That takes a round trip, as a grant does, but
            // does not depend on the reader, who may itself be sending.
            self.note_need(cost, connection);
            return if connection.sending.awaits_answer() {
                Admission::Wait
            } else {
                Admission::Ask
            };
        }

        // The oldest message is left out, so that one can be on its way while another is taken.
        let used = self.account.used();
        let ahead = used - self.unreceipted.front().unwrap_or(&0);
        // Credit counts bytes in memory, of which an encoding may send only a quarter.
        let scale = if descriptor.is_lossy() { 4 } else { 1 };
        let total = used.saturating_add(cost);
        if ahead >= connection.path_window.saturating_mul(scale) || total > cap {
            return Admission::Wait;
        }
        self.note_need(total, connection);
        if connection.sending.allows(&self.account, total) {
            Admission::OnCredit
        } else {
            Admission::Wait
        }
    }

    /// Notes that this pipe would use `total` of credit, and has the peer told if that is news.
    fn note_need(&self, total: u64, connection: &mut ConnectionState) {
        if connection.sending.note_need(&self.account, total) {
            connection.effects.wake_driver = true;
        }
    }
}
