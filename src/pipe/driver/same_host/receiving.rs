//! Copies the peer's slots into the messages that they belong to.
//!
//! Nothing is read in place, so what the peer does to the memory later changes no message.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Sleep, sleep};

use crate::{
    Error, Result,
    pipe::{
        driver::stripes_in::{locate, no_descriptor, report},
        session::Session,
    },
    transport::same_host::Slots,
    wire::{Assembly, SlotRecord, StripeHeader, StripeReader},
};

pub(super) struct SlotReader {
    /// The slots that the peer has filled, oldest first.
    full: VecDeque<FullSlot>,
    /// How many slots have been emptied in all.
    emptied: u64,
    /// The stripe whose first slot has been emptied, and whose last has not.
    current: Option<Current>,
    /// How long a stripe may wait for its descriptor, and the time limit of one that does.
    patience: Duration,
    waiting: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy)]
struct FullSlot {
    header: StripeHeader,
    len: usize,
    last: bool,
}

struct Current {
    header: StripeHeader,
    offset: u64,
    /// `None` if the stripe is not wanted.
    place: Option<(Weak<Assembly>, StripeReader)>,
}

impl SlotReader {
    pub(super) fn new(patience: Duration) -> Self {
        Self { full: VecDeque::new(), emptied: 0, current: None, patience, waiting: None }
    }

    pub(super) fn add(&mut self, header: StripeHeader, len: u32, last: bool) -> Result<()> {
        if self.full.len() == SlotRecord::SLOTS {
            return Err(Error::protocol("the peer filled a slot that was not empty"));
        }
        self.full.push_back(FullSlot { header, len: len as usize, last });
        Ok(())
    }

    /// Empties the next slot, if it is full and its message is known, and returns what to tell the
    /// peer. A descriptor never waits for a reader, so neither do the slots behind this one.
    pub(super) fn empty_slot(
        &mut self,
        session: &Arc<Session>,
        slots: &Slots,
        cx: &mut Context<'_>,
    ) -> Result<Option<SlotRecord>> {
        let Some(&slot) = self.full.front() else { return Ok(None) };
        let mut current = match self.current.take() {
            Some(current) if current.header == slot.header => current,
            Some(_) => return Err(Error::protocol("a stripe began before the last had ended")),
            None => match self.begin(session, slot.header, cx)? {
                Some(current) => current,
                None => return Ok(None),
            },
        };
        session.with(|state| state.shared_bytes.received += slot.len as u64);
        if let Err(error) = current.copy(slot, session, |at, out| slots.read(self.emptied, at, out))
        {
            report(session, slot.header.pipe, Err(error));
        }
        self.current = (!slot.last).then_some(current);
        self.full.pop_front();
        self.emptied += 1;
        Ok(Some(SlotRecord::Emptied(1)))
    }

    /// Finds where a stripe goes. `None` if its descriptor has not come.
    fn begin(
        &mut self,
        session: &Arc<Session>,
        header: StripeHeader,
        cx: &mut Context<'_>,
    ) -> Result<Option<Current>> {
        let Poll::Ready(place) = locate(session, &header) else {
            let limit = self.waiting.get_or_insert_with(|| Box::pin(sleep(self.patience)));
            let late = limit.as_mut().poll(cx).is_ready();
            return if late { Err(no_descriptor(&header)) } else { Ok(None) };
        };
        self.waiting = None;
        let place = place.map(|(assembly, reader)| (Arc::downgrade(&assembly), reader));
        Ok(Some(Current { header, offset: 0, place }))
    }
}

impl Current {
    /// After an error, the rest of the stripe is not wanted.
    fn copy(
        &mut self,
        slot: FullSlot,
        session: &Session,
        read: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let Some((weak, mut reader)) = self.place.take() else { return Ok(()) };
        let Some(assembly) = weak.upgrade() else { return Ok(()) };
        assembly.writer(&mut reader)?.write_with(self.offset, slot.len, read)?;
        self.offset += slot.len as u64;
        if !slot.last {
            self.place = Some((weak, reader));
            return Ok(());
        }
        assembly.end(reader)?;
        if assembly.is_complete() {
            report(session, slot.header.pipe, Ok(()));
        }
        Ok(())
    }
}
