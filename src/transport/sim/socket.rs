//! A simulated host's UDP socket.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::BytesMut;
use quinn_proto::Transmit;
use tokio::time::{Sleep, sleep_until};

use super::{Host, Network, PAYLOAD, World};
use crate::{
    sync::{Waiter, lock},
    transport::socket::Datagram,
};

#[derive(Debug)]
pub(in crate::transport) struct Socket {
    network: Network,
    addr: SocketAddr,
}

/// The packets on their way to one socket, by arrival time and then by number.
#[derive(Debug, Default)]
pub(super) struct Mailbox {
    packets: BTreeMap<(Duration, u64), Datagram>,
    timer: Option<Pin<Box<Sleep>>>,
    waiter: Waiter,
}

impl Host {
    pub(in crate::transport) fn bind(&self, asked: SocketAddr) -> io::Result<Socket> {
        let ours = asked.ip() == self.ip
            || (asked.ip().is_unspecified() && asked.is_ipv6() == self.ip.is_ipv6());
        if !ours {
            return Err(io::ErrorKind::AddrNotAvailable.into());
        }
        let mut world = lock(&self.network.world);
        let mut addr = SocketAddr::new(self.ip, asked.port());
        while addr.port() == 0 || (asked.port() == 0 && world.sockets.contains_key(&addr)) {
            world.next_port = world.next_port.wrapping_add(1);
            addr.set_port(world.next_port | 0x8000);
        }
        if world.sockets.contains_key(&addr) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        world.sockets.insert(addr, Mailbox::default());
        Ok(Socket { network: self.network.clone(), addr })
    }
}

impl Socket {
    pub(in crate::transport) fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    pub(in crate::transport) fn send(&self, transmit: &Transmit, bytes: &[u8]) {
        let (from, to, now) = (self.addr, transmit.destination, self.network.elapsed());
        let World { rng, link, queues, sockets, dark_hosts, dark_ports, counts, .. } =
            &mut *lock(&self.network.world);
        let dark = |addr: SocketAddr| dark_hosts.contains(&addr.ip()) || dark_ports.contains(&addr);
        let queue = queues.entry((from.ip(), to.ip())).or_default();
        for packet in bytes.chunks(transmit.segment_size.unwrap_or(bytes.len()).max(1)) {
            counts.offered += 1;
            if !dark(from)
                && !dark(to)
                && packet.len() <= PAYLOAD.into()
                && let Some(due) =
                    link.carry(queue, (from.port(), to.port()), packet.len(), now, rng, counts)
                && let Some(mailbox) = sockets.get_mut(&to)
            {
                let first =
                    mailbox.packets.first_key_value().is_none_or(|(&(next, _), _)| due < next);
                let datagram =
                    Datagram { from, to: None, ecn: None, bytes: BytesMut::from(packet) };
                mailbox.packets.insert((due, counts.offered), datagram);
                if first && let Some(waker) = mailbox.waiter.take() {
                    waker.wake();
                }
            }
        }
    }

    pub(in crate::transport) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut Vec<Datagram>,
    ) -> Poll<()> {
        let mut world = lock(&self.network.world);
        let mailbox = world.sockets.get_mut(&self.addr).expect("an open socket has a mailbox");
        let now = self.network.elapsed();
        while let Some(packet) = mailbox.packets.first_entry().filter(|first| first.key().0 <= now)
        {
            out.push(packet.remove());
        }
        if !out.is_empty() {
            return Poll::Ready(());
        }
        mailbox.waiter.register(cx);
        if let Some((&(due, _), _)) = mailbox.packets.first_key_value() {
            let at = self.network.at(due);
            let timer = mailbox.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
            timer.as_mut().reset(at);
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        lock(&self.network.world).sockets.remove(&self.addr);
    }
}
