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

use super::{credit::Account, session::Common};
use crate::{
    Descriptor, Error, Message, Result, TensorMut,
    sync::{Waiter, lock},
    wire::{Assembly, Encoder, Frame, Reason},
};

/// A receipt waits for other traffic until it frees this much credit, or the queue is empty.
const RECEIPT_BYTES: u64 = 256 << 10;

/// Where the stripes of a message land. It is empty once the message is no longer wanted.
pub(super) type Landing = Arc<Mutex<Option<Assembly>>>;

#[derive(Debug, Default)]
pub(super) struct Inbound {
    queue: VecDeque<(Body, u64)>,
    /// The caller's buffers for the first message, if it is landing elsewhere.
    target: Option<Vec<TensorMut>>,
    taken: u64,
    /// The count in the last receipt, and the credit freed since.
    reported: u64,
    freed: u64,
    account: Account,
    asked: bool,
    /// What we last told the sender.
    window: Option<u64>,
    ask_first: bool,
    /// What follows the last message.
    end: Option<Result<()>>,
    drained: bool,
    error: Option<Error>,
    pub(super) waiter: Waiter,
}

#[derive(Debug)]
enum Body {
    Whole(Message),
    Asked(Box<Descriptor>, u8),
    Arriving(Box<Descriptor>, Owner),
}

/// Frees a landing's memory even while streams still refer to it.
#[derive(Debug)]
struct Owner(Landing);

/// What to do with a stripe.
pub(super) enum Place {
    Here(Landing),
    /// Its descriptor may still come.
    Wait,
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
    pub(super) fn arrive(&mut self, frame: Frame, common: &mut Common) -> Result<()> {
        if self.error.is_some() {
            return Ok(());
        }
        if self.end.is_some() {
            return Err(Error::protocol("a frame follows the end of the pipe"));
        }
        common.wake(&mut self.waiter);
        let cost = match &frame {
            Frame::Inline(message) => message.descriptor().cost(),
            Frame::Striped { descriptor, ask: false, .. } => descriptor.cost(),
            _ => 0,
        };
        if !common.receiving.covers(&self.account, cost) {
            return Err(Error::protocol(format!("a message of {cost} bytes overdraws its credit")));
        }
        let body = match frame {
            Frame::Inline(message) => Body::Whole(message),
            Frame::Striped { descriptor, stripe_shift, ask: true } => {
                if std::mem::replace(&mut self.asked, true) {
                    return Err(Error::protocol(
                        "a second message asks before the first is granted",
                    ));
                }
                Body::Asked(descriptor, stripe_shift)
            }
            Frame::Striped { descriptor, stripe_shift, ask: false } => {
                let owner = Owner::new(Assembly::new(&descriptor, stripe_shift, None)?);
                Body::Arriving(descriptor, owner)
            }
            end => {
                self.end = Some(if let Frame::Quit(reason) = end {
                    Err(reason.to_error())
                } else {
                    Ok(())
                });
                return Ok(());
            }
        };
        common.receiving.charge(&mut self.account, cost);
        self.queue.push_back((body, cost));
        Ok(())
    }

    pub(super) fn place(&self, number: u64) -> Result<Place> {
        let Some(index) = number.checked_sub(self.taken) else { return Ok(Place::Gone) };
        match usize::try_from(index).ok().and_then(|index| self.queue.get(index)) {
            Some((Body::Arriving(_, owner), _)) => Ok(Place::Here(owner.0.clone())),
            Some(_) => Err(Error::protocol(format!("message {number} expects no stripe"))),
            None if self.end.is_some() || self.error.is_some() => Ok(Place::Gone),
            None => Ok(Place::Wait),
        }
    }

    /// Waits for the next message's descriptor, or for the end.
    pub(super) fn poll_head(&mut self, cx: &Context<'_>) -> Poll<Result<Option<Head<'_>>>> {
        Poll::Ready(match (self.queue.front(), &self.end, &self.error) {
            (Some((body, _)), ..) => Ok(Some(Head {
                descriptor: body.descriptor(),
                asked: matches!(body, Body::Asked(..)),
            })),
            (None, Some(end), _) => end.clone().map(|()| None),
            (None, None, Some(error)) => Err(error.clone()),
            (None, None, None) => {
                self.waiter.register(cx);
                return Poll::Pending;
            }
        })
    }

    /// Waits for the whole of the next message, granting it if it asks.
    pub(super) fn poll_take(
        &mut self,
        cx: &Context<'_>,
        out: &mut Encoder,
        common: &mut Common,
    ) -> Poll<Result<Option<Message>>> {
        if ready!(self.poll_head(cx))?.is_none() {
            return Poll::Ready(Ok(None));
        }
        self.grant(out)?;
        let assembly = match self.queue.front() {
            Some((Body::Arriving(_, owner), _)) => owner.take_complete(),
            _ => None,
        };
        if assembly.is_none() && !matches!(self.queue.front(), Some((Body::Whole(_), _))) {
            self.waiter.register(cx);
            return self.error.clone().map_or(Poll::Pending, |error| Poll::Ready(Err(error)));
        }
        Poll::Ready(match (self.pop(common), assembly) {
            (Some(Body::Whole(message)), _) => Ok(Some(message)),
            (Some(Body::Arriving(descriptor, _)), Some(assembly)) => {
                assembly.finish(*descriptor).map(Some)
            }
            _ => unreachable!("the first message was just seen to be whole"),
        })
    }

    /// Names the buffers for the first message, which match it. Returns any earlier ones.
    pub(super) fn aim(&mut self, buffers: Vec<TensorMut>) -> Option<Vec<TensorMut>> {
        self.target.replace(buffers)
    }

    /// The buffers that the message just taken must still be copied into.
    pub(super) fn take_target(&mut self) -> Option<Vec<TensorMut>> {
        self.target.take()
    }

    /// Declines the first message.
    pub(super) fn refuse(&mut self, reason: Reason, out: &mut Encoder, common: &mut Common) {
        let number = self.taken;
        let Some(body) = self.pop(common) else { return };
        self.asked &= !matches!(body, Body::Asked(..));
        common.discard((body, self.target.take()));
        if self.error.is_none() {
            // A refusal is a receipt too.
            out.control(&Frame::Refuse(number, reason));
            (self.reported, self.freed) = (self.taken, 0);
        }
    }

    /// Tells the sender of a change in how we like to be sent to.
    pub(super) fn prefer(&mut self, window: Option<u64>, ask_first: bool, out: &mut Encoder) {
        let window = window.or(self.window);
        if (window, ask_first) != (self.window, self.ask_first)
            && self.end.is_none()
            && self.error.is_none()
        {
            (self.window, self.ask_first) = (window, ask_first);
            out.control(&Frame::Window { bytes: window.unwrap_or(u64::MAX), ask: ask_first });
        }
    }

    /// Takes no more, and tells the sender unless it has ended and all is taken.
    pub(super) fn stop(
        &mut self,
        why: impl FnOnce() -> (Error, Reason),
        out: &mut Encoder,
        common: &mut Common,
    ) {
        if self.end.is_some() && self.queue.is_empty() {
            return;
        }
        let (error, reason) = why();
        if self.error.is_none() {
            self.report(out);
            out.control(&Frame::Stop(reason));
        }
        self.abandon(error, common);
    }

    /// Fails, and drops the messages that were not taken.
    pub(super) fn abandon(&mut self, error: Error, common: &mut Common) {
        if !self.queue.is_empty() {
            self.end = None;
            common.discard((std::mem::take(&mut self.queue), self.target.take()));
            common.receiving.release_all(&mut self.account);
        }
        self.fail(error, common);
    }

    /// Fails once the messages that are whole have been taken.
    pub(super) fn fail(&mut self, error: Error, common: &mut Common) {
        self.error.get_or_insert(error);
        common.wake(&mut self.waiter);
    }

    /// Whether the sender may be waiting for what `report` would write.
    pub(super) fn report_is_due(&self) -> bool {
        // Small messages may be all that a small window lets through, so their receipts cannot
        // wait for more than half of the credit in use.
        let enough = self.freed >= RECEIPT_BYTES.min(self.account.used());
        let idle = !matches!(self.queue.front(), Some((Body::Whole(_), _)));
        let receipt = self.taken > self.reported && (idle || enough);
        let drained = self.end.is_some() && self.queue.is_empty() && !self.drained;
        self.error.is_none() && (receipt || drained)
    }

    pub(super) fn report_taken(&mut self, out: &mut Encoder) {
        if self.error.is_none() && self.taken > self.reported {
            out.control(&Frame::Receipt(self.taken));
            (self.reported, self.freed) = (self.taken, 0);
        }
    }

    pub(super) fn report(&mut self, out: &mut Encoder) {
        self.report_taken(out);
        if self.error.is_none() && self.end.is_some() && self.queue.is_empty() && !self.drained {
            out.control(&Frame::Drained);
            self.drained = true;
        }
    }

    /// Whether there is nothing more to say.
    pub(super) fn is_settled(&self) -> bool {
        self.drained || self.error.is_some()
    }

    /// Whether there is nothing more to hear.
    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some() || self.error.is_some()
    }

    /// How many messages were taken or refused.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// Finds memory for a first message that asks. After an error it still asks.
    fn grant(&mut self, out: &mut Encoder) -> Result<()> {
        if self.error.is_none()
            && let Some((body, _)) = self.queue.front_mut()
            && let Body::Asked(descriptor, shift) = body
        {
            let owner = Owner::new(Assembly::new(descriptor, *shift, self.target.take())?);
            *body = Body::Arriving(std::mem::take(descriptor), owner);
            self.asked = false;
            out.control(&Frame::Grant(self.taken));
        }
        Ok(())
    }

    fn pop(&mut self, common: &mut Common) -> Option<Body> {
        let (body, cost) = self.queue.pop_front()?;
        common.receiving.release(&mut self.account, cost);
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

impl Owner {
    fn new(assembly: Assembly) -> Self {
        Self(Arc::new(Mutex::new(Some(assembly))))
    }

    fn take_complete(&self) -> Option<Assembly> {
        lock(&self.0).take_if(|assembly| assembly.is_complete())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let assembly = lock(&self.0).take();
        drop(assembly);
    }
}
