//! The sending direction of one pipe.
//!
//! ```text
//!  send ─▶ held ─┬─ within credit ─────────────┬─▶ sent ─ Receipt ─▶ forgotten
//!                └─ too large: ask ─ Grant ────┘
//! ```

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll},
};

use super::{credit::Account, session::Common};
use crate::{
    Error, ErrorKind, Message, Result,
    sync::Waiter,
    wire::{Encoder, Frame, Layout, MAX_INLINE_BYTES, RESERVE, Reason},
};

#[derive(Debug, Default)]
pub(super) struct Outbound {
    /// A committed message that waits for credit.
    held: Option<Message>,
    /// The cost of each message that has no receipt.
    sent: VecDeque<u64>,
    receipted: u64,
    /// How many messages the driver has taken. Only their stripes may leave.
    announced: u64,
    /// Messages with stripes that no connection has taken, oldest first.
    uploads: VecDeque<Upload>,
    /// The message that waits for a grant. Nothing is sent after it until then.
    asking: Option<u64>,
    /// One more than the number of the last striped message.
    striped_until: u64,
    account: Account,
    /// The receiver's wishes: a cap on credit, and whether striped messages must ask.
    window: Option<u64>,
    ask_first: bool,
    end: End,
    error: Option<Error>,
    /// The first refusal that no `flush` has reported.
    refusal: Option<Error>,
    /// Whether the error cost any message.
    lost: bool,
    pub(super) waiter: Waiter,
    /// Waits only for the error.
    pub(super) watcher: Waiter,
    /// Whether the error is the peer's own word, which follows its last receipt.
    pub(super) told: bool,
}

/// ```text
///  Open ─ finish or drop ─▶ Due ─ written ─▶ Sent ─ Drained ─▶ Confirmed
/// ```
#[derive(Debug, Default, PartialEq)]
enum End {
    #[default]
    Open,
    /// With a reason, if it is not a clean end.
    Due(Option<Reason>),
    Sent,
    Confirmed,
}

#[derive(Debug)]
struct Upload {
    source: Arc<Source>,
    next: u64,
}

/// A message that stripes are cut from.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) number: u64,
    pub(super) message: Message,
    pub(super) layout: Layout,
}

impl Outbound {
    pub(super) fn poll_ready(&mut self, cx: &Context<'_>) -> Poll<Result<()>> {
        self.check_open()?;
        if self.held.is_none() && self.asking.is_none() {
            return Poll::Ready(Ok(()));
        }
        self.waiter.register(cx);
        Poll::Pending
    }

    /// Commits the message in `slot`, after `poll_ready`. If it is left there, the pipe has no
    /// more need of it.
    pub(super) fn commit(
        &mut self,
        slot: &mut Option<Message>,
        out: &mut Encoder,
        common: &mut Common,
    ) -> Result<()> {
        self.check_open()?;
        if self.held.is_some() {
            return Err(Error::invalid("start_send was called before poll_ready was ready"));
        }
        if !self.try_send(slot, out, common)? {
            self.held = slot.take();
        }
        Ok(())
    }

    /// Resolves once every message is taken and, if `ended`, the peer has seen the end.
    pub(super) fn poll_delivered(&mut self, cx: &Context<'_>, ended: bool) -> Poll<Result<()>> {
        let taken = !self.lost && self.held.is_none() && self.sent.is_empty();
        if taken && (!ended || self.end == End::Confirmed) {
            return Poll::Ready(self.refusal.take().map_or(Ok(()), Err));
        }
        if let Some(error) = &self.error {
            return Poll::Ready(Err(self.refusal.take().unwrap_or_else(|| error.clone())));
        }
        self.waiter.register(cx);
        Poll::Pending
    }

    /// Ends after the messages committed so far: cleanly, unless there is a `reason`.
    pub(super) fn end(&mut self, reason: impl FnOnce() -> Option<Reason>) {
        if self.end == End::Open {
            self.end = End::Due(reason());
        }
    }

    /// Takes in a frame by which the peer answers our messages.
    pub(super) fn answer(
        &mut self,
        frame: Frame,
        out: &mut Encoder,
        common: &mut Common,
    ) -> Result<()> {
        if self.error.is_some() {
            return Ok(());
        }
        match frame {
            Frame::Receipt(count) => self.receipt(count, common)?,
            Frame::Grant(number) if self.asking == Some(number) => self.asking = None,
            Frame::Refuse(number, reason) if number >= self.receipted => {
                self.receipt(number.saturating_add(1), common)?;
                let error = reason.to_error().context(format!("message {number} was refused"));
                tracing::debug!(%error, "message refused");
                self.refusal.get_or_insert(error);
            }
            Frame::Drained if self.end == End::Sent && self.sent.is_empty() => {
                self.end = End::Confirmed;
            }
            Frame::Window { bytes, ask } => (self.window, self.ask_first) = (Some(bytes), ask),
            frame => return Err(Error::protocol(format!("the frame {frame:?} is out of turn"))),
        }
        common.wake(&mut self.waiter);
        self.send_held(out, common)
    }

    /// The peer takes no more. That is no failure to close if it had taken everything.
    pub(super) fn stopped(&mut self, error: Error, common: &mut Common) {
        let (first, on_purpose) = (self.error.is_none(), error.kind() == ErrorKind::Closed);
        self.fail(error, common);
        if first && on_purpose && !self.lost {
            self.end = End::Confirmed;
        }
    }

    /// Keeps the first error, and drops all that is unsent. The credit stays in use until
    /// `release`, since the peer may still hold the messages.
    pub(super) fn fail(&mut self, error: Error, common: &mut Common) {
        if self.error.is_some() {
            return;
        }
        self.lost = self.held.is_some() || !self.sent.is_empty();
        self.error = Some(error);
        self.sent = VecDeque::new();
        common.discard((self.held.take(), std::mem::take(&mut self.uploads)));
        common.wake(&mut self.watcher);
        common.wake(&mut self.waiter);
    }

    /// The peer holds none of our messages any more, and this direction has failed or ended.
    pub(super) fn release(&mut self, common: &mut Common) {
        common.sending.release_all(&mut self.account);
    }

    /// Writes the end if it is due, and notes that the driver takes all of `out`.
    pub(super) fn collect(&mut self, out: &mut Encoder) {
        if self.end_is_due()
            && let End::Due(reason) = std::mem::replace(&mut self.end, End::Sent)
        {
            out.control(&reason.map_or(Frame::Finish, Frame::Quit));
        }
        self.announced = self.count();
    }

    pub(super) fn end_is_due(&self) -> bool {
        matches!(self.end, End::Due(_)) && self.held.is_none() && self.error.is_none()
    }

    pub(super) fn has_stripes(&self) -> bool {
        let may_leave = |number| number < self.announced && self.asking != Some(number);
        self.uploads.front().is_some_and(|upload| may_leave(upload.source.number))
    }

    pub(super) fn next_stripe(&mut self) -> Option<(Arc<Source>, u64)> {
        let ready = self.has_stripes();
        let upload = self.uploads.front_mut().filter(|_| ready)?;
        let stripe = (upload.source.clone(), upload.next);
        upload.next += 1;
        if upload.next == upload.source.layout.stripes() {
            self.uploads.pop_front();
        }
        Some(stripe)
    }

    /// Whether there is nothing more to say. Until a striped message is taken there may be: an
    /// abort, which stops its upload.
    pub(super) fn is_settled(&self) -> bool {
        let ended = matches!(self.end, End::Sent | End::Confirmed);
        self.error.is_some() || (ended && self.receipted >= self.striped_until)
    }

    /// Whether there is nothing more to hear.
    pub(super) fn is_answered(&self) -> bool {
        self.error.is_some() || self.end == End::Confirmed
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// How many messages the peer has taken or refused.
    pub(super) fn receipted(&self) -> u64 {
        self.receipted
    }

    fn count(&self) -> u64 {
        self.receipted + self.sent.len() as u64
    }

    fn check_open(&self) -> Result<()> {
        match (&self.error, &self.end) {
            (Some(error), _) => Err(error.clone()),
            (None, End::Open) => Ok(()),
            (None, _) => Err(Error::new(ErrorKind::Closed, "this end has finished sending")),
        }
    }

    fn receipt(&mut self, count: u64, common: &mut Common) -> Result<()> {
        if !(self.receipted..=self.announced).contains(&count) {
            let sent = self.announced;
            return Err(Error::protocol(format!("a receipt counts {count} of {sent} messages")));
        }
        let cost = self.sent.drain(..(count - self.receipted) as usize).sum();
        common.sending.release(&mut self.account, cost);
        self.receipted = count;
        self.asking.take_if(|number| *number < count);
        while self.uploads.front().is_some_and(|upload| upload.source.number < count) {
            common.discard(self.uploads.pop_front());
        }
        Ok(())
    }

    fn send_held(&mut self, out: &mut Encoder, common: &mut Common) -> Result<()> {
        let Some(held) = self.held.take() else { return Ok(()) };
        let mut slot = Some(held);
        let sent = self.try_send(&mut slot, out, common);
        match sent {
            Ok(true) => common.discard(slot),
            _ => self.held = slot,
        }
        sent.map(drop)
    }

    /// Sends the message in `slot` if credit allows, or asks if no receipt could make it do so.
    /// Returns false if it must wait. An inline message stays in `slot`.
    fn try_send(
        &mut self,
        slot: &mut Option<Message>,
        out: &mut Encoder,
        common: &mut Common,
    ) -> Result<bool> {
        let Some(message) = slot else { return Ok(true) };
        let descriptor = message.descriptor();
        let (cost, small) = (descriptor.cost(), descriptor.byte_len() <= MAX_INLINE_BYTES);
        let cap = self.window.map_or(u64::MAX, |window| window.max(RESERVE));
        let fits = |total| total <= cap && common.sending.offers(&self.account, total);
        let used = self.account.used();
        // The oldest message is left out, so that one can be on its way while another is taken.
        let ahead = used - self.sent.front().unwrap_or(&0);
        // Credit counts bytes in memory, of which an encoding may send only a quarter.
        let path_window =
            common.path_window.saturating_mul(if descriptor.is_lossy() { 4 } else { 1 });
        let ask = !fits(cost) || (self.ask_first && !small);
        let eager = fits(used.saturating_add(cost)) && ahead < path_window;
        if self.asking.is_some() || !(ask || eager) {
            return Ok(false);
        }

        let number = self.count();
        if small && !ask && !descriptor.is_lossy() {
            out.inline(message)?;
        } else {
            let (descriptor, stripe_shift) = (descriptor.clone(), common.stripe_shift);
            let layout = Layout::new(&descriptor, stripe_shift)?;
            out.control(&Frame::Striped { descriptor: descriptor.into(), stripe_shift, ask });
            self.asking = ask.then_some(number);
            self.striped_until = number + 1;
            if let Some(message) = slot.take_if(|_| layout.stripes() > 0) {
                self.uploads.push_back(Upload {
                    source: Arc::new(Source { number, message, layout }),
                    next: 0,
                });
            }
        }
        let cost = if ask { 0 } else { cost };
        common.sending.charge(&mut self.account, cost);
        self.sent.push_back(cost);
        Ok(true)
    }
}
