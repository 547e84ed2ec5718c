//! Unauthenticated traffic at a server process, on loopback.
#![cfg(all(feature = "cli", target_os = "linux"))]

pub mod process;

use process::{PATIENCE, Process, Sandbox};
use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use tensorduct::{ClusterKey, Credentials, Endpoint};
use tokio::{net::UdpSocket, time::timeout};

fn resident_mib(server: &Process) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    kib.unwrap().trim().parse::<u64>().unwrap() >> 10
}

/// A new connection, so that it must get through a handshake of its own.
async fn assert_serving(sandbox: &Sandbox, address: &str) {
    let endpoint =
        Endpoint::new(Credentials::from_key_file(sandbox.path("cluster.key")).unwrap()).unwrap();
    endpoint.ping(address).await.unwrap();
}

#[tokio::test]
async fn stray_datagrams_cost_nothing() {
    let sandbox = Sandbox::new();
    let (server, address) = sandbox.serve("echo").await;
    let (socket, rng) =
        (UdpSocket::bind("127.0.0.1:0").await.unwrap(), &mut StdRng::seed_from_u64(1));
    assert_serving(&sandbox, &address).await;
    let before = resident_mib(&server);
    for _ in 0..40 {
        for _ in 0..1000 {
            let mut datagram = vec![0; [0, 7, 40, 1200, 1400][rng.random_range(0..5)]];
            rng.fill_bytes(&mut datagram);
            if datagram.len() >= 1200 && rng.random() {
                // The header of a QUIC version 1 Initial, with a random id and random contents.
                datagram[..6].copy_from_slice(&[0xc0, 0, 0, 0, 1, 8]);
                datagram[14..18].copy_from_slice(&[0, 0, 0x44, 0x9e]);
            }
            socket.send_to(&datagram, &address).await.unwrap();
        }
        assert_serving(&sandbox, &address).await;
    }
    assert!(resident_mib(&server) < before + 16, "{before} MiB grew to {}", resident_mib(&server));
}

#[tokio::test]
async fn unfinished_handshakes_are_bounded_and_keep_nobody_out() {
    let sandbox = Sandbox::new();
    let (server, address) = sandbox.serve("echo").await;
    let (relay, stranger) = (
        UdpSocket::bind("127.0.0.1:0").await.unwrap(),
        Credentials::from_key(ClusterKey::generate().unwrap()),
    );
    let (empty, mut levels) = (resident_mib(&server), Vec::new());
    // The server keeps 512, so the first batch fills it.
    for _ in 0..4 {
        for _ in 0..600 {
            let endpoint = Endpoint::new(stranger.clone()).unwrap();
            let front = UdpSocket::bind("127.0.0.1:0").await.unwrap();
            tokio::select! {
                result = endpoint.connect(front.local_addr().unwrap()) => panic!("{result:?}"),
                done = timeout(PATIENCE, half_a_handshake(&front, &relay, &address)) => done.unwrap(),
            }
        }
        assert_serving(&sandbox, &address).await;
        levels.push(resident_mib(&server) - empty);
    }
    assert!(levels[3] < levels[0] * 3 / 2 + 8, "it grew by {levels:?} MiB");
}

/// Passes on a client's packets and the server's Retry, and returns at the server's real answer.
async fn half_a_handshake(front: &UdpSocket, back: &UdpSocket, server: &str) {
    let (mut up, mut down, mut client) = (vec![0; 1 << 16], vec![0; 1 << 16], None);
    // A long header has its destination's id after five bytes, and then its source's.
    let id = |packet: &[u8], at: usize| packet[at + 1..][..packet[at].into()].to_vec();
    loop {
        tokio::select! {
            Ok((len, from)) = front.recv_from(&mut up) => {
                client = Some((from, id(&up, 6 + usize::from(up[5]))));
                back.send_to(&up[..len], server).await.unwrap();
            }
            Ok(len) = back.recv(&mut down) => match &client {
                Some((to, own)) if down[0] >= 0x80 && id(&down, 5) == *own => match down[0] & 0x30 {
                    0x30 => drop(front.send_to(&down[..len], to).await.unwrap()),
                    _ => return,
                },
                _ => {}
            }
        }
    }
}
