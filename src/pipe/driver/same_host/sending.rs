//! Copies the session's stripes into this end's slots.

use std::{collections::VecDeque, io};

use bytes::{Buf, Bytes};

use crate::{
    Error, Result,
    pipe::{driver::stripes_out::cut, proto::Stripe, session::Session},
    transport::same_host::Slots,
    wire::SlotRecord,
};

#[derive(Default)]
pub(super) struct SlotWriter {
    /// The stripe that is being copied, and what is left of it.
    current: Option<(Stripe, VecDeque<Bytes>)>,
    /// For each slot that the peer has not emptied, the stripe that ends in it, if one does.
    full: VecDeque<Option<Stripe>>,
    /// How many slots have been filled in all.
    filled: u64,
}

impl SlotWriter {
    pub(super) fn on_emptied(&mut self, count: u32) -> Result<()> {
        if count as usize > self.full.len() {
            return Err(Error::protocol("the peer emptied more slots than were filled"));
        }
        self.full.drain(..count as usize);
        Ok(())
    }

    /// Fills the next slot, if it is free and there is a stripe, and returns what to tell the peer.
    pub(super) fn fill_slot(
        &mut self,
        session: &Session,
        slots: &mut Slots,
    ) -> io::Result<Option<SlotRecord>> {
        if self.full.len() == SlotRecord::SLOTS {
            return Ok(None);
        }
        let (stripe, pieces) = loop {
            if let Some(current) = &mut self.current {
                break current;
            }
            let Some(stripe) = session.with(|state| state.table.take_stripe()) else {
                return Ok(None);
            };
            self.current = cut(&stripe, session).map(|pieces| (stripe, pieces.into()));
        };
        if self.filled == 0 {
            slots.reserve()?;
        }

        let mut len = 0;
        while len < SlotRecord::SLOT_BYTES
            && let Some(piece) = pieces.front_mut()
        {
            let count = piece.len().min(SlotRecord::SLOT_BYTES - len);
            slots.write(self.filled, len, &piece[..count]);
            len += count;
            piece.advance(count);
            if piece.is_empty() {
                pieces.pop_front();
            }
        }
        let (header, last) = (stripe.header, pieces.is_empty());
        self.full.push_back(self.current.take_if(|_| last).map(|(stripe, _)| stripe));
        self.filled += 1;
        session.with(|state| state.shared_bytes.sent += len as u64);
        Ok(Some(SlotRecord::Filled { header, len: len as u32, last }))
    }

    pub(super) fn into_undelivered(self) -> Vec<Stripe> {
        self.full.into_iter().flatten().chain(self.current.map(|(stripe, _)| stripe)).collect()
    }
}
