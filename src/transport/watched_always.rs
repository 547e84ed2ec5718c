//! What stands for `watched.rs` on Windows, where only tokio's own sockets can be watched.

use std::{
    io,
    os::windows::io::{AsSocket, BorrowedSocket},
    task::{Context, Poll},
};

use tokio::{io::Interest, net::UdpSocket};

#[derive(Debug)]
pub(super) struct Watched(UdpSocket);

impl Watched {
    pub(super) fn new(socket: socket2::Socket) -> io::Result<Self> {
        UdpSocket::from_std(socket.into()).map(Self)
    }

    pub(super) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_recv_ready(cx)
    }

    pub(super) fn try_read(&self, read: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.0.try_io(Interest::READABLE, read)
    }

    pub(super) fn stop_watching(&self) {}
}

impl AsSocket for Watched {
    fn as_socket(&self) -> BorrowedSocket<'_> {
        self.0.as_socket()
    }
}
