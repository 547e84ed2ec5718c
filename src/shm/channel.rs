//! Handing segments to another process of the same user, over abstract Unix sockets.
//!
//! An abstract name has no permissions, and anyone in the network namespace may bind it or connect
//! to it. Each end therefore asks the kernel who the other is.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
    process::geteuid,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::Interest,
    net::{UnixListener, UnixStream},
    time::Instant,
};

use super::peer_process::PeerProcess;
use crate::{Error, ErrorKind, Result, retry::Retry};

const PREFIX: &str = "tensorduct/";

/// `sun_path` has 108 bytes, the first of which marks the name as abstract.
const MAX_NAME: usize = 107 - PREFIX.len();

const MAX_MESSAGE: usize = 64 << 10;
const MAX_FDS: usize = 8;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// The kernel's default for `somaxconn`, to which it clamps the backlog.
const BACKLOG: i32 = 4096;

/// How long a name that is taken is waited for.
const BIND_PATIENCE: Duration = Duration::from_millis(500);

/// Sent to a peer of another user. It is the one byte that starts no MessagePack value.
const DENIED: &[u8] = &[0xc1];

const QUIETLY: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

/// A name on this host at which processes of the same user can connect. Dropping it frees the name.
#[derive(Debug)]
pub(crate) struct Door {
    listener: UnixListener,
    uid: u32,
}

/// A connection that carries whole messages, each with up to eight descriptors.
// tokio has no type for SOCK_SEQPACKET. Its stream serves for readiness and credentials only.
#[derive(Debug)]
pub(crate) struct Channel {
    socket: UnixStream,
    peer: PeerProcess,
}

impl Door {
    /// Takes `name`, or fails with `AlreadyExists`.
    pub(crate) fn bind(name: &str) -> Result<Self> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::invalid(format!("cannot share {name:?} outside a tokio runtime")));
        }
        let (address, socket) = (address(name)?, socket()?);
        let doing = || format!("cannot listen at {name:?}");
        match net::bind(&socket, &address).and_then(|()| net::listen(&socket, BACKLOG)) {
            Ok(()) => {}
            Err(Errno::ADDRINUSE) => {
                let message = format!("the name {name:?} is taken on this host; choose another");
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            Err(errno) => return Err(Error::io(doing(), errno)),
        }
        let listener = UnixListener::from_std(socket.into()).map_err(|e| Error::io(doing(), e))?;
        Ok(Self { listener, uid: geteuid().as_raw() })
    }

    /// As [`bind`](Self::bind), but waits a little for the name. A process that its last holder was
    /// starting keeps it until that process runs its own program.
    pub(crate) async fn bind_patiently(name: &str) -> Result<Self> {
        let deadline = Instant::now() + BIND_PATIENCE;
        let mut retry = Retry::SOON;
        loop {
            match Self::bind(name) {
                Err(error)
                    if error.kind() == ErrorKind::AlreadyExists && Instant::now() < deadline =>
                {
                    retry.pause().await;
                }
                result => return result,
            }
        }
    }

    /// Waits for a process of this user, turning others away. Cancel safe.
    pub(crate) async fn accept(&self) -> Result<Channel> {
        loop {
            let socket = match self.listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(Error::io("cannot accept a local connection", error)),
            };
            if socket.peer_cred().is_ok_and(|peer| peer.uid() == self.uid) {
                return Ok(Channel::new(socket));
            }
            // This fails only if the peer has left, and then nobody needs telling.
            let _ = net::send(&socket, DENIED, QUIETLY);
        }
    }
}

impl Channel {
    /// Connects to the door `name`, without waiting to be accepted. Fails with `NotFound` if there
    /// is none, and with `PermissionDenied` if it is another user's. Cancel safe.
    pub(crate) async fn connect(name: &str) -> Result<Self> {
        Self::connect_to_user(name, geteuid().as_raw()).await
    }

    async fn connect_to_user(name: &str, uid: u32) -> Result<Self> {
        let (address, socket) = (address(name)?, socket()?);
        let failed = |error| Error::io(format!("cannot connect to {name:?}"), error);
        let mut retry = Retry::SOON;
        while let Err(errno) = net::connect(&socket, &address) {
            match errno {
                // A full backlog gives no event when it drains.
                Errno::AGAIN => retry.pause().await,
                Errno::CONNREFUSED => {
                    let message = format!("nothing on this host shares memory as {name:?}");
                    return Err(Error::new(ErrorKind::NotFound, message));
                }
                _ => return Err(failed(io::Error::from(errno))),
            }
        }
        let socket = UnixStream::from_std(socket.into()).map_err(failed)?;
        let owner = socket.peer_cred().map_err(failed)?.uid();
        if owner != uid {
            let message =
                format!("{name:?} belongs to user {owner}, not {uid}; run both as the same user");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(Self::new(socket))
    }

    fn new(socket: UnixStream) -> Self {
        let peer = PeerProcess::watch(socket.peer_cred().ok().and_then(|peer| peer.pid()));
        Self { socket, peer }
    }

    /// Queues `message` and copies of `fds` at the peer, or fails with `PeerLost` if it has gone.
    /// Cancel safe: a dropped call has sent nothing.
    pub(crate) async fn send<T: Serialize>(
        &self,
        message: &T,
        fds: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let bytes = encode(message)?;
        if bytes.len() > MAX_MESSAGE || fds.len() > MAX_FDS {
            let (len, count) = (bytes.len(), fds.len());
            let message = format!(
                "a local message has {len} bytes and {count} descriptors; the limits are {MAX_MESSAGE} and {MAX_FDS}"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        match self.socket.async_io(Interest::WRITABLE, || self.try_send(&bytes, fds)).await {
            Ok(()) => Ok(()),
            Err(error) => Err(match Errno::from_io_error(&error) {
                Some(Errno::PIPE | Errno::CONNRESET) if self.was_denied() => denied(),
                Some(Errno::PIPE | Errno::CONNRESET) => {
                    Error::new(ErrorKind::PeerLost, "the other process closed the connection")
                }
                _ => Error::io("cannot send a local message", error),
            }),
        }
    }

    /// Sends a short message if that needs no wait, as a destructor must.
    #[cfg(feature = "graph")]
    pub(crate) fn send_now<T: Serialize>(&self, message: &T) -> Result<()> {
        Ok(self.try_send(&encode(message)?, &[])?)
    }

    /// The next message and its descriptors, or `None` once the peer has gone. Cancel safe: a
    /// dropped call has consumed nothing.
    pub(crate) async fn recv<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let received = tokio::select! {
            biased;
            received = self.socket.async_io(Interest::READABLE, || self.try_recv()) => received,
            // A child that it forked may be keeping its end open. What it sent is still read.
            () = self.peer.ended() => match self.try_recv() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                received => received,
            },
        };
        let (bytes, fds, flags) =
            received.map_err(|error| Error::io("cannot receive a local message", error))?;
        if flags.contains(ReturnFlags::TRUNC) || fds.len() > MAX_FDS {
            return Err(Error::protocol(format!(
                "a local message has over {MAX_MESSAGE} bytes or over {MAX_FDS} descriptors"
            )));
        }
        if flags.contains(ReturnFlags::CTRUNC) {
            let message =
                "a local message lost descriptors; if too many files are open, raise `ulimit -n`";
            return Err(Error::new(ErrorKind::Io, message));
        }
        let mut rest = match bytes.as_slice() {
            [] => return Ok(None),
            DENIED => return Err(denied()),
            bytes => bytes,
        };
        let message = rmp_serde::from_read(&mut rest).map_err(|error| {
            Error::caused(ErrorKind::Protocol, "cannot decode a local message", error)
        })?;
        if !rest.is_empty() {
            let extra = rest.len();
            return Err(Error::protocol(format!("a local message has {extra} trailing bytes")));
        }
        Ok(Some((message, fds)))
    }

    fn try_send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fits = fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds));
        assert!(fits, "the buffer holds as many descriptors as `send` allows");
        net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, QUIETLY)?;
        Ok(())
    }

    fn try_recv(&self) -> io::Result<(Vec<u8>, Vec<OwnedFd>, ReturnFlags)> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = loop {
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            match net::recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // A peer that left with messages unread is reported once, ahead of what it sent.
                Err(Errno::CONNRESET) => {}
                result => break result?,
            }
        };
        bytes.truncate(received.bytes);
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        Ok((bytes, fds, received.flags))
    }

    /// Whether the peer has gone, and left nothing unread.
    #[cfg(feature = "graph")]
    pub(crate) fn has_hung_up(&self) -> bool {
        matches!(net::recv(&self.socket, &mut [0], RecvFlags::PEEK), Ok((0, _)))
    }

    fn was_denied(&self) -> bool {
        let mut first = [0];
        net::recv(&self.socket, &mut first, RecvFlags::PEEK).is_ok() && first == DENIED
    }
}

fn encode<T: Serialize>(message: &T) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(message).map_err(|error| {
        Error::caused(ErrorKind::InvalidInput, "cannot encode a local message", error)
    })
}

fn denied() -> Error {
    let message = "the other process shares memory only with its own user; run both as that user";
    Error::new(ErrorKind::PermissionDenied, message)
}

/// An abstract name is counted bytes, not a path, so no character needs escaping.
fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{name}").as_bytes()).map_err(|_| {
        let len = name.len();
        Error::invalid(format!("the name {name:?} has {len} bytes; use at most {MAX_NAME}"))
    })
}

fn socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
        .map_err(|errno| Error::io("cannot open a Unix socket", errno))
}

#[cfg(test)]
mod tests;
