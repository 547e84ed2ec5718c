//! How a message is cut into stripes.

use std::{
    ops::{Range, RangeInclusive},
    task::Waker,
};

use bytes::Bytes;

use super::{Descriptor, Fetch, Message};
use crate::{Encoding, Error, Result};

/// Which bytes of which tensors each stripe of a message holds.
///
/// The tensors are laid end to end and cut at equal steps, so small tensors share a stripe. One
/// with a lossy encoding starts at a whole block, so that each stripe decodes by itself.
#[derive(Debug, Clone)]
pub struct Layout {
    tensors: Vec<(Range<u64>, Encoding)>,
    shift: u8,
}

/// Some bytes of one tensor, counted in its memory.
pub(super) struct Piece {
    pub(super) tensor: usize,
    pub(super) range: Range<usize>,
    pub(super) encoding: Encoding,
}

impl Layout {
    /// Stripes are 64 KiB to 1 MiB. A longer stream could hold more gaps than QUIC buffers.
    pub const SHIFTS: RangeInclusive<u8> = 16..=20;

    /// The layout of `descriptor`'s tensors in stripes of `1 << stripe_shift` bytes.
    pub fn new(descriptor: &Descriptor, stripe_shift: u8) -> Result<Self> {
        Ok(Self { tensors: places(descriptor).collect(), shift: Self::check_shift(stripe_shift)? })
    }

    /// How many stripes the layout of `descriptor` would have, without allocating it.
    pub(crate) fn count_stripes(descriptor: &Descriptor, stripe_shift: u8) -> u64 {
        let total = if descriptor.is_lossy() {
            places(descriptor).last().map_or(0, |(place, _)| place.end)
        } else {
            descriptor.byte_len()
        };
        total.div_ceil(1 << stripe_shift)
    }

    /// How many stripes there are.
    pub fn stripes(&self) -> u64 {
        self.total().div_ceil(1 << self.shift)
    }

    /// The bytes of stripe `index` of the message that has this layout. Those of exact tensors are
    /// shared, and the rest are encoded now.
    pub fn cut(&self, message: &Message, index: u64) -> Result<Vec<Bytes>> {
        self.cut_fetched(message, index, None)
    }

    /// Starts to bring the bytes of stripe `index` that are on a GPU to the host.
    pub(crate) fn fetch(&self, message: &Message, index: u64, waker: &Waker) -> Fetch {
        let pieces = self.pieces(self.span(index).expect("the message has this stripe"));
        let on_device = pieces.filter_map(|Piece { tensor, range, encoding }| {
            Some((message.0.tensors[tensor].device_bytes()?.slice(range), encoding))
        });
        Fetch::start(on_device, waker)
    }

    /// As [`cut`](Self::cut), with the stripe's `fetch` if the message is on a GPU.
    pub(crate) fn cut_fetched(
        &self,
        message: &Message,
        index: u64,
        fetch: Option<&Fetch>,
    ) -> Result<Vec<Bytes>> {
        let mut fetched = fetch.map(Fetch::pieces).transpose()?.into_iter().flatten();
        let mut out = Vec::new();
        for Piece { tensor, range, encoding } in self.pieces(self.span(index)?) {
            let tensor = message.0.tensors.get(tensor).filter(|it| range.end <= it.byte_len());
            let tensor =
                tensor.ok_or_else(|| Error::invalid("the layout is of another message"))?;
            match encoding.check(tensor.dtype())? {
                _ if tensor.is_on_device() && fetch.is_some() => out.extend(fetched.next()),
                Encoding::Exact => tensor.share_bytes(range, &mut out)?,
                lossy => out.push(lossy.encode(&tensor.as_bytes()?[range]).into()),
            }
        }
        Ok(out)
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
    pub(super) fn pieces(&self, span: Range<u64>) -> impl Iterator<Item = Piece> {
        let first = self.tensors.partition_point(|(place, _)| place.end <= span.start);
        (first..)
            .zip(&self.tensors[first..])
            .take_while(move |(_, (place, _))| place.start < span.end)
            .map(move |(tensor, &(Range { start, end }, encoding))| Piece {
                tensor,
                range: span.start.saturating_sub(start) as usize
                    ..(end.min(span.end) - start) as usize,
                encoding,
            })
            .filter(|piece| !piece.range.is_empty())
    }

    fn total(&self) -> u64 {
        self.tensors.last().map_or(0, |(place, _)| place.end)
    }
}

/// The positions that each tensor takes, and how it travels.
fn places(descriptor: &Descriptor) -> impl Iterator<Item = (Range<u64>, Encoding)> {
    descriptor.entries.iter().scan(0u64, |end, entry| {
        let len = entry.spec.byte_len() as u64;
        let encoding = if len == 0 { Encoding::Exact } else { entry.encoding };
        let step = if encoding == Encoding::Exact { 1 } else { Encoding::BLOCK_BYTES as u64 };
        let start = end.checked_next_multiple_of(step).unwrap_or(u64::MAX);
        *end = start.saturating_add(len);
        Some((start..*end, encoding))
    })
}

impl Piece {
    pub(super) fn encoded_len(&self) -> usize {
        self.encoding.encoded_len(self.range.len())
    }
}
