//! What a member says of each operation that it calls, and whether the members' calls agree.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use super::{agreement::name_ranks, data::ReduceOp};
use crate::{DType, Encoding, Error, Result, TensorSpec};

/// The first that a member sends for an operation. It goes to every other member.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) signature: Signature,
    /// Why the call is invalid, if it is.
    pub(super) problem: Option<String>,
    /// The tensors that follow, where the signature does not tell the receiver.
    pub(super) announced: Vec<Described>,
    /// What the member's link has carried, in bytes a second, or 0 if that is not known.
    pub(super) rate: u64,
    /// At a sync, whether it asks for the states to be compared, and a hash of its own if that or a
    /// newcomer needs one.
    pub(super) checks_state: bool,
    pub(super) state_hash: Option<[u64; 2]>,
}

/// The part of a call that must be the same on all members.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Signature {
    pub(super) kind: Kind,
    #[serde(with = "encoding_code")]
    pub(super) encoding: Encoding,
    pub(super) tensors: Vec<Described>,
    /// Where the input has a part for each member, the ranks that the parts are for.
    pub(super) ranks: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    AllReduce(ReduceOp),
    /// The numbers are the ranks of the roots.
    Reduce(ReduceOp, u32),
    Broadcast(u32),
    AllGather,
    Gather(u32),
    Scatter(u32),
    ReduceScatter(ReduceOp),
    AllToAll,
    Barrier,
    Sync,
}

/// A tensor's name, dtype and shape. Only the state of a sync has names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Described(pub(super) String, pub(super) DType, pub(super) Vec<usize>);

impl Kind {
    /// What the metrics call it.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Reduce(..) => "reduce",
            Self::Broadcast(_) => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
            Self::Sync => "sync",
        }
    }

    pub(super) fn root(self) -> Option<u32> {
        match self {
            Self::Reduce(_, root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    pub(super) fn reduction(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(op) | Self::Reduce(op, _) | Self::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    pub(super) fn has_part_for_each(self) -> bool {
        matches!(self, Self::Scatter(_) | Self::ReduceScatter(_) | Self::AllToAll)
    }
}

impl Signature {
    /// Which of an input's `count` tensors go whole to the member of `rank`.
    pub(super) fn tensors_for(&self, rank: u32, count: usize) -> Range<usize> {
        if self.kind == Kind::AllGather || self.kind == Kind::Gather(rank) {
            return 0..count;
        }
        let Some(place) = self.ranks.iter().position(|&listed| listed == rank) else { return 0..0 };
        let each = count / self.ranks.len();
        place * each..(place + 1) * each
    }

    /// Describes it by what sets it apart from `other`.
    pub(super) fn beside(&self, other: &Self) -> String {
        let mut text = self.kind.to_string();
        let pairs = self.tensors.iter().zip(&other.tensors);
        let place = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        match (&self.tensors[..], self.tensors.get(place)) {
            ([], _) => {}
            ([only], _) => text += &format!(" of {only}"),
            (all, None) => text += &format!(" of {} tensors", all.len()),
            (all, Some(odd)) => {
                text += &format!(" of {} tensors, of which number {place} is {odd}", all.len());
            }
        }
        if self.encoding != other.encoding {
            text += &format!(" with the encoding {}", self.encoding);
        }
        if self.ranks != other.ranks && !self.ranks.is_empty() {
            text += &format!(" with parts for {}", name_ranks(self.ranks.iter().copied()));
        }
        text
    }
}

/// Fails unless `calls`, which are those of `ranks`, are the same and valid. Every member that has
/// them gets the same error.
pub(super) fn compare(op: u64, ranks: &[u32], calls: &[Call]) -> Result<()> {
    let mut problems =
        ranks.iter().zip(calls).filter_map(|(rank, call)| Some((rank, call.problem.as_ref()?)));
    if let Some((rank, problem)) = problems.next() {
        return Err(Error::invalid(format!(
            "rank {rank}'s call for operation {op} is invalid: {problem}"
        )));
    }
    let first = &calls[0].signature;
    if let Some(odd) = calls.iter().position(|call| call.signature != *first) {
        let other = &calls[odd].signature;
        return Err(Error::invalid(format!(
            "the members' calls for operation {op} differ: rank {} called {}, but rank {} called {}",
            ranks[0],
            first.beside(other),
            ranks[odd],
            other.beside(first),
        )));
    }
    Ok(())
}

impl Described {
    pub(super) fn unnamed(spec: &TensorSpec) -> Self {
        Self(String::new(), spec.dtype(), spec.shape().to_vec())
    }

    /// The specs of tensors that a peer says it sends in `encoding`.
    pub(super) fn specs(all: &[Self], encoding: Encoding) -> Result<Vec<TensorSpec>> {
        let spec = |Self(_, dtype, shape): &Self| {
            super::data::can_encode(encoding, *dtype)?;
            TensorSpec::new(*dtype, shape)
        };
        all.iter().map(spec).collect::<Result<_>>().map_err(Error::protocol)
    }
}

impl fmt::Display for Described {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(name, dtype, shape) = self;
        if !name.is_empty() {
            write!(f, "{name:?}: ")?;
        }
        write!(f, "{dtype}{shape:?}")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(op) => write!(f, "all_reduce ({op})"),
            Self::Reduce(op, root) => write!(f, "reduce ({op}, to rank {root})"),
            Self::Broadcast(root) => write!(f, "broadcast (from rank {root})"),
            Self::AllGather => f.write_str("all_gather"),
            Self::Gather(root) => write!(f, "gather (to rank {root})"),
            Self::Scatter(root) => write!(f, "scatter (from rank {root})"),
            Self::ReduceScatter(op) => write!(f, "reduce_scatter ({op})"),
            Self::AllToAll => f.write_str("all_to_all"),
            Self::Barrier => f.write_str("barrier"),
            Self::Sync => f.write_str("sync"),
        }
    }
}

/// An encoding travels as the number that a descriptor has for it.
pub(super) mod encoding_code {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::Encoding;

    pub(in crate::group) fn serialize<S: Serializer>(
        encoding: &Encoding,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(encoding.code())
    }

    pub(in crate::group) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Encoding, D::Error> {
        let code = u8::deserialize(deserializer)?;
        Encoding::from_code(code).ok_or_else(|| D::Error::custom(format!("no encoding {code}")))
    }
}
