//! How two ends adjust a connection's credit while it runs.

use bytes::{BufMut, Bytes};

use super::Cursor;
use crate::{Error, Result};

/// One end's whole position on the credit of both directions, sent on a one-way stream of its own.
///
/// Each notice repeats everything, so only the newest counts. The credit in a direction is the
/// receiver's hello's `budget`, plus its `granted`, minus the sender's `returned`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CreditNotice {
    /// As a receiver: all the credit that the speaker has added since its hello, modulo 2^64.
    pub granted: u64,
    /// As a receiver: how much credit the speaker would like the peer to hold.
    pub target: u64,
    /// As a receiver: the peer's `wanted` that these two answer.
    pub heard: u64,
    /// As a sender: all the credit that the speaker has given back, modulo 2^64.
    pub returned: u64,
    /// As a sender: how much credit the speaker could use.
    pub wanted: u64,
}

impl CreditNotice {
    /// The length of an encoded notice.
    pub const BYTES: usize = 41;

    /// The first byte of its stream. A stripe's is 1.
    pub const KIND: u8 = 2;

    /// The whole contents of the notice's stream.
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(Self::BYTES);
        out.put_u8(Self::KIND);
        for field in [self.granted, self.target, self.heard, self.returned, self.wanted] {
            out.put_u64_le(field);
        }
        out.into()
    }

    /// Reads exactly one notice.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes, "credit notice");
        let kind = cursor.u8()?;
        if kind != Self::KIND {
            return Err(Error::protocol(format!("a credit notice has the wrong kind {kind}")));
        }
        let notice = Self {
            granted: cursor.u64()?,
            target: cursor.u64()?,
            heard: cursor.u64()?,
            returned: cursor.u64()?,
            wanted: cursor.u64()?,
        };
        cursor.end().map(|()| notice)
    }
}
