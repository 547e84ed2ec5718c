//! What two processes on one host say about the memory that they share.

use std::fmt;

use bytes::BufMut;

use super::{Cursor, StripeHeader};
use crate::{Error, Result};

/// In a client's hello: where it waits for a server on its host to hand it shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Invitation {
    /// What names the client's Unix socket. Any process on the host can see it.
    pub name: [u8; 16],
    /// What the server sends there, to prove that it is the one that read the hello.
    pub secret: [u8; 16],
    /// The client's UDP port. A server that sees another has a relay between them.
    pub port: u16,
}

/// One record on the Unix socket. Each direction fills its slots of the memory in turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SlotRecord {
    /// The speaker's next slot holds the next bytes of a stripe.
    Filled {
        /// The stripe. Its slots follow each other.
        header: StripeHeader,
        /// How many bytes the slot holds.
        len: u32,
        /// Whether the stripe ends with them.
        last: bool,
    },
    /// The speaker has emptied this many more of the other end's slots.
    Emptied(u32),
}

impl Invitation {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.name);
        out.put_slice(&self.secret);
        out.put_u16_le(self.port);
    }

    pub(super) fn decode(cursor: &mut Cursor<'_>) -> Result<Self> {
        Ok(Self { name: cursor.array()?, secret: cursor.array()?, port: cursor.u16()? })
    }
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invitation").field("port", &self.port).finish_non_exhaustive()
    }
}

impl SlotRecord {
    /// The length of every record.
    pub const BYTES: usize = 32;

    /// How many slots each direction has.
    pub const SLOTS: usize = 8;

    /// The size of a slot.
    pub const SLOT_BYTES: usize = 256 << 10;

    const MORE: u32 = 1;
    const LAST: u32 = 2;
    const EMPTIED: u32 = 3;

    /// Appends the record's bytes.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, count, place) = match *self {
            Self::Filled { header: StripeHeader { pipe, message, index }, len, last } => {
                (if last { Self::LAST } else { Self::MORE }, len, [pipe, message, index])
            }
            Self::Emptied(count) => (Self::EMPTIED, count, [0; 3]),
        };
        out.put_u32_le(kind);
        out.put_u32_le(count);
        place.into_iter().for_each(|number| out.put_u64_le(number));
    }

    /// Reads exactly one record.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes, "shared memory's record");
        let (kind, count) = (cursor.u32()?, cursor.u32()?);
        let header =
            StripeHeader { pipe: cursor.u64()?, message: cursor.u64()?, index: cursor.u64()? };
        cursor.end()?;
        match kind {
            Self::MORE | Self::LAST if count as usize > Self::SLOT_BYTES => {
                Err(Error::protocol(format!("a slot of shared memory cannot hold {count} bytes")))
            }
            Self::MORE | Self::LAST => {
                Ok(Self::Filled { header, len: count, last: kind == Self::LAST })
            }
            Self::EMPTIED => Ok(Self::Emptied(count)),
            _ => {
                Err(Error::protocol(format!("shared memory's record has the unknown kind {kind}")))
            }
        }
    }
}
