//! The receiving direction of one pipe.
//!
//! Messages queue in the order of their frames. An inline one is whole at once, and a striped one
//! when its stripes have landed. The reader takes them in order, and a receipt for each frees the
//! sender's credit.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::{
    connection::ConnectionState,
    credit::{Account, Charge},
    ending::{End, Ending, Failure, Loss, Origin},
    incoming::{AssemblyPlan, Incoming, Memory, Striped, Taken, expects_no_stripe},
    posted::Posted,
};
use crate::{
    Error, Result, TensorMut,
    cuda::WeakCopies,
    sync::Waiter,
    wire::{Assembly, Encoder, Frame, Reason},
};

/// A receipt waits for other traffic until it frees this much credit, or the queue is empty.
const RECEIPT_BYTES: u64 = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// The messages that have not been taken, each with what it is counted as.
    queue: VecDeque<(Incoming, Charge)>,
    posted: Posted,
    /// The copies to the reader's buffers on a GPU, which may outlast their messages.
    copies: Vec<WeakCopies>,
    /// How many messages were taken or refused, and how many of those had to be copied into the
    /// caller's buffers.
    taken: u64,
    copied: u64,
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

/// What to do with a stripe.
#[derive(Debug)]
pub(crate) enum Destination {
    Here(Arc<Assembly>),
    /// It is its message's first. Carry out the plan, and `install` the result.
    Prepare(AssemblyPlan),
    /// Its descriptor may still come, or another task is preparing its message's memory.
    NotYetKnown,
    /// Its message was taken, refused or dropped.
    Gone,
}

/// What a reader finds at the front of the queue.
#[derive(Debug)]
pub(crate) enum Next {
    Message(Taken),
    /// The message with this number asks. Carry out the plan, and `install` the result or refuse.
    NeedsMemory(u64, AssemblyPlan),
    /// The message with this number is whole, and a GPU must copy it to its buffers. Carry out the
    /// plan, fill the result from the message, and `install` that.
    NeedsCopy(u64, Box<(Taken, AssemblyPlan)>),
    /// There was no memory for the message with this number, or no copying it there. Refuse it.
    LacksMemory(u64, Error),
    End,
}

impl Inbound {
    /// Takes in a message or an end.
    pub(super) fn on_frame(
        &mut self,
        frame: Frame,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) -> Result<()> {
        match self.ending {
            Ending::Open => {}
            // The sender had not heard of the failure yet.
            Ending::Failed(_) => {
                connection.effects.discard(frame);
                return Ok(());
            }
            _ => return Err(Error::protocol("a frame follows the end of the pipe")),
        }
        connection.effects.wake(&mut self.reader);
        let (incoming, charge) = match frame {
            Frame::Inline(message) => {
                let charge = Charge::Credit(message.descriptor().cost());
                (Incoming::Inline(message), charge)
            }
            Frame::Striped { descriptor, stripe_shift, ask } => {
                let charge = match ask {
                    true => Charge::Descriptor(descriptor.cost_without_tensors()),
                    false => Charge::Credit(descriptor.cost()),
                };
                (Incoming::striped(descriptor, stripe_shift, ask), charge)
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
        let admitted = if incoming.is_asking() && self.asked {
            Err(Error::protocol("a second message asks before the first is granted"))
        } else {
            connection.receiving.charge(&mut self.account, charge)
        };
        if admitted.is_err() {
            connection.effects.discard(incoming);
            return admitted;
        }
        self.asked |= incoming.is_asking();
        self.queue.push_back((incoming, charge));
        self.match_posted(out);
        Ok(())
    }

    /// Where the stripes of message `number` go.
    pub(super) fn destination(&mut self, number: u64) -> Result<Destination> {
        let Some(index) = self.index_of(number) else { return Ok(Destination::Gone) };
        let striped = match self.queue.get_mut(index) {
            Some((Incoming::Striped(striped), _)) => striped,
            Some(_) => return Err(expects_no_stripe(number)),
            None if self.ending.is_open() => return Ok(Destination::NotYetKnown),
            None => return Ok(Destination::Gone),
        };
        striped.check_expects_stripes(number)?;
        Ok(match &striped.memory {
            Memory::Assembling(assembly) => Destination::Here(assembly.clone()),
            Memory::Unchosen => {
                striped.memory = Memory::Preparing;
                Destination::Prepare(striped.plan(self.posted.take_for_landing(index)))
            }
            Memory::Preparing | Memory::Asking => Destination::NotYetKnown,
            Memory::Lacking(_) => Destination::Gone,
        })
    }

    /// Gives message `number` the memory that was planned for it, and grants it if it asks. Does
    /// nothing if the message has gone meanwhile.
    pub(super) fn install(&mut self, number: u64, assembly: &Arc<Assembly>, out: &mut Encoder) {
        if let Some(copies) = assembly.copies() {
            self.copies.retain(|earlier| earlier.upgrade().is_some());
            self.copies.push(copies.downgrade());
        }
        let Some(index) = self.index_of(number) else { return };
        self.grant(index, out);
        if let Some((Incoming::Striped(striped), _)) = self.queue.get_mut(index)
            && matches!(striped.memory, Memory::Unchosen | Memory::Preparing)
        {
            striped.memory = Memory::Assembling(assembly.clone());
        }
    }

    /// The plan for message `number` has failed with `error`.
    pub(super) fn lack_memory(
        &mut self,
        number: u64,
        error: Error,
        connection: &mut ConnectionState,
    ) {
        if let Some(index) = self.index_of(number)
            && let Some((Incoming::Striped(striped), _)) = self.queue.get_mut(index)
        {
            striped.memory = Memory::Lacking(error);
            connection.effects.wake(&mut self.reader);
        }
    }

    /// Some message has all its stripes.
    pub(super) fn on_whole(&mut self, connection: &mut ConnectionState) {
        connection.effects.wake(&mut self.reader);
    }

    /// Waits for the next message's descriptor, or for the end.
    pub(super) fn poll_head(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<Option<&mut Incoming>>> {
        if !self.queue.is_empty() {
            return Poll::Ready(Ok(Some(&mut self.queue[0].0)));
        }
        match self.end() {
            Some(end) => Poll::Ready(end.to_result().map(|()| None)),
            None => self.wait(self.copies_have_ended(), cx, connection),
        }
    }

    /// Waits for the whole of the next message, or for the end.
    pub(super) fn poll_next(
        &mut self,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<Next>> {
        if ready!(self.poll_head(cx, connection))?.is_none() {
            return Poll::Ready(Ok(Next::End));
        }
        let (first, _) = &self.queue[0];
        if let Some(misfit) = self.posted.first_misfit(first.descriptor()) {
            let number = self.taken;
            return Poll::Ready(Err(misfit.context(format!(
                "message {number} does not fit the buffers posted for it, and waits for `unpost`"
            ))));
        }
        // Asked first, since the last copy may make the message whole at any moment.
        let copies_have_ended = self.copies_have_ended();
        if first.is_whole() {
            return Poll::Ready(Ok(self.take_whole(connection)));
        }
        match first {
            Incoming::Striped(striped) if first.is_asking() && !self.ending.has_failed() => {
                Poll::Ready(Ok(Next::NeedsMemory(self.taken, striped.plan(None))))
            }
            Incoming::Striped(Striped { memory: Memory::Lacking(error), .. }) => {
                Poll::Ready(Ok(Next::LacksMemory(self.taken, error.clone())))
            }
            _ => self.wait(copies_have_ended, cx, connection),
        }
    }

    /// Adds buffers for the first message that has none.
    pub(super) fn post(&mut self, buffers: Vec<TensorMut>, out: &mut Encoder) {
        self.posted.push(buffers);
        self.match_posted(out);
    }

    /// Gives the first message `buffers`, which fit it. Returns any that it had before.
    pub(super) fn post_first(
        &mut self,
        buffers: Vec<TensorMut>,
        out: &mut Encoder,
    ) -> Option<Vec<TensorMut>> {
        let replaced = self.posted.set_first(buffers);
        self.match_posted(out);
        replaced
    }

    pub(super) fn posted(&mut self) -> &mut Posted {
        &mut self.posted
    }

    /// Declines the first message.
    pub(super) fn refuse(
        &mut self,
        reason: Reason,
        out: &mut Encoder,
        connection: &mut ConnectionState,
    ) {
        let number = self.taken;
        let Some(refused) = self.pop(connection) else { return };
        if refused.incoming.is_asking() {
            self.asked = false;
        }
        connection.effects.discard(refused);
        if !self.ending.has_failed() {
            // A refusal is a receipt too.
            out.control(&Frame::Refuse(number, reason));
            self.note_receipt();
        }
        // Buffers that did not fit this message may fit the next.
        self.match_posted(out);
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
            for (_, charge) in &self.queue {
                connection.receiving.release(&mut self.account, *charge);
            }
            connection.effects.discard(std::mem::take(&mut self.queue));
            self.posted.unmatch();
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
        // While an inline message is next, the reader will soon take it, and one receipt can cover
        // both. But small messages may be all that a small window lets through, so their receipts
        // cannot wait for more than half of the credit in use.
        let more_to_take = self.queue.front().is_some_and(|(first, _)| first.is_inline());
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

    /// How many messages were copied into the caller's buffers, having landed elsewhere.
    pub(super) fn copied(&self) -> u64 {
        self.copied
    }

    /// Takes the first message, which is whole, unless a GPU has yet to put it in its place.
    fn take_whole(&mut self, connection: &mut ConnectionState) -> Next {
        let (first, _) = &mut self.queue[0];
        let has_copies = match first.copy_outcome() {
            Some(Err(error)) => return Next::LacksMemory(self.taken, error),
            outcome => outcome.is_some(),
        };
        let needs_gpu =
            |buffers: &[TensorMut]| has_copies || buffers.iter().any(TensorMut::is_on_device);
        match self.posted.take_first_if(needs_gpu) {
            // A receive that is tried again lends the same memory again.
            Some(buffers) if first.lies_in(&buffers) => connection.effects.discard(buffers),
            Some(buffers) => {
                self.copied += 1;
                return Next::NeedsCopy(self.taken, Box::new(first.start_again(buffers)));
            }
            None => {}
        }
        let taken = self.pop(connection).expect("there is a first message");
        self.copied += u64::from(taken.copy_into.is_some());
        Next::Message(taken)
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

    /// The place in the queue of message `number`, unless it has left the queue.
    fn index_of(&self, number: u64) -> Option<usize> {
        usize::try_from(number.checked_sub(self.taken)?).ok()
    }

    fn copies_have_ended(&self) -> bool {
        self.copies.iter().filter_map(WeakCopies::upgrade).all(|copies| copies.outcome().is_some())
    }

    /// Gives the error if this direction has failed, and otherwise has the reader woken at news.
    fn wait<T>(
        &mut self,
        copies_have_ended: bool,
        cx: &Context<'_>,
        connection: &mut ConnectionState,
    ) -> Poll<Result<T>> {
        // After the error, the owner of a buffer may use it again, so no copy may still write to it.
        if let Some(failure) = self.ending.failure().filter(|_| copies_have_ended) {
            return Poll::Ready(Err(failure.error.clone()));
        }
        connection.effects.register(&mut self.reader, cx);
        Poll::Pending
    }

    /// Pairs posted buffers with messages. One that asks is granted as soon as it has buffers,
    /// wherever it is in the queue, so the link does not idle while earlier ones are taken.
    fn match_posted(&mut self, out: &mut Encoder) {
        while let Some(index) = self.posted.next_to_match()
            && let Some((incoming, _)) = self.queue.get(index)
            && self.posted.try_match(incoming.descriptor())
        {
            self.grant(index, out);
        }
    }

    /// Lets the message at `index` send its stripes, if it asks.
    fn grant(&mut self, index: usize, out: &mut Encoder) {
        if !self.ending.has_failed()
            && let Some((Incoming::Striped(striped), _)) = self.queue.get_mut(index)
            && matches!(striped.memory, Memory::Asking)
        {
            striped.memory = Memory::Unchosen;
            self.asked = false;
            out.control(&Frame::Grant(self.taken + index as u64));
        }
    }

    fn pop(&mut self, connection: &mut ConnectionState) -> Option<Taken> {
        let (incoming, charge) = self.queue.pop_front()?;
        connection.receiving.release(&mut self.account, charge);
        self.taken += 1;
        if let Charge::Credit(cost) = charge {
            self.freed += cost;
        }
        Some(Taken { incoming, copy_into: self.posted.pop() })
    }
}
