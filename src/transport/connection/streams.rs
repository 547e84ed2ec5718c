//! Reading and writing a connection's streams, without waiting.

use std::collections::VecDeque;

use bytes::Bytes;
use quinn_proto::{Dir, ReadError, Side, StreamId, VarInt, WriteError};

use super::Connection;
use crate::Result;

/// quinn's tables take memory for each stream that a peer may open, 140 KB at the default limits. So a
/// port with more connections than `CROWD` allows a new one `FIRST_STREAMS` of each kind, and the rest
/// once it uses half of those. That can cost its first burst a round trip.
const CROWD: usize = 256;
const FIRST_STREAMS: u32 = 32;

/// A stream of some connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Stream(pub(super) StreamId);

/// Where a read stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Read {
    /// More may come, with an [`Event::Readable`](super::Event::Readable).
    Blocked,
    Finished,
    /// The peer abandoned the stream.
    Reset,
}

/// How a write went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Written {
    All,
    /// The rest must wait for a later turn.
    Blocked,
    /// The peer wants no more.
    Stopped,
}

impl Stream {
    /// The two-way stream that a client opens after `index` others.
    pub(crate) fn two_way(index: u64) -> Self {
        Self(StreamId::new(Side::Client, Dir::Bi, index))
    }

    pub(crate) fn is_two_way(self) -> bool {
        self.0.dir() == Dir::Bi
    }

    /// How many streams of its kind were opened before it.
    pub(crate) fn index(self) -> u64 {
        self.0.index()
    }
}

impl Connection {
    /// The next stream that the peer opened, which may be readable already.
    pub(crate) fn accept(&mut self) -> Option<Stream> {
        let id = [Dir::Bi, Dir::Uni].into_iter().find_map(|dir| self.quic.streams().accept(dir))?;
        let dir = id.dir();
        let is_needed = |_: &mut u32| {
            self.quic.streams().remote_open_streams(dir) >= u64::from(FIRST_STREAMS / 2)
        };
        if let Some(count) = self.withheld_streams[dir as usize].take_if(is_needed) {
            self.quic.set_max_concurrent_streams(dir, count.into());
        }
        Some(Stream(id))
    }

    /// Lets the peer have so many streams of each kind open.
    pub(super) fn allow_streams(&mut self, two_way: u32, one_way: u32) {
        let is_crowded = self.registration.port.admitted() > CROWD;
        for (dir, count) in [(Dir::Bi, two_way), (Dir::Uni, one_way)] {
            // quinn reports closed streams only once they are an eighth of the limit.
            let mut count = if count == 0 { 0 } else { count.saturating_add(count / 7 + 2) };
            if is_crowded && count > FIRST_STREAMS {
                self.withheld_streams[dir as usize] = Some(count);
                count = FIRST_STREAMS;
            }
            self.quic.set_max_concurrent_streams(dir, count.into());
        }
    }

    /// The first one-way stream that the peer opens.
    pub(crate) fn first_one_way(&self) -> Stream {
        Stream(StreamId::new(!self.quic.side(), Dir::Uni, 0))
    }

    /// `None` if too many are open; a later turn may find room.
    pub(crate) fn open_two_way(&mut self) -> Option<Stream> {
        self.quic.streams().open(Dir::Bi).map(Stream)
    }

    /// As [`open_two_way`](Self::open_two_way).
    pub(crate) fn open_one_way(&mut self) -> Option<Stream> {
        self.quic.streams().open(Dir::Uni).map(Stream)
    }

    /// Hands over chunks from the front of `chunks`, without copying them.
    pub(crate) fn write(&mut self, stream: Stream, chunks: &mut VecDeque<Bytes>) -> Written {
        while !chunks.is_empty() {
            match self.quic.send_stream(stream.0).write_chunks(chunks.as_mut_slices().0) {
                Ok(written) => drop(chunks.drain(..written.chunks)),
                Err(WriteError::Blocked) => return Written::Blocked,
                Err(_) => return Written::Stopped,
            }
        }
        Written::All
    }

    /// Ends the sending side cleanly, or frees it if the peer has stopped it.
    pub(crate) fn finish(&mut self, stream: Stream) {
        if self.quic.send_stream(stream.0).finish().is_err() {
            self.reset(stream);
        }
    }

    /// Abandons the sending side, if it is still there.
    pub(crate) fn reset(&mut self, stream: Stream) {
        let _ = self.quic.send_stream(stream.0).reset(VarInt::from_u32(0));
    }

    /// Abandons the receiving side, if it is still there.
    pub(crate) fn stop(&mut self, stream: Stream) {
        let _ = self.quic.recv_stream(stream.0).stop(VarInt::from_u32(0));
    }

    /// Whether the peer has acknowledged the end of every stream that we could write.
    pub(crate) fn is_flushed(&mut self) -> bool {
        self.quic.streams().send_streams() == 0
    }

    /// Reads in order until `out` holds `len` bytes. Not for use after an unordered read.
    pub(crate) fn read_to(&mut self, stream: Stream, len: usize, out: &mut Vec<u8>) -> Read {
        let mut stream = self.quic.recv_stream(stream.0);
        let Ok(mut chunks) = stream.read(true) else { return Read::Reset };
        while out.len() < len {
            match chunks.next(len - out.len()) {
                Ok(Some(chunk)) => out.extend_from_slice(&chunk.bytes),
                Ok(None) => return Read::Finished,
                Err(error) => return error.into(),
            }
        }
        Read::Blocked
    }

    /// Gives `take` every chunk that has arrived, once, with its offset in the stream. If
    /// `ordered`, it stops at the first gap.
    ///
    /// Before the first unordered read, any ordered reading must have gone on until it blocked.
    /// Otherwise quinn counts resent copies of what was read, and never sees the stream end.
    pub(crate) fn read(
        &mut self,
        stream: Stream,
        ordered: bool,
        mut take: impl FnMut(u64, Bytes) -> Result<()>,
    ) -> Result<Read> {
        let mut stream = self.quic.recv_stream(stream.0);
        let Ok(mut chunks) = stream.read(ordered) else { return Ok(Read::Reset) };
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => take(chunk.offset, chunk.bytes)?,
                Ok(None) => return Ok(Read::Finished),
                Err(error) => return Ok(error.into()),
            }
        }
    }
}

impl From<ReadError> for Read {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Blocked => Self::Blocked,
            ReadError::Reset(_) => Self::Reset,
        }
    }
}
