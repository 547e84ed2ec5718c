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

    /// `error` as a call's failure, by whether the handler `may_have_run`.
    pub(super) fn failed(error: Error, may_have_run: bool) -> Self {
        if may_have_run { Self::Unknown(error) } else { Self::NotRun(error) }
    }

    pub(super) fn map(self, change: impl FnOnce(Error) -> Error) -> Self {
        match self {
            Self::Application(error) => Self::Application(error),
            Self::NotRun(error) => Self::NotRun(change(error)),
            Self::Unknown(error) => Self::Unknown(change(error)),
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

/// A layer's error, which keeps its kind if it is one of ours.
pub(super) fn from_layer(error: tower::BoxError) -> Error {
    match error.downcast::<Error>() {
        Ok(ours) => *ours,
        Err(other) => Error::new(ErrorKind::Refused, &other).with_source(other),
    }
}
