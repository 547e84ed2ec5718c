//! Joins stripes, which arrive in any order and in pieces of any order, into a message.

use std::{collections::BTreeMap, ops::Range};

use super::{Descriptor, Layout, Message, layout::Piece};
use crate::{Encoding, Error, Result, TensorMut};

/// The buffers of a striped message, filled straight from the stripes' streams.
///
/// The message is released only when every byte of every stripe has been written, so it never
/// shows what a buffer held before.
#[derive(Debug)]
pub struct Assembly {
    layout: Layout,
    buffers: Vec<TensorMut>,
    done: Vec<bool>,
    missing: u64,
    /// By index, the stripes under way that must be whole to be decoded.
    staged: BTreeMap<u64, Vec<u8>>,
}

/// How much of one stream of one stripe has arrived.
#[derive(Debug)]
pub struct StripeReader {
    index: u64,
    span: Range<u64>,
    /// How many bytes travel, and whether they differ from those in memory.
    len: u64,
    encoded: bool,
    /// Everything before this offset has arrived.
    front: u64,
    /// The start and end of each later run that has arrived.
    runs: BTreeMap<u64, u64>,
}

impl Assembly {
    /// Starts a message in `buffers`, one for each tensor, or in new memory.
    pub fn new(
        descriptor: &Descriptor,
        stripe_shift: u8,
        buffers: Option<Vec<TensorMut>>,
    ) -> Result<Self> {
        let layout = Layout::new(descriptor, stripe_shift)?;
        let buffers = buffers.map_or_else(|| descriptor.allocate(), Ok)?;
        descriptor.check_buffers(&buffers)?;
        let missing = layout.stripes();
        Ok(Self {
            layout,
            buffers,
            done: vec![false; missing as usize],
            missing,
            staged: BTreeMap::new(),
        })
    }

    /// Starts to read a stream that carries stripe `index`. Several may carry the same stripe.
    pub fn reader(&self, index: u64) -> Result<StripeReader> {
        let span = self.layout.span(index)?;
        let pieces = || self.layout.pieces(span.clone());
        let len = pieces().map(|piece| piece.encoded_len() as u64).sum();
        let encoded = pieces().any(|piece| piece.encoding != Encoding::Exact);
        Ok(StripeReader { index, span, len, encoded, front: 0, runs: BTreeMap::new() })
    }

    /// Writes `bytes`, found `offset` bytes into the stripe. A finished stripe is not changed.
    pub fn write(
        &mut self,
        reader: &mut StripeReader,
        offset: u64,
        mut bytes: &[u8],
    ) -> Result<()> {
        let wanted = !self.is_done(reader)?;
        reader.record(offset, bytes.len() as u64)?;
        if wanted && reader.encoded {
            let stage = self.staged.entry(reader.index).or_default();
            stage.resize(reader.len as usize, 0);
            stage[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        } else if wanted {
            let start = reader.span.start + offset;
            for Piece { tensor, range, .. } in self.layout.pieces(start..start + bytes.len() as u64)
            {
                let (piece, rest) = bytes.split_at(range.len());
                self.buffers[tensor].as_bytes_mut()?[range].copy_from_slice(piece);
                bytes = rest;
            }
        }
        Ok(())
    }

    /// Ends a stripe's stream, which must have had no holes.
    pub fn end(&mut self, reader: StripeReader) -> Result<()> {
        let StripeReader { index, front, len, .. } = reader;
        if front != len {
            let text = format!("stripe {index} of {len} bytes has a hole at {front}");
            return Err(Error::protocol(text));
        }
        if !self.is_done(&reader)? {
            if let Some(stage) = self.staged.remove(&index) {
                self.decode(reader.span, &stage)?;
            }
            self.done[index as usize] = true;
            self.missing -= 1;
        }
        Ok(())
    }

    /// Whether every stripe has ended.
    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    /// The message, given the descriptor that this assembly began with.
    pub fn finish(self, descriptor: Descriptor) -> Result<Message> {
        if !self.is_complete() {
            return Err(Error::protocol(format!("{} stripes are missing", self.missing)));
        }
        descriptor.check_buffers(&self.buffers)?;
        Ok(Message::from_buffers(descriptor, self.buffers))
    }

    fn decode(&mut self, span: Range<u64>, mut bytes: &[u8]) -> Result<()> {
        for piece in self.layout.pieces(span) {
            let encoded = bytes.split_off(..piece.encoded_len()).ok_or_else(stranger)?;
            piece
                .encoding
                .decode(encoded, &mut self.buffers[piece.tensor].as_bytes_mut()?[piece.range]);
        }
        Ok(())
    }

    fn is_done(&self, reader: &StripeReader) -> Result<bool> {
        match self.layout.span(reader.index) {
            Ok(span) if span == reader.span => Ok(self.done[reader.index as usize]),
            _ => Err(stranger()),
        }
    }
}

fn stranger() -> Error {
    Error::invalid("the stripe reader is of another message")
}

impl StripeReader {
    /// More runs than losing every other packet of a whole stripe leaves.
    const MAX_RUNS: usize = 2048;

    /// Notes that `len` bytes at `start` have arrived, for the first time.
    fn record(&mut self, start: u64, len: u64) -> Result<()> {
        let (index, size) = (self.index, self.len);
        let broken = |how: String| Err(Error::protocol(format!("stripe {index} {how}")));
        let Some(mut end) = start.checked_add(len).filter(|&end| end <= size) else {
            return broken(format!("overruns its {size} bytes"));
        };
        if len == 0 {
            return Ok(());
        }
        let before = self.runs.range(..end).next_back().map(|(&from, &to)| from..to);
        if start < self.front || before.as_ref().is_some_and(|run| run.end > start) {
            return broken(format!("overlaps itself at {start}"));
        }
        end = self.runs.remove(&end).unwrap_or(end);
        if start == self.front {
            self.front = end;
        } else {
            self.runs.insert(before.filter(|run| run.end == start).map_or(start, |r| r.start), end);
        }
        if self.runs.len() > Self::MAX_RUNS {
            return broken(format!("has over {} holes", Self::MAX_RUNS));
        }
        Ok(())
    }
}
