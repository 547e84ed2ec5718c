//! Learning that the process at the other end of a Unix socket has ended.
//!
//! The socket does not tell while any child that the process forked still holds it, as the workers
//! of a data loader do.

#![allow(unsafe_code)]

use std::{future::pending, os::fd::OwnedFd};

use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};
use tokio::io::{Interest, unix::AsyncFd};

#[derive(Debug)]
pub(super) enum PeerProcess {
    Watched(AsyncFd<OwnedFd>),
    Ended,
    /// It is in a PID namespace that this one cannot see, or Linux is older than 5.3. Only the
    /// socket will tell.
    Unknown,
}

impl PeerProcess {
    pub(super) fn watch(id: Option<i32>) -> Self {
        match id.and_then(Pid::from_raw).map(|id| pidfd_open(id, PidfdFlags::empty())) {
            Some(Ok(fd)) => {
                // SAFETY: an `OwnedFd` keeps one open descriptor until it is dropped, and nothing here
                // replaces it.
                let watched = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
                watched.map_or(Self::Unknown, Self::Watched)
            }
            Some(Err(Errno::SRCH)) => Self::Ended,
            _ => Self::Unknown,
        }
    }

    pub(super) async fn ended(&self) {
        let has_ended = match self {
            Self::Watched(fd) => fd.readable().await.is_ok(),
            Self::Ended => true,
            Self::Unknown => false,
        };
        if !has_ended {
            pending().await
        }
    }
}
