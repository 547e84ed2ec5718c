//! QUIC's datagrams over TCP, for networks that block UDP.
//!
//! The server greets first, so that a client sends nothing to another program that has the port.
//! After that, each datagram follows its length in two bytes. A TCP connection carries one QUIC
//! connection, and they end together.

mod frames;
mod listener;

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    sync::Mutex,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
pub(super) use frames::DATAGRAM_BYTES;
pub(crate) use frames::Frames;
pub(super) use listener::listen;
use quinn_proto::Transmit;
use socket2::SockRef;
use tokio::net::TcpStream;

use super::datagram::{Datagram, Sent};
use crate::sync::lock;

const GREETING: [u8; 8] = *b"TDC-TCP1";

/// Acknowledgements and small messages wait behind no more than this in the kernel.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 256 << 10;

/// A TCP connection whose server has greeted.
#[derive(Debug)]
pub(super) struct Socket {
    stream: TcpStream,
    peer: SocketAddr,
    input: Mutex<Input>,
    /// The end of a batch that the kernel had no room for.
    unsent: Mutex<BytesMut>,
}

#[derive(Debug, Default)]
struct Input {
    frames: Frames,
    has_ended: bool,
    /// Why it has, until that is asked for.
    cause: Option<io::Error>,
}

impl Socket {
    /// Connects, and waits for the server's greeting.
    pub(super) async fn connect(peer: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(TcpStream::connect(peer).await?, peer)?;
        let mut greeting = [0; GREETING.len()];
        let mut len = 0;
        while len < greeting.len() {
            socket.stream.readable().await?;
            match socket.stream.try_read(&mut greeting[len..]) {
                Ok(0) => return Err(io::Error::other("it closed the connection at once")),
                Ok(more) => len += more,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        if greeting != GREETING {
            return Err(io::Error::other("another program listens there"));
        }
        Ok(socket)
    }

    /// Greets a client that has just been accepted.
    pub(super) fn greet(stream: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        // A new socket has room, though tokio has yet to hear so.
        SockRef::from(&stream).send(&GREETING)?;
        Self::new(stream, peer)
    }

    fn new(stream: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // Only a wish: without it, small messages wait longer.
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
        Ok(Self { stream, peer, input: Mutex::default(), unsent: Mutex::default() })
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.stream.local_addr()
    }

    /// Appends one batch of datagrams, and says whether more may be waiting. If the connection has
    /// ended, it resolves with none until the [ending](Self::take_ending) is taken, and then never.
    pub(super) fn poll_recv(&self, cx: &mut Context<'_>, out: &mut Vec<Datagram>) -> Poll<bool> {
        loop {
            let mut input = lock(&self.input);
            if input.has_ended {
                return if input.cause.is_some() { Poll::Ready(false) } else { Poll::Pending };
            }
            if let Err(error) = ready!(self.stream.poll_read_ready(cx)) {
                input.end(error);
            }
            drop(input);
            let more = self.try_recv(out);
            if more || !out.is_empty() {
                return Poll::Ready(more);
            }
        }
    }

    /// The same, but it may find nothing, and asks for no waking.
    pub(super) fn try_recv(&self, out: &mut Vec<Datagram>) -> bool {
        let mut input = lock(&self.input);
        if input.has_ended {
            return false;
        }
        let deliver = |bytes| out.push(Datagram { from: self.peer, to: None, ecn: None, bytes });
        match input.frames.read(|buffer| self.stream.try_read_buf(buffer), deliver) {
            Ok(more) => return more,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => input.end(error),
        }
        false
    }

    /// Why no more datagrams can come, once.
    pub(super) fn take_ending(&self) -> Option<io::Error> {
        lock(&self.input).cause.take()
    }

    pub(super) fn send(&self, transmit: &Transmit, bytes: &[u8]) -> Sent {
        let mut unsent = lock(&self.unsent);
        if !self.flush(&mut unsent) {
            return Sent::Full;
        }
        let datagrams = bytes.chunks(transmit.segment_size.unwrap_or(bytes.len()).max(1));
        let lengths = Vec::from_iter(datagrams.clone().map(frames::prefix));
        let pieces = lengths.iter().zip(datagrams).flat_map(|(len, bytes)| [&len[..], bytes]);
        let mut slices = Vec::from_iter(pieces.map(IoSlice::new));
        let mut rest = &mut slices[..];
        match self.write(rest) {
            Some(written) => IoSlice::advance_slices(&mut rest, written),
            None => return Sent::Done,
        }
        rest.iter().for_each(|slice| unsent.extend_from_slice(slice));
        if unsent.is_empty() { Sent::Done } else { Sent::Begun }
    }

    /// Waits until the batch that was begun has left.
    pub(super) async fn writable(&self) {
        while !self.flush(&mut lock(&self.unsent)) && self.stream.writable().await.is_ok() {}
    }

    /// Returns whether nothing is left.
    fn flush(&self, unsent: &mut BytesMut) -> bool {
        while !unsent.is_empty() {
            match self.write(&[IoSlice::new(unsent)]) {
                Some(0) => return false,
                Some(written) => unsent.advance(written),
                None => unsent.clear(),
            }
        }
        true
    }

    /// How many bytes the kernel took, or `None` if the connection has ended. Reading says why,
    /// after the peer's last datagrams.
    fn write(&self, slices: &[IoSlice<'_>]) -> Option<usize> {
        // A plain write to a dead peer would raise SIGPIPE, which a host program may not ignore.
        #[cfg(target_os = "linux")]
        let written = self.stream.try_io(tokio::io::Interest::WRITABLE, || {
            let flags = rustix::net::SendFlags::NOSIGNAL.bits() as _;
            SockRef::from(&self.stream).send_vectored_with_flags(slices, flags)
        });
        #[cfg(not(target_os = "linux"))]
        let written = self.stream.try_write_vectored(slices);
        match written {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(0),
            written => written.ok(),
        }
    }
}

impl Input {
    fn end(&mut self, cause: io::Error) {
        self.has_ended = true;
        self.cause = Some(cause);
    }
}
