//! A socket that the runtime watches only for input, and only while its task waits.
//!
//! tokio's own sockets are always watched, and for room to send as well. Then every batch that comes
//! or leaves wakes an idle thread of the runtime, which takes the core from one that has work.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::Mutex,
    task::{Context, Poll},
};

use tokio::io::{Interest, unix::AsyncFd};

use crate::sync::lock;

/// Only one task reads it. That task runs on the runtime that the socket was made in.
#[derive(Debug)]
pub(super) struct Watched {
    /// Dropped before the socket closes.
    watch: Mutex<Option<AsyncFd<RawFd>>>,
    socket: OwnedFd,
}

impl Watched {
    /// `socket` does not block.
    pub(super) fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Ok(Self { watch: Mutex::new(Some(watch(&socket)?)), socket })
    }

    /// Resolves if input may be waiting. Otherwise the task is woken when some comes.
    pub(super) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut *lock(&self.watch) {
            Some(watch) => watch.poll_read_ready(cx).map_ok(drop),
            none => none.insert(watch(&self.socket)?).poll_read_ready(cx).map_ok(drop),
        }
    }

    /// Runs `read` unless it is known that nothing waits. `read` fails with `WouldBlock` if it has left
    /// nothing.
    pub(super) fn try_read(&self, read: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        match &*lock(&self.watch) {
            Some(watch) => watch.try_io(Interest::READABLE, |_| read()),
            None => read(),
        }
    }

    /// For a task that is busy, and reads in each turn anyway. It lasts until the next poll.
    pub(super) fn stop_watching(&self) {
        *lock(&self.watch) = None;
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[allow(unsafe_code)]
fn watch(socket: &OwnedFd) -> io::Result<AsyncFd<RawFd>> {
    // SAFETY: The result is kept only in the `Watched` that owns `socket`, which drops it first.
    Ok(unsafe { AsyncFd::register_with_interest(socket.as_raw_fd(), Interest::READABLE) }?)
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, os::unix::net::UnixDatagram};

    use super::*;

    #[tokio::test]
    async fn input_that_came_while_it_was_not_watched_wakes_the_next_wait() {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let watched = Watched::new(ours).unwrap();
        assert!(watched.try_read(|| unreachable!("nothing waits")).is_err());
        watched.stop_watching();
        theirs.send(b"x").unwrap();
        assert!(watched.try_read(|| Ok(())).is_ok());
        poll_fn(|cx| watched.poll_readable(cx)).await.unwrap();
    }
}
