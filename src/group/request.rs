//! What handles ask of a group's task, and what it answers.

use std::time::Duration;

use tokio::sync::oneshot;

use super::{
    data::{Feedback, Source},
    signature::Signature,
};
use crate::{Encoding, Error, ErrorKind, Result, Role, Tensor, TensorMut};

pub(super) enum Request {
    Collective(Collective),
    Send(Send),
    Receive(Receive),
    /// A message whose `recv` was dropped just as it was answered.
    PutBack(Received),
    /// An operation was dropped, so a member that is leaving may have nothing left to wait for.
    Dropped,
    Leave,
}

pub(super) struct Collective {
    pub(super) signature: Signature,
    /// Why the call is invalid, if it is. It still takes its number, and fails for all.
    pub(super) problem: Option<String>,
    pub(super) checks_state: bool,
    pub(super) source: Source,
    pub(super) feedback: Option<Feedback>,
    pub(super) caller: Caller,
}

pub(super) struct Send {
    pub(super) to: u32,
    pub(super) tag: u64,
    pub(super) source: Source,
    pub(super) encoding: Encoding,
    pub(super) caller: Caller,
}

pub(super) struct Receive {
    pub(super) from: Option<u32>,
    pub(super) tag: u64,
    pub(super) caller: Caller,
}

pub(super) struct Received {
    pub(super) arrival: u64,
    pub(super) from: u32,
    pub(super) tag: u64,
    pub(super) tensors: Vec<Tensor>,
}

/// The operation that waits for an answer. If this is dropped, it gets the group's [`Ending`].
pub(super) struct Caller {
    pub(super) timeout: Duration,
    pub(super) reply: oneshot::Sender<Reply>,
}

pub(super) struct Reply {
    /// Who the members were when a collective operation counted or failed.
    pub(super) roster: Option<Roster>,
    pub(super) result: Result<Done>,
}

#[derive(Default)]
pub(super) struct Done {
    /// For a `recv`, the message's place among all that have come.
    pub(super) arrival: u64,
    pub(super) contributors: Vec<u32>,
    pub(super) newcomers: Vec<u32>,
    pub(super) received: Vec<Tensor>,
    /// What to copy over the caller's tensors, unless they were written in place.
    pub(super) staged: Vec<TensorMut>,
    pub(super) wrote_in_place: bool,
}

/// The ranks in one view.
#[derive(Debug, Clone)]
pub(super) struct Roster {
    pub(super) view: u64,
    pub(super) rank: u32,
    pub(super) ranks: Vec<u32>,
}

/// Why a process is no longer in its group.
#[derive(Debug, Clone)]
pub(super) enum Ending {
    Left,
    /// Every member that had the group's state has gone.
    GroupEnded,
    Failed(Error),
}

impl Caller {
    pub(super) fn is_waiting(&self) -> bool {
        !self.reply.is_closed()
    }

    pub(super) fn answer(self, roster: Option<Roster>, result: Result<Done>) {
        let _ = self.reply.send(Reply { roster, result });
    }
}

impl Collective {
    /// Makes it a call that takes its turn, and fails for all because of `error`.
    pub(super) fn spoil(&mut self, error: &Error) {
        self.source = Source::frozen(Default::default());
        self.feedback = None;
        self.problem = Some(error.to_string());
    }
}

impl Request {
    /// How long the operation that made this request may wait.
    pub(super) fn timeout(&self) -> Option<Duration> {
        match self {
            Self::Collective(Collective { caller, .. }) | Self::Send(Send { caller, .. }) => {
                Some(caller.timeout)
            }
            _ => None,
        }
    }

    /// Fails the operation that made this request, if any waits for it.
    pub(super) fn refuse(self, error: Error) {
        match self {
            Self::Collective(Collective { caller, .. })
            | Self::Send(Send { caller, .. })
            | Self::Receive(Receive { caller, .. }) => caller.answer(None, Err(error)),
            Self::PutBack(_) | Self::Dropped | Self::Leave => {}
        }
    }
}

impl Ending {
    /// What an operation fails with.
    pub(super) fn error(&self) -> Error {
        match self {
            Self::Left => Error::new(ErrorKind::Closed, "this member has left the group"),
            Self::GroupEnded => Error::new(
                ErrorKind::Closed,
                "the group has ended: all the members that had its state have left or are lost",
            ),
            Self::Failed(error) => error.clone(),
        }
    }

    /// This member is out of an elastic group, for `cause`.
    pub(super) fn evicted(cause: &str) -> Self {
        let text = format!(
            "{cause}, so this member is out of the group; an operation that it had begun may or \
             may not have counted for the others, and it may join again"
        );
        Self::Failed(Error::new(ErrorKind::Evicted, text))
    }
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The error of any call but `sync` by a process that has yet to be admitted.
pub(super) fn not_admitted() -> Error {
    Error::invalid("this process has joined a running group, so it must first finish a sync")
}

pub(super) fn gone(rank: u32) -> Error {
    Error::new(ErrorKind::PeerLost, "it has left the group, or is lost")
        .with_rank(Role::Member, rank)
}
