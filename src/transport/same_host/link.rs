//! The Unix socket on which two ends say which slots are filled and which are emptied.

use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll, ready},
};

use rustix::net::{self, SendFlags, Shutdown};
use tokio::{
    io::{AsyncRead, Interest, ReadBuf},
    net::UnixStream,
};

use crate::{Result, allowance::Allowed, wire::SlotRecord};

/// More than an honest peer has under way.
const READ_BYTES: usize = 4 * SlotRecord::SLOTS * SlotRecord::BYTES;

pub(crate) struct Link {
    socket: UnixStream,
    /// What has been read and not decoded, and what the socket has had no room for.
    input: Vec<u8>,
    output: Vec<u8>,
    _allowed: Allowed,
}

impl Link {
    pub(super) fn new(socket: OwnedFd, _allowed: Allowed) -> io::Result<Self> {
        let socket = UnixStream::from_std(socket.into())?;
        Ok(Self { socket, input: Vec::new(), output: Vec::new(), _allowed })
    }

    /// Reads some more records. It fails once the peer has closed the socket.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut bytes = [0; READ_BYTES];
        let mut bytes = ReadBuf::new(&mut bytes);
        ready!(std::pin::Pin::new(&mut self.socket).poll_read(cx, &mut bytes))?;
        if bytes.filled().is_empty() {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        self.input.extend(bytes.filled());
        Poll::Ready(Ok(()))
    }

    /// The next of the records that have been read.
    pub(crate) fn next_record(&mut self) -> Option<Result<SlotRecord>> {
        let record = SlotRecord::decode(self.input.get(..SlotRecord::BYTES)?);
        self.input.drain(..SlotRecord::BYTES);
        Some(record)
    }

    /// Queues a record for [`poll_flush`](Self::poll_flush).
    pub(crate) fn push(&mut self, record: SlotRecord) {
        record.encode(&mut self.output);
    }

    /// Whether records wait to be flushed.
    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            ready!(self.socket.poll_write_ready(cx))?;
            // A plain write to a dead peer would raise SIGPIPE, which a host program may not ignore.
            let send = || Ok(net::send(&self.socket, &self.output, SendFlags::NOSIGNAL)?);
            match self.socket.try_io(Interest::WRITABLE, send) {
                Ok(sent) => drop(self.output.drain(..sent)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Ends the link for the peer too, even if a forked child holds the socket.
    pub(crate) fn close(self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
