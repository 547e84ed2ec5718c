//! Joins stripes, which arrive in any order and in pieces of any order, into a message.

use std::{
    ops::Range,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    task::Waker,
};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Descriptor, Layout, Message, ranges::Ranges};
use crate::{
    Encoding, Error, Result, TensorMut,
    cuda::Copies,
    sync::lock,
    tensor::{Lent, Loan, Reservation},
};

/// The buffers of a striped message, filled straight from the stripes' streams.
///
/// Each stripe owns its part of the buffers, so any number of threads write different stripes at
/// once. Two streams may carry the same stripe, as when a lane stalls: they take turns, and each
/// byte is written by whichever brings it first.
///
/// The message is released only when every byte of every stripe has been written, so it never
/// shows what a buffer held before.
#[derive(Debug)]
pub struct Assembly {
    layout: Layout,
    /// By index. A stripe's entry is `None` once it has ended.
    stripes: Box<[Mutex<Option<StripeMemory>>]>,
    /// How many stripes have not given their memory back.
    missing: AtomicU64,
    /// One for each tensor. Only `finish` takes this lock.
    loans: Mutex<Vec<Loan>>,
    reservation: Reservation,
    /// Present if any buffer is on a GPU. Each stripe is then gathered on the host, and copied from there.
    copies: Option<Copies>,
}

/// Where one stripe is written.
#[derive(Debug, Default)]
struct StripeMemory {
    parts: SmallVec<[Part; 1]>,
    written: Ranges,
    /// The bytes of a stripe with a lossy encoding or for a GPU, which must be whole to be used.
    staged: Vec<u8>,
}

/// The bytes of one tensor that lie in a stripe.
#[derive(Debug)]
struct Part {
    /// Where they are in the stripe, as it travels.
    place: Range<usize>,
    encoding: Encoding,
    memory: Lent,
}

/// How much of one stream of one stripe has arrived.
#[derive(Debug)]
pub struct StripeReader {
    index: u64,
    span: Range<u64>,
    /// How many bytes travel, and whether they are gathered before they go to their places.
    len: u64,
    is_staged: bool,
    arrived: Ranges,
}

/// One stream's turn at writing a stripe.
pub(crate) struct StripeWriter<'a> {
    stripe: MutexGuard<'a, Option<StripeMemory>>,
    reader: &'a mut StripeReader,
}

impl Assembly {
    /// Starts a message in `buffers`, one for each tensor, or in new memory. It fails with
    /// `OutOfMemory`, before allocating, if the host has too little of that free.
    pub fn new(
        descriptor: &Descriptor,
        stripe_shift: u8,
        buffers: Option<Vec<TensorMut>>,
    ) -> Result<Self> {
        Self::waking(descriptor, stripe_shift, buffers, Waker::noop())
    }

    /// The same, where `waker` hears whenever the copies to buffers on a GPU have caught up.
    pub(crate) fn waking(
        descriptor: &Descriptor,
        stripe_shift: u8,
        buffers: Option<Vec<TensorMut>>,
        waker: &Waker,
    ) -> Result<Self> {
        let layout = Layout::new(descriptor, stripe_shift)?;
        let (reservation, buffers) = match buffers {
            Some(buffers) => (Reservation::default(), buffers),
            None => (Reservation::new(descriptor.byte_len())?, descriptor.allocate()?),
        };
        descriptor.check_buffers(&buffers)?;
        let copies = buffers.iter().any(TensorMut::is_on_device).then(|| Copies::waking(waker));

        let (loans, mut unassigned): (Vec<_>, Vec<_>) =
            buffers.into_iter().map(Loan::anywhere).unzip();
        let mut stripes = Vec::with_capacity(layout.stripes() as usize);
        for index in 0..layout.stripes() {
            let mut stripe = StripeMemory::default();
            let mut start = 0;
            // Stripes and their pieces come in order, so each takes the front of what is left.
            for piece in layout.pieces(layout.span(index)?) {
                let place = start..start + piece.encoded_len();
                start = place.end;
                let memory = unassigned[piece.tensor].split_to(piece.range.len());
                stripe.parts.push(Part { place, encoding: piece.encoding, memory });
            }
            stripes.push(Mutex::new(Some(stripe)));
        }
        Ok(Self {
            missing: AtomicU64::new(layout.stripes()),
            layout,
            stripes: stripes.into(),
            loans: Mutex::new(loans),
            reservation,
            copies,
        })
    }

    /// Fills a new assembly from the same `message`, which has landed elsewhere, in place of its stripes.
    pub(crate) fn fill_from(&mut self, message: &Message, waker: &Waker) -> Result<()> {
        let copies = self.copies.get_or_insert_with(|| Copies::waking(waker));
        for (index, stripe) in (0..).zip(&self.stripes) {
            let parts = lock(stripe).take().into_iter().flat_map(|stripe| stripe.parts);
            for (piece, part) in self.layout.pieces(self.layout.span(index)?).zip(parts) {
                message.0.tensors[piece.tensor].start_copy(piece.range, part.memory, copies);
            }
        }
        *self.missing.get_mut() = 0;
        Ok(())
    }

    /// Whether it is complete, and in the very memory of `buffers`.
    pub(crate) fn lies_in(&self, buffers: &[TensorMut]) -> bool {
        lock(&self.loans).iter().zip(buffers).all(|(loan, buffer)| loan.is_same_memory(buffer))
    }

    /// Its copies to or from a GPU, if it has any.
    pub(crate) fn copies(&self) -> Option<&Copies> {
        self.copies.as_ref()
    }

    /// Starts to read a stream that carries stripe `index`. Several may carry the same stripe.
    pub fn reader(&self, index: u64) -> Result<StripeReader> {
        let span = self.layout.span(index)?;
        let pieces = || self.layout.pieces(span.clone());
        let len = pieces().map(|piece| piece.encoded_len() as u64).sum();
        let encoded = pieces().any(|piece| piece.encoding != Encoding::Exact);
        let is_staged = encoded || self.copies.is_some();
        Ok(StripeReader { index, span, len, is_staged, arrived: Ranges::default() })
    }

    /// Writes those of `bytes`, found `offset` bytes into the stripe, that no stream has written.
    pub fn write(&self, reader: &mut StripeReader, offset: u64, bytes: &[u8]) -> Result<()> {
        self.writer(reader)?.write(offset, bytes)
    }

    /// Locks the reader's stripe for a run of writes.
    pub(crate) fn writer<'a>(&'a self, reader: &'a mut StripeReader) -> Result<StripeWriter<'a>> {
        Ok(StripeWriter { stripe: lock(self.stripe_of(reader)?), reader })
    }

    /// Ends a stripe's stream, which must have had no holes. The first to end completes the stripe.
    pub fn end(&self, reader: StripeReader) -> Result<()> {
        let StripeReader { index, len, .. } = reader;
        let front = reader.arrived.front();
        if front != len {
            let text = format!("stripe {index} of {len} bytes has a hole at {front}");
            return Err(Error::protocol(text));
        }
        let stripe = lock(self.stripe_of(&reader)?).take();
        let Some(stripe) = stripe else { return Ok(()) };
        // The memory goes back, or to a copy, before the stripe is counted, so that `finish` can reclaim it.
        if reader.is_staged {
            stripe.unstage(self.copies.as_ref());
        } else {
            drop(stripe);
        }
        self.reservation.note_written(reader.span.end - reader.span.start);
        self.missing.fetch_sub(1, Ordering::AcqRel);
        Ok(())
    }

    /// Whether every stripe has ended, and every copy.
    pub fn is_complete(&self) -> bool {
        self.missing.load(Ordering::Acquire) == 0
            && self.copies.as_ref().is_none_or(|copies| copies.outcome().is_some())
    }

    /// The message, given the descriptor that this assembly began with. It can be taken once.
    pub fn finish(&self, descriptor: Descriptor) -> Result<Message> {
        let missing = self.missing.load(Ordering::Acquire);
        if missing > 0 {
            return Err(Error::protocol(format!("{missing} stripes are missing")));
        }
        if let Some(copies) = &self.copies {
            copies.outcome().unwrap_or_else(|| Err(Error::invalid("a copy is still in flight")))?;
        }
        let loans = std::mem::take(&mut *lock(&self.loans));
        let reclaim = |loan: Loan| loan.reclaim().expect("every stripe has given its memory back");
        let buffers: Vec<_> = loans.into_iter().map(reclaim).collect();
        descriptor.check_buffers(&buffers)?;
        Ok(Message::from_buffers(descriptor, buffers))
    }

    fn stripe_of(&self, reader: &StripeReader) -> Result<&Mutex<Option<StripeMemory>>> {
        match self.layout.span(reader.index) {
            Ok(span) if span == reader.span => Ok(&self.stripes[reader.index as usize]),
            _ => Err(Error::invalid("the stripe reader is of another message")),
        }
    }
}

impl StripeWriter<'_> {
    /// As [`Assembly::write`].
    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_with(offset, bytes.len(), |start, place| {
            place.copy_from_slice(&bytes[start..][..place.len()]);
        })
    }

    /// The same for `len` bytes that cannot be borrowed. `fill` is given a position among them, and
    /// copies from there until its slice is full.
    pub(crate) fn write_with(
        &mut self,
        offset: u64,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let mut range = self.reader.record(offset, len as u64)?;
        let Some(stripe) = self.stripe.as_mut() else { return Ok(()) };
        while let Some(new) = stripe.written.first_missing(range.clone()) {
            let places = new.start as usize..new.end as usize;
            let mut fill = |start, place: &mut [u8]| fill(start - offset as usize, place);
            if self.reader.is_staged {
                stripe.staged.resize(self.reader.len as usize, 0);
                fill(places.start, &mut stripe.staged[places]);
            } else {
                stripe.fill_parts(places, fill);
            }
            range.start = new.end;
            stripe.written.insert(new);
        }
        Ok(())
    }
}

impl StripeMemory {
    /// Gives `fill` each part's share of `places` in an exact stripe, with the place of its start.
    fn fill_parts(&mut self, mut places: Range<usize>, mut fill: impl FnMut(usize, &mut [u8])) {
        let first = self.parts.partition_point(|part| part.place.end <= places.start);
        for Part { place, memory, .. } in &mut self.parts[first..] {
            let Lent::Host(memory) = memory else { unreachable!("a stripe for a GPU is staged") };
            let end = places.end.min(place.end);
            fill(
                places.start,
                &mut memory.bytes_mut()[places.start - place.start..end - place.start],
            );
            if end == places.end {
                break;
            }
            places.start = end;
        }
    }

    /// Decodes the staged bytes into their places, or starts the `copies` that do.
    fn unstage(self, copies: Option<&Copies>) {
        let staged = Bytes::from(self.staged);
        for Part { place, encoding, memory } in self.parts {
            match memory {
                Lent::Host(mut memory) => encoding.decode(&staged[place], memory.bytes_mut()),
                Lent::Device(memory) => {
                    let encoded = staged.slice(place);
                    copies.expect("an assembly for a GPU has copies").upload(
                        memory,
                        move |pinned| {
                            encoding.decode(&encoded, pinned);
                            Ok(())
                        },
                    );
                }
            }
        }
    }
}

impl StripeReader {
    /// More gaps than losing every other packet of a whole stripe leaves.
    const MAX_GAPS: usize = 2048;

    /// Notes that `len` bytes at `start` have arrived, which must be for the first time.
    fn record(&mut self, start: u64, len: u64) -> Result<Range<u64>> {
        let broken = |how: String| Err(Error::protocol(format!("stripe {} {how}", self.index)));
        let Some(end) = start.checked_add(len).filter(|&end| end <= self.len) else {
            return broken(format!("overruns its {} bytes", self.len));
        };
        if len > 0 {
            if self.arrived.first_missing(start..end) != Some(start..end) {
                return broken(format!("overlaps itself at {start}"));
            }
            self.arrived.insert(start..end);
        }
        if self.arrived.gaps() > Self::MAX_GAPS {
            return broken(format!("has over {} holes", Self::MAX_GAPS));
        }
        Ok(start..end)
    }
}
