//! Real sockets on loopback.

use std::{future::poll_fn, io::ErrorKind, net::SocketAddr, time::Duration};

use quinn_proto::{EcnCodepoint, Transmit};

use super::{RECEIVES, SLOTS, Socket};
use crate::transport::datagram::{Datagram, Sent};

fn bind(addr: &str) -> Socket {
    Socket::bind(addr.parse().unwrap(), 1 << 20).unwrap()
}

/// Sends `count` marked datagrams of 100 bytes as one batch.
fn send(socket: &Socket, destination: SocketAddr, count: usize) -> Sent {
    let transmit = Transmit {
        destination,
        ecn: Some(EcnCodepoint::Ect0),
        size: count * 100,
        segment_size: (count > 1).then_some(100),
        src_ip: None,
    };
    socket.send(&transmit, &vec![7; transmit.size])
}

async fn receive(socket: &Socket, count: usize) -> Vec<Datagram> {
    let mut all = Vec::new();
    while all.len() < count {
        let mut batch = Vec::new();
        poll_fn(|cx| socket.poll_recv(cx, &mut batch)).await;
        all.append(&mut batch);
    }
    all
}

fn closed_port() -> SocketAddr {
    bind("127.0.0.1:0").local_addr().unwrap()
}

#[tokio::test]
async fn a_route_that_refuses_one_peer_costs_the_others_neither_offload_nor_ecn() {
    let (socket, peer) = (bind("127.0.0.1:0"), bind("127.0.0.1:0"));
    let segments = socket.max_segments();
    // The kernel refuses port 0 with the error that it gives for a blackhole route.
    let refused = send(&socket, "127.0.0.1:0".parse().unwrap(), 4);
    assert!(matches!(&refused, Sent::Failed(error) if error.kind() == ErrorKind::InvalidInput));

    assert_eq!(socket.max_segments(), segments);
    assert!(matches!(send(&socket, peer.local_addr().unwrap(), 4), Sent::Done));
    assert!(receive(&peer, 4).await.iter().all(|datagram| datagram.ecn.is_some()));
}

#[tokio::test]
async fn a_batch_that_the_kernel_will_not_split_leaves_singly() {
    let (socket, peer) = (bind("127.0.0.1:0"), bind("127.0.0.1:0"));
    // No kernel splits a batch into more than 128.
    assert!(matches!(send(&socket, peer.local_addr().unwrap(), 130), Sent::WithoutOffload));
    assert_eq!(receive(&peer, 130).await.len(), 130);
}

#[tokio::test]
async fn a_closed_port_is_reported_for_its_own_address_and_fails_nothing_else() {
    // Not every machine has IPv6, whose wildcard also reaches IPv4.
    let dual_stack = Socket::bind("[::]:0".parse().unwrap(), 1 << 20).ok();
    for socket in [Some(bind("127.0.0.1:0")), dual_stack].into_iter().flatten() {
        let (peer, closed) = (bind("127.0.0.1:0"), closed_port());
        let live = peer.local_addr().unwrap();
        send(&socket, closed, 1);
        assert!(matches!(send(&socket, live, 1), Sent::Done));
        let from = receive(&peer, 1).await[0].from;

        send(&socket, closed, 1);
        send(&peer, from, 1);
        assert_eq!(receive(&socket, 1).await.len(), 1);
        assert!(socket.take_report(live).is_none());
        assert_eq!(socket.take_report(closed).unwrap().kind(), ErrorKind::ConnectionRefused);
        assert!(socket.take_report(closed).is_none());
    }
}

#[tokio::test]
async fn a_socket_that_has_had_a_report_can_still_be_waited_on() {
    let socket = bind("127.0.0.1:0");
    send(&socket, closed_port(), 1);
    tokio::task::yield_now().await;
    tokio::time::timeout(Duration::from_secs(10), socket.writable()).await.unwrap();
}

#[tokio::test]
async fn empty_datagrams_end_a_batch_as_others_do() {
    let socket = bind("127.0.0.1:0");
    let address = socket.local_addr().unwrap();
    let peer = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    for _ in 0..3 * RECEIVES * SLOTS {
        peer.send_to(&[], address).unwrap();
    }
    peer.send_to(b"last", address).unwrap();

    let mut batch = Vec::new();
    let more = poll_fn(|cx| socket.poll_recv(cx, &mut batch)).await;
    assert!(more && batch.is_empty(), "one batch read them all");
    assert_eq!(&receive(&socket, 1).await[0].bytes[..], b"last");
}
