//! How far a direction of a pipe has come toward its end.

use crate::{
    Error, Result,
    wire::{Frame, Reason},
};

/// The life of one direction of a pipe. The sender and the receiver each keep one.
///
/// ```text
///         the sender                all messages            all messages are taken:
///         finishes or is dropped    are written             Drained is sent or read
///  Open ───────────────────▶ Due ───────────────▶ Announced ──────────────────▶ Confirmed
///    │ │                      │                    ▲    │                          │
///    │ └─ the receiver reads Finish or Quit ───────┘    │                          │
///    ▼                        ▼                         ▼                          ▼
///  Failed: by Stop, by Abort from either end, or because the connection ended
/// ```
#[derive(Debug, Default)]
// A tag of its own is quicker to read, and every change to a pipe reads it several times.
#[repr(u8)]
pub(super) enum Ending {
    #[default]
    Open,
    Due(End),
    Announced(End),
    Confirmed(End),
    /// Final: a later error changes nothing, so every waiter gets the first.
    Failed(Failure),
}

/// What follows a direction's last message.
#[derive(Debug, Clone)]
pub(super) enum End {
    Finish,
    /// The application did not finish, so the reader gets an error after the last message.
    Quit(Reason),
}

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) error: Error,
    #[cfg_attr(not(feature = "rpc"), allow(dead_code))]
    pub(super) origin: Origin,
    pub(super) loss: Loss,
}

/// Where a failure came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A Stop or Abort from the peer. Its receipts come first, so the count of them is final.
    Peer,
    /// This end's own choice, or the end of the connection.
    Local,
}

/// What a failure cost.
#[derive(Debug)]
pub(super) enum Loss {
    /// Some messages were not taken.
    Messages,
    /// No message is known to be lost, but more might have followed.
    End,
    /// The direction had ended in this way already.
    Nothing(End),
}

impl Ending {
    pub(super) fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    /// Whether it is confirmed or has failed, so that no frame about it is still to come.
    pub(super) fn is_final(&self) -> bool {
        matches!(self, Self::Confirmed(_) | Self::Failed(_))
    }
}

impl End {
    pub(super) fn to_frame(&self) -> Frame {
        match self {
            Self::Finish => Frame::Finish,
            Self::Quit(reason) => Frame::Quit(reason.clone()),
        }
    }

    /// What the reader gets after the last message.
    pub(super) fn to_result(&self) -> Result<()> {
        match self {
            Self::Finish => Ok(()),
            Self::Quit(reason) => Err(reason.to_error()),
        }
    }
}
