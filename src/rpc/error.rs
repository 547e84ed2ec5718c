//! How a call can fail.

use std::fmt;

use crate::{Error, ErrorKind};

/// Why a call has no reply, sorted by what the caller may do next.
///
/// `?` turns it into an [`Error`], whose text still says which of these it was.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CallError<E> {
    /// The handler ran, and returned this.
    #[error("{0}")]
    Application(E),
    /// The handler certainly did not start, so sending the call again is safe.
    #[error("{0} (the call did not run)")]
    NotRun(#[source] Error),
    /// The handler may have done some or all of its work.
    #[error("{0} (the call may have run)")]
    Unknown(#[source] Error),
}

impl<E> CallError<E> {
    /// What went wrong, unless the handler itself returned an error.
    pub fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Application(_) => None,
            Self::NotRun(error) | Self::Unknown(error) => Some(error.kind()),
        }
    }

    pub(super) fn blame(self, peer: impl fmt::Display, method: &str) -> Self {
        let blame = |error: Error| error.with_peer(peer).context(method);
        match self {
            Self::Application(error) => Self::Application(error),
            Self::NotRun(error) => Self::NotRun(blame(error)),
            Self::Unknown(error) => Self::Unknown(blame(error)),
        }
    }
}

/// An application's error becomes [`ErrorKind::Refused`], unless it is an [`Error`] already.
impl<E: fmt::Display + 'static> From<CallError<E>> for Error {
    fn from(error: CallError<E>) -> Self {
        match error {
            CallError::Application(error) => match (&error as &dyn std::any::Any).downcast_ref() {
                Some(ours) => Self::clone(ours),
                None => Self::new(ErrorKind::Refused, error),
            },
            CallError::NotRun(error) => error.note("the call did not run"),
            CallError::Unknown(error) => error.note("the call may have run"),
        }
    }
}
