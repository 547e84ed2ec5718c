//! The messages of a transfer's pipes: MessagePack as the metadata, and bulk bytes as a tensor.

use std::net::SocketAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{DType, Error, ErrorKind, Message, Result, Tensor};

/// The service of whichever end listens.
pub(in crate::transfer) const SERVICE: &str = "tensorduct.transfer";

/// Where the first release's command takes one safetensors file.
pub(in crate::transfer) const FIRST_RELEASE_SERVICE: &str = "tensorduct.file";

pub(in crate::transfer) type Hash = [u8; 32];

pub(in crate::transfer) fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

/// A block's hash, and that of the same block of the base.
#[derive(Debug, Clone, Copy)]
pub(in crate::transfer) struct Hashes {
    pub(in crate::transfer) new: Hash,
    /// Zeros if there is no base, or it lacks the block.
    pub(in crate::transfer) base: Hash,
}

/// What the receivers of one transfer know each other by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::transfer) struct Token {
    pub(in crate::transfer) id: u64,
    pub(in crate::transfer) secret: [u64; 2],
}

/// What a receiver has found of a block, on looking at what it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::transfer) enum Verdict {
    Held,
    /// It holds the base's block, so a delta will do.
    Delta,
    Whole,
}

/// In bytes. [`Summary`](crate::transfer::Summary) says what each is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::transfer) struct Counts {
    pub(in crate::transfer) sent: u64,
    pub(in crate::transfer) relayed: u64,
    pub(in crate::transfer) reused: u64,
}

/// `peer` is the sender's number for another receiver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::transfer) enum Packet {
    // From the sender.
    /// With the manifest.
    Offer {
        token: Token,
        has_base: bool,
        has_peers: bool,
    },
    /// With those of the next blocks.
    Hashes,
    /// All hashes have been sent, and the source is still as it was after the last block was read.
    Sealed,
    Peer {
        peer: u32,
        addr: SocketAddr,
        name: String,
    },
    /// Each block, and whether a delta will do.
    Fetch {
        peer: u32,
        blocks: Vec<(u32, bool)>,
    },

    // To the sender.
    /// From a receiver that dials, with what tells it from others at its IP address.
    Hello {
        name: String,
    },
    /// With the port on which it serves the other receivers.
    Accepted {
        port: Option<u16>,
    },
    /// The verdicts on the next blocks, in runs.
    Checked(Vec<(Verdict, u32)>),
    Have(Vec<u32>),
    /// What came for the block was of no use, or nothing came.
    Missed {
        block: u32,
        needs_whole: bool,
    },
    Linked(u32),
    Unlinked(u32),
    /// The version is in place.
    Done(Counts),

    // Between receivers. `Join` is answered with itself.
    Join(Token),
    Get {
        block: u32,
        as_delta: bool,
    },
    Unavailable(u32),

    /// From the sender or another receiver, with the block's bytes or its delta.
    Block {
        block: u32,
        is_delta: bool,
    },
}

impl Token {
    /// The service on which receivers serve each other.
    pub(in crate::transfer) fn service(&self) -> String {
        format!("{SERVICE}.{:016x}", self.id)
    }
}

impl Hashes {
    pub(in crate::transfer) fn encode(all: &[Self], has_base: bool) -> Bytes {
        let each =
            |hashes: &Self| [hashes.new, hashes.base].into_iter().take(1 + usize::from(has_base));
        Vec::from_iter(all.iter().flat_map(each).flatten()).into()
    }

    pub(in crate::transfer) fn decode(bytes: &[u8], has_base: bool) -> Result<Vec<Self>> {
        let each = 1 + usize::from(has_base);
        let hashes = bytemuck::try_cast_slice::<u8, Hash>(bytes).ok();
        let hashes = hashes.filter(|hashes| hashes.len().is_multiple_of(each));
        let hashes = hashes.ok_or_else(|| Error::protocol("a list of hashes ends within one"))?;
        let one =
            |pair: &[Hash]| Self { new: pair[0], base: pair.get(1).copied().unwrap_or([0; 32]) };
        Ok(hashes.chunks(each).map(one).collect())
    }
}

impl Packet {
    pub(in crate::transfer) fn encode(&self) -> Message {
        Message::new().with_metadata(rmp_serde::to_vec_named(self).expect("it is plain data"))
    }

    pub(in crate::transfer) fn encode_with(&self, payload: Bytes) -> Message {
        let tensor = Tensor::from_bytes(DType::U8, &[payload.len()], payload);
        self.encode().with_tensor("", tensor.expect("any bytes are a tensor"))
    }

    /// The packet and its payload, which is empty if it has none.
    pub(in crate::transfer) fn decode(message: Message) -> Result<(Self, Bytes)> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(message.metadata());
        // Unknown fields are skipped, however deep they nest.
        decoder.set_max_depth(16);
        let packet = Self::deserialize(&mut decoder).map_err(|error| {
            Error::caused(ErrorKind::Protocol, "a transfer's packet is malformed", error)
        })?;
        let payload = message.tensors().next().map(|(_, tensor)| tensor.to_bytes()).transpose()?;
        Ok((packet, payload.unwrap_or_default()))
    }

    /// The next packet of a pipe that must not end yet.
    pub(in crate::transfer) fn expect(message: Option<Message>) -> Result<(Self, Bytes)> {
        let ended = || Error::new(ErrorKind::Closed, "it ended the transfer early");
        Self::decode(message.ok_or_else(ended)?)
    }

    pub(in crate::transfer) fn out_of_place(&self) -> Error {
        let text = format!("{self:?}");
        let name = text.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        Error::protocol(format!("a transfer's packet {name} is out of place"))
    }
}
