//! How a message is cut into stripes.

use std::ops::{Range, RangeInclusive};

use bytes::{BufMut, Bytes};

use super::{Cursor, Descriptor, Message};
use crate::{Error, Result};

/// The first bytes of a stripe's stream, which say where it belongs.
///
/// A stripe has an index, not an offset, so no two stripes can overlap in part.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StripeHeader {
    /// The pipe's number within its connection.
    pub pipe: u64,
    /// The message's number within the pipe.
    pub message: u64,
    /// The stripe's number within the message.
    pub index: u64,
}

impl StripeHeader {
    /// The length of an encoded header.
    pub const BYTES: usize = 25;

    /// Leaves room for other kinds of one-way stream.
    const KIND: u8 = 1;

    /// The header's bytes.
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(Self::BYTES);
        out.put_u8(Self::KIND);
        [self.pipe, self.message, self.index].into_iter().for_each(|n| out.put_u64_le(n));
        out.into()
    }

    /// Reads exactly one header.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes, "stripe header");
        let kind = cursor.u8()?;
        if kind != Self::KIND {
            return Err(Error::protocol(format!("a stream has the unknown kind {kind}")));
        }
        let header = Self { pipe: cursor.u64()?, message: cursor.u64()?, index: cursor.u64()? };
        cursor.end().map(|()| header)
    }
}

/// Which bytes of which tensors each stripe of a message holds.
///
/// The tensors are laid end to end and cut at equal steps, so small tensors share a stripe.
#[derive(Debug, Clone)]
pub struct Layout {
    /// Where each tensor ends.
    ends: Vec<u64>,
    shift: u8,
}

impl Layout {
    /// Stripes are 64 KiB to 1 MiB. A longer stream could hold more gaps than QUIC buffers.
    pub const SHIFTS: RangeInclusive<u8> = 16..=20;

    /// The layout of `descriptor`'s tensors in stripes of `1 << stripe_shift` bytes.
    pub fn new(descriptor: &Descriptor, stripe_shift: u8) -> Result<Self> {
        let ends = descriptor.tensors().scan(0u64, |end, (_, spec)| {
            *end = end.saturating_add(spec.byte_len() as u64);
            Some(*end)
        });
        Ok(Self { ends: ends.collect(), shift: Self::check_shift(stripe_shift)? })
    }

    /// How many stripes there are.
    pub fn stripes(&self) -> u64 {
        self.total().div_ceil(1 << self.shift)
    }

    /// The bytes of stripe `index`, shared with the tensors of the message that has this layout.
    pub fn cut(&self, message: &Message, index: u64) -> Result<Vec<Bytes>> {
        let piece = |(tensor, range): (usize, Range<usize>)| match message.0.tensors.get(tensor) {
            Some(tensor) if range.end <= tensor.byte_len() => Ok(tensor.to_bytes()?.slice(range)),
            _ => Err(Error::invalid("the layout is of another message")),
        };
        self.pieces(self.span(index)?).map(piece).collect()
    }

    pub(super) fn check_shift(shift: u8) -> Result<u8> {
        if !Self::SHIFTS.contains(&shift) {
            return Err(Error::protocol(format!("stripes of 2^{shift} bytes are not allowed")));
        }
        Ok(shift)
    }

    /// The positions that stripe `index` holds.
    pub(super) fn span(&self, index: u64) -> Result<Range<u64>> {
        let count = self.stripes();
        if index >= count {
            return Err(Error::protocol(format!("stripe {index} is past the message's {count}")));
        }
        let start = index << self.shift;
        Ok(start..self.total().min(start.saturating_add(1 << self.shift)))
    }

    /// Each tensor that has bytes in `span`, and which of its bytes those are.
    pub(super) fn pieces(&self, span: Range<u64>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let first = self.ends.partition_point(|&end| end <= span.start);
        (first..self.ends.len())
            .map(|tensor| (tensor, tensor.checked_sub(1).map_or(0, |before| self.ends[before])))
            .take_while(move |&(_, start)| start < span.end)
            .map(move |(tensor, start)| {
                let end = self.ends[tensor].min(span.end);
                (tensor, span.start.saturating_sub(start) as usize..(end - start) as usize)
            })
            .filter(|(_, range)| !range.is_empty())
    }

    fn total(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }
}
