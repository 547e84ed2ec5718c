//! What one end tells the other about their connection while it runs.

use bytes::{BufMut, Bytes};

use super::Cursor;
use crate::{Error, Result};

/// The whole contents of a one-way stream that is not a stripe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// The credit has changed.
    Credit(CreditNotice),
    /// The server presents other credentials now, so the client should make a new connection.
    Renew,
}

/// One end's whole position on the credit of both directions.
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

impl Notice {
    /// The length of the longest.
    pub const MAX_BYTES: usize = CreditNotice::BYTES;

    const RENEW: u8 = 3;

    /// Whether a stream that starts with `byte` holds a notice.
    pub fn starts_with(byte: u8) -> bool {
        matches!(byte, CreditNotice::KIND | Self::RENEW)
    }

    /// The whole contents of the notice's stream.
    pub fn encode(&self) -> Bytes {
        match self {
            Self::Credit(notice) => notice.encode(),
            Self::Renew => Bytes::from_static(&[Self::RENEW]),
        }
    }

    /// Reads exactly one notice.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [Self::RENEW] => Ok(Self::Renew),
            _ => CreditNotice::decode(bytes).map(Self::Credit),
        }
    }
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
