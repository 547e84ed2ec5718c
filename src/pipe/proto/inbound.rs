//! The receiving direction of one pipe.
//!
//! ```text
//!  Ask ─▶ Asked ─ the application wants it: Grant ─┐
//!  Striped ────────────────────────────────────────┴─▶ Arriving ─┬─ taken ─▶ Receipt
//!  Inline ─▶ Whole ──────────────────────────────────────────────┘
//! ```

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use super::{
    connection::ConnectionState,
    credit::Account,
    ending::{End, Ending, Failure, Loss, Origin},
};
use crate::{
    Descriptor, Error, Message, Result, TensorMut,
    sync::{Waiter, lock},
    wire::{Assembly, Encoder, Frame, Reason},
};

/// A receipt waits for other traffic until it frees this much credit, or the queue is empty.
const RECEIPT_BYTES: u64 = 256 << 10;

/// Where the stripes of a message land. It is empty once the message is no longer wanted.
pub(crate) type Landing = Arc<Mutex<Option<Assembly>>>;

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// The messages that have not been taken, each with the credit that it uses.
    queue: VecDeque<(Body, u64)>,
    /// The caller's buffers for the first message, if it is landing elsewhere.
    target: Option<Vec<TensorMut>>,
    /// How many messages were taken or refused.
    taken: u64,
    /// The count in the last receipt, and the credit freed since.
    reported: u64,
    freed: u64,
    account: Account,
    /// Whether a message waits for a grant.
    asked: bool,
    /// What our last Window frame said.
    window: Option<u64>,
    ask_first: bool,
    ending: Ending,
    reader: Waiter,
}

#[derive(Debug)]
enum Body {
    Whole(Message),
    Asked(Box<Descriptor>, u8),
    Arriving(Box<Descriptor>, LandingOwner),
}

/// Frees a landing's memory even while streams still refer to it.
#[derive(Debug)]
struct LandingOwner(Landing);

/// What to do with a stripe.
pub(crate) enum Destination {
    Here(Landing),
    /// Its descriptor may still come.
    NotYetKnown,
    /// Its message was taken, refused or dropped.
    Gone,
}

/// The first message in the queue, which may be incomplete.
pub(crate) struct Head<'a> {
    pub(crate) descriptor: &'a Descriptor,
    /// Whether it uses no memory until it is received.
    pub(crate) asked: bool,
}

impl Inbound {
    /// Takes in a message or an end.
    pub(super) fn on_frame(
        &mut self,
        frame: Frame,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        match self.ending {
            Ending::Open => {}
            // The sender had not heard of the failure yet.
            Ending::Failed(_) => return Ok(()),
            _ => return Err(Error::protocol("a frame follows the end of the pipe")),
        }
        connection.effects.wake(&mut self.reader);
        let cost = match &frame {
            Frame::Inline(message) => message.descriptor().cost(),
            Frame::Striped { descriptor, ask: false, .. } => descriptor.cost(),
            _ => 0,
        };
        if !connection.receiving.covers(&self.account, cost) {
            return Err(Error::protocol(format!("a message of {cost} bytes overdraws its credit")));
        }
        let body = match frame {
            Frame::Inline(message) => Body::Whole(message),
            Frame::Striped { ask: true, .. } if self.asked => {
                return Err(Error::protocol("a second message asks before the first is granted"));
            }
            Frame::Striped { descriptor, stripe_shift, ask: true } => {
                self.asked = true;
                Body::Asked(descriptor, stripe_shift)
            }
            Frame::Striped { descriptor, stripe_shift, ask: false } => {
                let owner = LandingOwner::new(Assembly::new(&descriptor, stripe_shift, None)?);
                Body::Arriving(descriptor, owner)
            }
            Frame::Quit(reason) => {
                self.ending = Ending::Announced(End::Quit(reason));
                return Ok(());
            }
            _ => {
                self.ending = Ending::Announced(End::Finish);
                return Ok(());
            }
        };
        connection.receiving.charge(&mut self.account, cost);
        self.queue.push_back((body, cost));
        Ok(())
    }

    /// Where the stripes of message `number` go.
    pub(super) fn destination(&self, number: u64) -> Result<Destination> {
        let Some(index) = number.checked_sub(self.taken) else { return Ok(Destination::Gone) };
        match usize::try_from(index).ok().and_then(|index| self.queue.get(index)) {
            Some((Body::Arriving(_, owner), _)) => Ok(Destination::Here(owner.0.clone())),
            Some(_) => Err(Error::protocol(format!("message {number} expects no stripe"))),
            None if self.ending.is_open() => Ok(Destination::NotYetKnown),
            None => Ok(Destination::Gone),
        }
    }

    /// Some message has all its stripes.
    pub(super) fn on_whole(&mut self, connection: &mut ConnectionState) {
        connection.effects.wake(&mut self.reader);
    }

    /// Waits for the next message's descriptor, or for the end.
    pub(super) fn poll_head(&mut self, cx: &Context<'_>) -> Poll<Result<Option<Head<'_>>>> {
        if let Some((body, _)) = self.queue.front() {
            let asked = matches!(body, Body::Asked(..));
            return Poll::Ready(Ok(Some(Head { descriptor: body.descriptor(), asked })));
        }
        match (self.end(), self.ending.failure()) {
            (Some(end), _) => Poll::Ready(end.to_result().map(|()| None)),
            (None, Some(failure)) => Poll::Ready(Err(failure.error.clone())),
            (None, None) => {
                self.reader.register(cx);
                Poll::Pending
            }
        }
    }

    /// Waits for the whole of the next message, granting it if it asks.
    pub(super) fn poll_take(
        &mut self,
        cx: &Context<'_>,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Poll<Result<Option<Message>>> {
        if ready!(self.poll_head(cx))?.is_none() {
            return Poll::Ready(Ok(None));
        }
        self.grant_first(out)?;
        let assembly = match self.queue.front() {
            Some((Body::Arriving(_, owner), _)) => owner.take_complete(),
            _ => None,
        };
        if assembly.is_none() && !matches!(self.queue.front(), Some((Body::Whole(_), _))) {
            if let Some(failure) = self.ending.failure() {
                return Poll::Ready(Err(failure.error.clone()));
            }
            self.reader.register(cx);
            return Poll::Pending;
        }
        Poll::Ready(match (self.pop(connection), assembly) {
            (Some(Body::Whole(message)), _) => Ok(Some(message)),
            (Some(Body::Arriving(descriptor, _)), Some(assembly)) => {
                assembly.finish(*descriptor).map(Some)
            }
            _ => unreachable!("the first message was just seen to be whole"),
        })
    }

    /// Names the buffers for the first message, which match it. Returns any earlier ones.
    pub(super) fn set_target(&mut self, buffers: Vec<TensorMut>) -> Option<Vec<TensorMut>> {
        self.target.replace(buffers)
    }

    /// The buffers that the message just taken must still be copied into.
    pub(super) fn take_target(&mut self) -> Option<Vec<TensorMut>> {
        self.target.take()
    }

    /// Declines the first message.
    pub(super) fn refuse(
        &mut self,
        reason: Reason,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) {
        let number = self.taken;
        let Some(body) = self.pop(connection) else { return };
        if matches!(body, Body::Asked(..)) {
            self.asked = false;
        }
        connection.effects.discard((body, self.target.take()));
        if !self.ending.has_failed() {
            // A refusal is a receipt too.
            out.control(&Frame::Refuse(number, reason));
            self.note_receipt();
        }
    }

    /// Tells the sender if either wish has changed: a cap on its credit, which `None` leaves as it
    /// is, and whether its large messages must ask.
    pub(super) fn set_wishes(&mut self, window: Option<u64>, ask_first: bool, out: &mut Encoder) {
        let window = window.or(self.window);
        if self.ending.is_open() && (window != self.window || ask_first != self.ask_first) {
            self.window = window;
            self.ask_first = ask_first;
            out.control(&Frame::Window { bytes: window.unwrap_or(u64::MAX), ask: ask_first });
        }
    }

    /// Takes no more messages. `why` gives the error for this end and the reason for the sender.
    pub(super) fn stop(
        &mut self,
        why: impl FnOnce() -> (Error, Reason),
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) {
        // With everything taken, the sender is owed Drained and not Stop.
        if self.end().is_some() && self.queue.is_empty() {
            return;
        }
        let (error, reason) = why();
        if !self.ending.has_failed() {
            self.report(out);
            out.control(&Frame::Stop(reason));
        }
        self.abandon(error, Origin::Local, connection);
    }

    /// Fails, and drops the messages that were not taken.
    pub(super) fn abandon(
        &mut self,
        error: Error,
        origin: Origin,
        connection: &mut ConnectionState,
    ) {
        self.fail(error, origin, connection);
        if let Ending::Failed(failure) = &mut self.ending
            && !self.queue.is_empty()
        {
            failure.loss = Loss::Messages;
            connection.effects.discard((std::mem::take(&mut self.queue), self.target.take()));
            connection.receiving.release_all(&mut self.account);
        }
    }

    /// Fails. The reader gets the error once it has taken the messages that are whole.
    pub(super) fn fail(&mut self, error: Error, origin: Origin, connection: &mut ConnectionState) {
        if !self.ending.has_failed() {
            let loss = self.end().cloned().map_or(Loss::End, Loss::Nothing);
            self.ending = Ending::Failed(Failure { error, origin, loss });
        }
        connection.effects.wake(&mut self.reader);
    }

    /// Whether the sender may be waiting for what `report` would write.
    pub(super) fn report_is_due(&self) -> bool {
        if self.ending.has_failed() {
            return false;
        }
        // While a whole message is next, the reader will soon take it, and one receipt can cover
        // both. But small messages may be all that a small window lets through, so their receipts
        // cannot wait for more than half of the credit in use.
        let more_to_take = matches!(self.queue.front(), Some((Body::Whole(_), _)));
        let frees_enough = self.freed >= RECEIPT_BYTES.min(self.account.used());
        let receipt = self.taken > self.reported && (!more_to_take || frees_enough);
        receipt || (matches!(self.ending, Ending::Announced(_)) && self.queue.is_empty())
    }

    /// Writes a receipt, if any message was taken since the last.
    pub(super) fn write_receipt(&mut self, out: &mut Encoder) {
        if !self.ending.has_failed() && self.taken > self.reported {
            out.control(&Frame::Receipt(self.taken));
            self.note_receipt();
        }
    }

    /// Writes a receipt, and Drained if the end has come and all before it is taken.
    pub(super) fn report(&mut self, out: &mut Encoder) {
        self.write_receipt(out);
        if let Ending::Announced(end) = &self.ending
            && self.queue.is_empty()
        {
            out.control(&Frame::Drained);
            self.ending = Ending::Confirmed(end.clone());
        }
    }

    pub(super) fn ending(&self) -> &Ending {
        &self.ending
    }

    /// How many messages were taken or refused.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// What follows the last message, if that has arrived and no message was dropped.
    fn end(&self) -> Option<&End> {
        match &self.ending {
            Ending::Announced(end) | Ending::Confirmed(end) => Some(end),
            Ending::Failed(Failure { loss: Loss::Nothing(end), .. }) => Some(end),
            _ => None,
        }
    }

    fn note_receipt(&mut self) {
        self.reported = self.taken;
        self.freed = 0;
    }

    /// If the first message asks, gives it memory and grants it. If there is no memory, it stays
    /// as it was.
    fn grant_first(&mut self, out: &mut Encoder) -> Result<()> {
        if !self.ending.has_failed()
            && let Some((body, _)) = self.queue.front_mut()
            && let Body::Asked(descriptor, shift) = body
        {
            let owner = LandingOwner::new(Assembly::new(descriptor, *shift, self.target.take())?);
            *body = Body::Arriving(std::mem::take(descriptor), owner);
            self.asked = false;
            out.control(&Frame::Grant(self.taken));
        }
        Ok(())
    }

    fn pop(&mut self, connection: &mut ConnectionState) -> Option<Body> {
        let (body, cost) = self.queue.pop_front()?;
        connection.receiving.release(&mut self.account, cost);
        self.taken += 1;
        self.freed += cost;
        Some(body)
    }
}

impl Body {
    fn descriptor(&self) -> &Descriptor {
        match self {
            Self::Whole(message) => message.descriptor(),
            Self::Asked(descriptor, _) | Self::Arriving(descriptor, _) => descriptor,
        }
    }
}

impl LandingOwner {
    fn new(assembly: Assembly) -> Self {
        Self(Arc::new(Mutex::new(Some(assembly))))
    }

    fn take_complete(&self) -> Option<Assembly> {
        lock(&self.0).take_if(|assembly| assembly.is_complete())
    }
}

impl Drop for LandingOwner {
    fn drop(&mut self) {
        let assembly = lock(&self.0).take();
        drop(assembly);
    }
}
