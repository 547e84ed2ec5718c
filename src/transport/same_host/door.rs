//! How a server hands a client their shared memory. No step waits.
//!
//! The client listens at a random abstract address, and says so in its hello. The server connects
//! and sends the memory before it answers, so both are waiting when its hello arrives.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

use aws_lc_rs::{constant_time::verify_slices_are_equal, rand};
use rustix::{
    cmsg_space,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType, sockopt,
    },
    process::geteuid,
};

use super::{Link, Slots};
use crate::{
    allowance::{Allowance, Allowed},
    wire::Invitation,
};

/// Each link takes one descriptor, and 2 MiB of memory for each direction that it has sent in.
static LINKS: Allowance = Allowance::new(128);

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Any process on the host may knock. With more than this before it, the server gives up.
const MOST_VISITORS: i32 = 8;

/// A client's listening socket.
pub(crate) struct Door {
    socket: OwnedFd,
    invitation: Invitation,
    allowed: Allowed,
}

impl Door {
    /// For the connection that comes from UDP port `port`.
    pub(crate) fn open(port: u16) -> io::Result<Self> {
        let allowed = allow()?;
        let mut random = [[0; 16]; 2];
        rand::fill(random.as_flattened_mut()).map_err(io::Error::other)?;
        let [name, secret] = random;
        let invitation = Invitation { name, secret, port };
        let socket = unix_socket()?;
        net::bind(&socket, &address(&invitation)?)?;
        net::listen(&socket, MOST_VISITORS)?;
        Ok(Self { socket, invitation, allowed })
    }

    pub(crate) fn invitation(&self) -> Invitation {
        self.invitation
    }

    /// Takes what the server has left.
    pub(crate) fn answer(self) -> io::Result<(Link, Slots)> {
        let mut refusal = io::Error::other("the server has not come");
        for _ in 0..=MOST_VISITORS {
            let Ok(visitor) = net::accept_with(&self.socket, FLAGS) else { break };
            match self.take_memory(&visitor) {
                Ok(slots) => return Ok((Link::new(visitor, self.allowed)?, slots)),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn take_memory(&self, visitor: &OwnedFd) -> io::Result<Slots> {
        check_user(visitor)?;
        let mut secret = [0; 16];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut secret)];
        let len = net::recvmsg(visitor, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        verify_slices_are_equal(&secret[..len], &self.invitation.secret)
            .map_err(|_| io::Error::other("a visitor did not know the secret"))?;
        Slots::attach(file.ok_or_else(|| io::Error::other("no memory came"))?.as_fd())
    }
}

/// A server's side: takes new memory to the client's door.
pub(crate) fn visit(invitation: &Invitation) -> io::Result<(Link, Slots)> {
    let allowed = allow()?;
    let socket = unix_socket()?;
    net::connect(&socket, &address(invitation)?)?;
    check_user(&socket)?;
    let (slots, file) = Slots::create()?;
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&socket, &[IoSlice::new(&invitation.secret)], &mut control, SendFlags::NOSIGNAL)?;
    Ok((Link::new(socket, allowed)?, slots))
}

fn allow() -> io::Result<Allowed> {
    let full = "this process has as many such peers as it may: 128, or a sixteenth of `ulimit -n`";
    LINKS.take().ok_or_else(|| io::Error::other(full))
}

fn unix_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

/// The prefix keeps a client from leading its server to any other program's socket.
fn address(invitation: &Invitation) -> io::Result<SocketAddrUnix> {
    let name = format!("tensorduct-stripes-{}", hex::encode(invitation.name));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn check_user(socket: &OwnedFd) -> io::Result<()> {
    if sockopt::socket_peercred(socket)?.uid != geteuid() {
        return Err(io::Error::other("the peer is another user's process"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_visitor_with_the_secret_is_let_in_whoever_came_first() {
        for server_comes in [false, true] {
            let door = Door::open(1).unwrap();
            let invitation = door.invitation();
            let _stranger = visit(&Invitation { secret: [0; 16], ..invitation }).unwrap();
            let mut server = server_comes.then(|| visit(&invitation).unwrap());
            let answered = door.answer();
            assert_eq!(answered.is_ok(), server_comes);
            if let Some(((_, ours), (_, theirs))) = answered.ok().zip(server.as_mut()) {
                theirs.write(0, 0, &[7]);
                let mut byte = [0];
                ours.read(0, 0, &mut byte);
                assert_eq!(byte, [7]);
            }
            assert!(visit(&invitation).is_err(), "the door is gone");
        }
    }
}
