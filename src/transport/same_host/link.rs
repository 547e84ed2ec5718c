//! The Unix socket on which two ends say which slots are filled and which are emptied.

use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll, ready},
};

use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags, Shutdown},
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Result, allowance::Allowed, wire::SlotRecord};

/// More than an honest peer has under way.
const READ_BYTES: usize = 4 * SlotRecord::SLOTS * SlotRecord::BYTES;

pub(crate) struct Link {
    /// Not watched for room to send, which every read of the peer's would announce.
    socket: AsyncFd<OwnedFd>,
    /// What has been read and not decoded, and what is to be sent.
    input: Vec<u8>,
    output: Vec<u8>,
    _allowed: Allowed,
}

impl Link {
    pub(super) fn new(socket: OwnedFd, _allowed: Allowed) -> io::Result<Self> {
        let socket = AsyncFd::with_interest(socket, Interest::READABLE)?;
        Ok(Self { socket, input: Vec::new(), output: Vec::new(), _allowed })
    }

    /// Reads some more records. It fails once the peer has closed the socket.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut bytes = [0; READ_BYTES];
        loop {
            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            match net::recv(&self.socket, &mut bytes, RecvFlags::empty()) {
                Ok((0, _)) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
                Ok((len, _)) => {
                    if len < READ_BYTES {
                        ready.clear_ready();
                    }
                    self.input.extend(&bytes[..len]);
                    return Poll::Ready(Ok(()));
                }
                Err(Errno::WOULDBLOCK) => ready.clear_ready(),
                Err(errno) => return Poll::Ready(Err(errno.into())),
            }
        }
    }

    /// The next of the records that have been read.
    pub(crate) fn next_record(&mut self) -> Option<Result<SlotRecord>> {
        let record = SlotRecord::decode(self.input.get(..SlotRecord::BYTES)?);
        self.input.drain(..SlotRecord::BYTES);
        Some(record)
    }

    /// Queues a record for [`flush`](Self::flush).
    pub(crate) fn push(&mut self, record: SlotRecord) {
        record.encode(&mut self.output);
    }

    /// Sends the queued records. There are never more under way than slots, so a socket without room
    /// for them is an error.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            // A plain write to a dead peer would raise SIGPIPE, which a host program may not ignore.
            let sent = net::send(&self.socket, &self.output, SendFlags::NOSIGNAL)?;
            self.output.drain(..sent);
        }
        Ok(())
    }

    /// Ends the link for the peer too, even if a forked child holds the socket.
    pub(crate) fn close(self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
