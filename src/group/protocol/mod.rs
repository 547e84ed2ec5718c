//! What members say to each other. `docs/protocol.md` specifies it.
//!
//! Each pair of members shares one pipe, their *link*. A packet is one message on it, whose metadata
//! is MessagePack. A chunk's payload is the message's one tensor.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::{
    agreement::{self, Applicant, MemberId, View},
    signature::{Call, Described, encoding_code},
};
use crate::{Encoding, Error, Message, Result, Tensor};

/// The group's name follows this in the name of its service.
pub(super) const SERVICE_PREFIX: &str = "tensorduct.group.1/";

/// A packet's metadata must fit a pipe's default limit of 1 MiB. This leaves room for two lists of
/// tensors in one call, at about 15 bytes for each tensor without a name.
const MAX_DESCRIBED_BYTES: usize = 480 << 10;

/// The deepest packet nests about half as deep.
const MAX_DEPTH: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Packet {
    /// The first packet from each end.
    Hello(Hello),
    /// The end with the lower id takes this pipe as the link.
    Welcome,
    /// Processes to which the sender has a link.
    Contacts(Vec<Contact>),
    /// Asks the receiver to give the sender's contact to this process, which may then dial it.
    Introduce(MemberId),

    /// Whom the sender would found the group with, if enough have met. `None` takes it back: the
    /// sender knows of a live group.
    Founders(Option<Vec<MemberId>>),
    /// A view that has been decided. It comes before any other packet of that view.
    View(View),
    Agreement {
        view: u64,
        message: agreement::Message,
    },
    /// The sender wants to be admitted, has these links, and has called `sync` with this state.
    Ready {
        linked: BTreeSet<MemberId>,
        state: Vec<Described>,
    },
    /// Why the receiver cannot be admitted.
    Refused(String),
    /// Why a fixed group has failed.
    Failed(Failure),

    Call {
        view: u64,
        op: u64,
        call: Call,
    },
    Part {
        view: u64,
        op: u64,
        charged: bool,
    },
    Result {
        view: u64,
        op: u64,
    },
    /// Parts that were charged this much have been used.
    Credit {
        view: u64,
        bytes: u64,
    },

    Offer(Offer),
    /// A `recv` has matched the offer of this number, whose pieces wait for that.
    Want(u64),
    Withdraw(u64),
    Piece(u64),
    Arrived(u64),
    /// Offers that were charged this much have been received.
    Taken(u64),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) applicant: Applicant,
    /// The live group that the sender knows of, if any.
    pub(super) group: Option<u64>,
    /// How many processes it founds a group with, unless it only joins one.
    pub(super) size: Option<u32>,
    pub(super) is_elastic: bool,
    /// The last operation that counted for the sender in a group that has evicted it, or 0.
    pub(super) evicted_after: u64,
    #[serde(with = "as_text")]
    pub(super) listens_on: SocketAddr,
    /// The address at which the sender sees the receiver.
    #[serde(with = "as_text")]
    pub(super) sees: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Contact {
    pub(super) id: MemberId,
    #[serde(with = "as_text")]
    pub(super) addr: SocketAddr,
    /// A name in its certificate.
    pub(super) name: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Failure(pub(super) Error);

/// Announces the tensors of a `send`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) number: u64,
    pub(super) tag: u64,
    pub(super) tensors: Vec<Described>,
    #[serde(with = "encoding_code")]
    pub(super) encoding: Encoding,
    /// True if the pieces follow without being wanted.
    pub(super) charged: bool,
}

/// A packet, and its payload if it is a chunk.
pub(super) type Parcel = (Packet, Option<Tensor>);

impl Packet {
    pub(super) fn is_chunk(&self) -> bool {
        matches!(self, Self::Part { .. } | Self::Result { .. } | Self::Piece(_))
    }

    pub(super) fn encode(&self, payload: Option<Tensor>) -> Message {
        let metadata = rmp_serde::to_vec_named(self).expect("a packet is plain data");
        let message = Message::new().with_metadata(metadata);
        match payload {
            Some(payload) => message.with_tensor("", payload),
            None => message,
        }
    }

    pub(super) fn decode(message: Message) -> Result<Parcel> {
        let mut deserializer = rmp_serde::Deserializer::new(&message.metadata()[..]);
        deserializer.set_max_depth(MAX_DEPTH);
        let packet = Self::deserialize(&mut deserializer).map_err(|error| {
            Error::caused(crate::ErrorKind::Protocol, "cannot decode a group's packet", error)
        })?;
        if !deserializer.into_inner().is_empty() {
            return Err(Error::protocol("stray bytes follow a group's packet"));
        }
        if message.tensors().len() != usize::from(packet.is_chunk()) {
            return Err(Error::protocol("a group's packet has the wrong number of tensors"));
        }
        Ok((packet, message.into_tensors().next().map(|(_, payload)| payload)))
    }
}

/// Fails if a packet has no room for `tensors`.
pub(super) fn check_room(tensors: &[Described]) -> Result<()> {
    let len = rmp_serde::to_vec(tensors).expect("descriptions are plain data").len();
    if len <= MAX_DESCRIBED_BYTES {
        return Ok(());
    }
    let text = format!(
        "the names and shapes of {} tensors take {len} bytes, and at most {MAX_DESCRIBED_BYTES} \
         fit one call; pass fewer",
        tensors.len()
    );
    Err(Error::new(crate::ErrorKind::TooLarge, text))
}

impl PartialEq for Failure {
    fn eq(&self, other: &Self) -> bool {
        format!("{:?}", self.0) == format!("{:?}", other.0)
    }
}

/// Addresses travel as people write them.
mod as_text {
    use std::{fmt::Display, str::FromStr};

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(super) fn serialize<S: Serializer>(
        value: &impl Display,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_str(value)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests;
