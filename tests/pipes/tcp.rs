//! QUIC over TCP, on loopback.

use std::net::SocketAddr;

use tensorduct::{Carrier, ErrorKind};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
};

use super::*;
use crate::common::fails;

fn accepting() -> Config {
    Config::default().accept_tcp(true)
}

fn only_tcp() -> Config {
    Config::default().connect_over(Carrier::Tcp)
}

/// A port whose UDP is dropped.
async fn deaf_port() -> (UdpSocket, TcpListener) {
    loop {
        let udp = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        if let Ok(tcp) = TcpListener::bind(udp.local_addr().unwrap()).await {
            return (udp, tcp);
        }
    }
}

/// An address at which only TCP reaches `server`, until the task is dropped.
async fn firewall(server: SocketAddr) -> (SocketAddr, JoinSet<()>) {
    let (udp, tcp) = deaf_port().await;
    let address = udp.local_addr().unwrap();
    let mut task = JoinSet::new();
    task.spawn(async move {
        let (_udp, mut copies) = (udp, JoinSet::new());
        while let Ok((mut near, _)) = tcp.accept().await {
            let mut far = TcpStream::connect(server).await.unwrap();
            copies.spawn(async move { copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (address, task)
}

#[tokio::test]
async fn a_client_whose_udp_is_dropped_turns_to_tcp_and_learns_at_once_when_that_ends() {
    let patient = |config: Config| config.liveness_timeout(ms(3_600_000));
    let mut pair =
        Pair::with(&Cluster::udp(), patient(accepting()), patient(Config::default())).await;
    let (address, firewall) = firewall(pair.listener.local_addr()).await;
    let mut near = pair.client.connect(address).await.unwrap();
    let mut far = pair.listener.accept().await.unwrap();
    assert_eq!([near.stats().carrier(), far.stats().carrier()], [Carrier::Tcp; 2]);
    for (number, bytes) in (0..).zip([0, 100, 70_000, 30_000_000]) {
        near.send(numbered(number, bytes)).await.unwrap();
        far.send(numbered(number, bytes)).await.unwrap();
        assert!(far.recv().await.unwrap() == Some(numbered(number, bytes)));
        assert!(near.recv().await.unwrap() == Some(numbered(number, bytes)));
    }
    assert_eq!(near.stats().packets_lost(), 0);

    drop(firewall);
    fails(near.recv().await, ErrorKind::PeerLost, &["TCP connection has ended"]);
    fails(far.recv().await, ErrorKind::PeerLost, &["TCP connection has ended"]);
}

#[tokio::test]
async fn udp_is_preferred_even_if_the_server_starts_after_the_client_has_begun_to_try_tcp() {
    let cluster = Cluster::udp();
    let client = cluster.endpoint(2);
    let (udp, tcp) = deaf_port().await;
    let address = udp.local_addr().unwrap();
    let server = async {
        drop(tcp.accept().await.unwrap());
        drop((udp, tcp));
        cluster.endpoint_with(1, accepting()).listen(address).await.unwrap()
    };
    let (ping, _listener) = tokio::join!(client.ping(address), server);
    assert_eq!(ping.unwrap().stats().carrier(), Carrier::Udp);
}

#[tokio::test]
async fn each_end_keeps_to_the_carrier_that_it_is_told() {
    let cluster = Cluster::udp();
    let brief = |config: Config| config.connect_timeout(ms(1500));
    let pair = Pair::with(&cluster, Config::default(), brief(only_tcp())).await;
    // The server has left the TCP port free.
    let address = pair.listener.local_addr();
    fails(pair.client.ping(address).await, ErrorKind::Unreachable, &["accepts TCP", "refused"]);

    let pair =
        Pair::with(&cluster, accepting(), brief(Config::default().connect_over(Carrier::Udp)))
            .await;
    let (address, _firewall) = firewall(pair.listener.local_addr()).await;
    fails(pair.client.ping(address).await, ErrorKind::Unreachable, &["no answer"]);
}

#[tokio::test]
async fn another_program_on_the_tcp_port_is_sent_nothing_and_keeps_a_server_from_it() {
    let cluster = Cluster::udp();
    let (udp, tcp) = deaf_port().await;
    let address = udp.local_addr().unwrap();
    let client = cluster.endpoint_with(2, only_tcp().connect_timeout(ms(450)));
    let other = async {
        let (mut stream, _) = tcp.accept().await.unwrap();
        stream.write_all(b"SSH-2.0-").await.unwrap();
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    };
    let (ping, ()) = tokio::join!(client.ping(address), other);
    fails(ping, ErrorKind::Unreachable, &["another program"]);

    drop(udp);
    let listening = cluster.endpoint_with(1, accepting()).listen(address).await;
    fails(listening, ErrorKind::AddressInUse, &["TCP"]);
}

#[tokio::test]
async fn the_key_the_limit_on_connections_lanes_and_a_shutdown_work_as_over_udp() {
    let cluster = Cluster::udp();
    let mut pair = Pair::with(&cluster, accepting().max_connections(3), only_tcp().lanes(3)).await;
    let address = pair.listener.local_addr();
    let stranger = Cluster::udp().endpoint_with(2, only_tcp());
    fails(stranger.ping(address).await, ErrorKind::Authentication, &["different cluster key"]);

    let (mut near, mut far) = pair.pipe().await;
    while near.stats().lanes() < 3 {
        tokio::time::sleep(ms(5)).await;
    }
    near.send(numbered(1, 10_000_000)).await.unwrap();
    assert!(far.recv().await.unwrap() == Some(numbered(1, 10_000_000)));
    let late = cluster.endpoint_with(3, only_tcp().connect_timeout(ms(1500)));
    fails(late.ping(address).await, ErrorKind::Unreachable, &["limit of connections"]);

    let _idle = TcpStream::connect(address).await.unwrap();
    pair.server.shutdown().await;
    assert_eq!(near.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    drop((pair.listener, far));
    cluster.endpoint_with(1, accepting()).listen(address).await.unwrap();
}

#[tokio::test]
async fn strangers_that_say_nothing_or_nonsense_are_closed_and_keep_nobody_out() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let pair = Pair::with(&Cluster::udp(), accepting(), only_tcp()).await;
    let address = pair.listener.local_addr();
    let greeted = async || {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let mut greeting = [0; 8];
        stream.read_exact(&mut greeting).await.unwrap();
        assert_eq!(&greeting, b"TDC-TCP1");
        stream
    };
    let is_closed = async |stream: &mut TcpStream| {
        !matches!(timeout(ms(5000), stream.read(&mut [0])).await.unwrap(), Ok(1))
    };
    for nonsense in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\0\0", b"\x03\0abc"] {
        let mut stream = greeted().await;
        stream.write_all(nonsense).await.unwrap();
        assert!(is_closed(&mut stream).await);
    }
    let mut idle = Vec::new();
    for _ in 0..513 {
        idle.push(greeted().await);
    }
    assert!(is_closed(&mut idle[0]).await);
    pair.client.ping(address).await.unwrap();
}
