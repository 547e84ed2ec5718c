//! Cuts the bytes of a TCP connection into datagrams.

use std::io;

use bytes::{Buf, BufMut, BytesMut, buf::Limit};

/// The size of every full datagram. It is under the 16,384 bytes that quinn allows in a handshake.
pub(in crate::transport) const DATAGRAM_BYTES: u16 = 16_000;

const PREFIX_BYTES: usize = 2;

/// What is read at once grows from the first to the second while the reads come full. So an idle
/// connection, or a stranger's, holds little.
const LEAST_READ: usize = 2 << 10;
const MOST_READ: usize = 256 << 10;

#[derive(Debug, Default)]
pub(crate) struct Frames {
    /// The start of the next datagram, with its prefix.
    buffer: BytesMut,
    next_read: usize,
}

pub(super) fn prefix(datagram: &[u8]) -> [u8; PREFIX_BYTES] {
    u16::try_from(datagram.len()).expect("a datagram is short").to_le_bytes()
}

impl Frames {
    /// Calls `read` once, and gives each datagram that is then whole to `deliver`. Returns whether
    /// more bytes may be waiting.
    pub(crate) fn read(
        &mut self,
        read: impl FnOnce(&mut Limit<&mut BytesMut>) -> io::Result<usize>,
        mut deliver: impl FnMut(BytesMut),
    ) -> io::Result<bool> {
        let room = self.next_read.max(LEAST_READ);
        self.buffer.reserve(room);
        let len = read(&mut (&mut self.buffer).limit(room))?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.next_read = (len * 2).max(room / 2).min(MOST_READ);
        while let Some(&prefix) = self.buffer.first_chunk() {
            let len = u16::from_le_bytes(prefix);
            if !(1..=DATAGRAM_BYTES).contains(&len) {
                return Err(io::Error::other(format!("it sent a datagram of {len} bytes")));
            }
            if self.buffer.len() < PREFIX_BYTES + usize::from(len) {
                break;
            }
            self.buffer.advance(PREFIX_BYTES);
            deliver(self.buffer.split_to(len.into()));
        }
        if self.next_read <= LEAST_READ && self.buffer.capacity() > 8 * LEAST_READ {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Ok(len == room)
    }
}
