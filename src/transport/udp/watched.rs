//! A socket that the runtime watches for datagrams alone.
//!
//! tokio's own socket is also watched for room to send, which every batch that leaves announces.
//! That wakes an idle thread each time, or costs the next wait a needless turn.

use std::{
    io,
    net::UdpSocket,
    task::{Context, Poll},
};

use tokio::io::Interest;

#[cfg(unix)]
pub(super) type Watched = tokio::io::unix::AsyncFd<UdpSocket>;

#[cfg(unix)]
pub(super) fn watch(socket: UdpSocket) -> io::Result<Watched> {
    Watched::with_interest(socket, Interest::READABLE)
}

#[cfg(unix)]
pub(super) fn poll_readable(socket: &Watched, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    socket.poll_read_ready(cx).map_ok(drop)
}

/// Runs `read` if datagrams may wait. It fails with `WouldBlock` if it leaves none.
#[cfg(unix)]
pub(super) fn try_read(socket: &Watched, read: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    socket.try_io(Interest::READABLE, |_| read())
}

#[cfg(not(unix))]
pub(super) type Watched = tokio::net::UdpSocket;

#[cfg(not(unix))]
pub(super) fn watch(socket: UdpSocket) -> io::Result<Watched> {
    Watched::from_std(socket)
}

#[cfg(not(unix))]
pub(super) fn poll_readable(socket: &Watched, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    socket.poll_recv_ready(cx)
}

#[cfg(not(unix))]
pub(super) fn try_read(socket: &Watched, read: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    socket.try_io(Interest::READABLE, read)
}
