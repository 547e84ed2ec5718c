//! A server's socket for each connection, all on its one port.

use std::net::SocketAddr;

use tensorduct::ErrorKind;

use super::{common::fails, *};

/// How many IPv4 sockets of this network namespace are on `port`.
fn sockets_on(port: u16) -> usize {
    let table = std::fs::read_to_string("/proc/net/udp").unwrap();
    let local = table.lines().filter_map(|line| line.split_whitespace().nth(1));
    local.filter(|address| address.ends_with(&format!(":{port:04X}"))).count()
}

#[tokio::test]
async fn each_lane_has_a_socket_and_no_other_server_can_take_the_port() {
    let cluster = Cluster::udp();
    let mut pair = Pair::with(&cluster, Config::default(), Config::default().lanes(4)).await;
    let address = pair.listener.local_addr();
    let (mut near, mut far) = pair.pipe().await;
    // The table is read in parts, and misses a line if other sockets close meanwhile.
    while far.stats().lanes() < 4 || sockets_on(address.port()) != 5 {
        tokio::time::sleep(ms(5)).await;
    }
    near.send(numbered(1, 8_000_000)).await.unwrap();
    expect(&mut far, &numbered(1, 8_000_000)).await;

    fails(cluster.endpoint(3).listen(address).await, ErrorKind::AddressInUse, &[]);

    pair.server.shutdown().await;
    cluster.endpoint(3).listen(address).await.unwrap();
}

#[tokio::test]
async fn a_new_client_at_the_address_of_one_that_vanished_is_served() {
    let cluster = Cluster::udp();
    let mut pair = Pair::new(&cluster).await;
    let server = pair.listener.local_addr();
    let bind = async || tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let (front, back) = (bind().await, bind().await);
    // A NAT that gives each new client the same port, and forgets the one before.
    let relay = async {
        let (mut up, mut down) = (vec![0; 65_536], vec![0; 65_536]);
        let mut clients = Vec::<SocketAddr>::new();
        loop {
            tokio::select! {
                Ok((len, from)) = front.recv_from(&mut up) => {
                    if !clients.contains(&from) {
                        clients.push(from);
                    }
                    if clients.last() == Some(&from) {
                        back.send_to(&up[..len], server).await.unwrap();
                    }
                }
                Ok(len) = back.recv(&mut down) => drop(front.send_to(&down[..len], clients.last().unwrap()).await),
            }
        }
    };
    let talk = async {
        let mut kept = Vec::new();
        for number in 0..3 {
            let client = cluster.endpoint(2);
            let mut near = client.connect(front.local_addr().unwrap()).await.unwrap();
            let mut far = pair.listener.accept().await.unwrap();
            near.send(numbered(number, 1_000_000)).await.unwrap();
            expect(&mut far, &numbered(number, 1_000_000)).await;
            kept.push((near, far));
        }
    };
    tokio::select! { () = relay => {}, () = talk => {} }
}
