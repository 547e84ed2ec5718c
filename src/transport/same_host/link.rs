//! The Unix socket on which two ends say which slots are filled and which are emptied.

use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll},
};

use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use crate::{Result, allowance::Allowed, transport::watched::Watched, wire::SlotRecord};

/// More than an honest peer has under way.
const READ_BYTES: usize = 4 * SlotRecord::SLOTS * SlotRecord::BYTES;

pub(crate) struct Link {
    socket: Watched,
    /// What has been read and not decoded, and what is to be sent.
    input: Vec<u8>,
    output: Vec<u8>,
    _allowed: Allowed,
}

impl Link {
    pub(super) fn new(socket: OwnedFd, _allowed: Allowed) -> io::Result<Self> {
        Ok(Self { socket: Watched::new(socket)?, input: Vec::new(), output: Vec::new(), _allowed })
    }

    /// Reads some more records, if any wait. It fails once the peer has closed the socket.
    pub(crate) fn read(&mut self) -> io::Result<()> {
        let read = self.socket.try_read(|| {
            let mut bytes = [0; READ_BYTES];
            let (len, _) = net::recv(&self.socket, &mut bytes, RecvFlags::empty())?;
            self.input.extend(&bytes[..len]);
            match len {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                READ_BYTES => Ok(()),
                _ => Err(io::ErrorKind::WouldBlock.into()),
            }
        });
        read.or_else(
            |error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) },
        )
    }

    /// Resolves if records may be waiting.
    pub(crate) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_readable(cx)
    }

    /// For a task that is busy, and reads in each turn anyway. It lasts until the next poll.
    pub(crate) fn stop_watching(&self) {
        self.socket.stop_watching();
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
