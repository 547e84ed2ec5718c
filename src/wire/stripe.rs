//! The start of a stripe's stream.

use bytes::{BufMut, Bytes};

use super::Cursor;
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
