//! Finding, reaching and listening on addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use tensorduct::{Config, Endpoint, ErrorKind};
use tokio::{
    net::UdpSocket,
    time::{Instant, sleep},
};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

#[tokio::test(start_paused = true)]
async fn a_client_may_start_before_its_server() {
    let cluster = Cluster::simulated(1, 0.0);
    let (server, client, start) = (cluster.endpoint(1), cluster.endpoint(2), Instant::now());
    let late = async {
        sleep(ms(12_000)).await;
        server.listen("10.0.0.1:4000").await.unwrap()
    };
    let (pipe, _listener) = tokio::join!(client.connect("10.0.0.1:4000"), late);
    assert!(pipe.is_ok() && start.elapsed() < ms(13_200));
}

#[tokio::test]
async fn at_its_deadline_a_connect_names_the_address_and_udp() {
    let closed = std::net::UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let client = Cluster::loopback().endpoint_with(2, Config::default().connect_timeout(ms(200)));
    fails(client.connect(closed).await, ErrorKind::Unreachable, &[&closed.to_string(), "UDP"]);
    fails(client.connect("127.0.0.1:0").await, ErrorKind::InvalidInput, &["127.0.0.1:0"]);
}

#[tokio::test(start_paused = true)]
async fn a_name_connects_within_a_second_whichever_family_comes_first() {
    let cluster = Cluster::simulated(2, 0.0);
    let network = cluster.network();
    let v6 = |host| IpAddr::from(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host));
    let v4 = |host| IpAddr::from(cluster.ip(host as u8));
    let families: [&dyn Fn(u16) -> IpAddr; 2] = [&v4, &v6];
    for (ours, other) in [(families[0], families[1]), (families[1], families[0])] {
        let on = |ip| {
            let config = Config::default().simulate(network.host(ip));
            Endpoint::with_config(cluster.credentials.clone(), config).unwrap()
        };
        let _listener = on(ours(1)).listen(SocketAddr::new(ours(1), 4000)).await.unwrap();
        network.set_name("server", &[other(1), ours(9), ours(1)]);
        let start = Instant::now();
        let pipe = on(ours(2)).connect("server:4000").await.unwrap();
        assert!(pipe.peer().addr().ip() == ours(1) && start.elapsed() < ms(1000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_is_resolved_again_on_each_try() {
    let cluster = Cluster::simulated(3, 0.0);
    let _listener = cluster.endpoint(1).listen("10.0.0.1:4000").await.unwrap();
    let client = cluster.endpoint(2);
    fails(
        client.connect("server:4000").await,
        ErrorKind::Unreachable,
        &["cannot resolve", "server"],
    );
    let publish = async {
        for host in [9, 1] {
            sleep(ms(5000)).await;
            cluster.network().set_name("server", &[cluster.ip(host).into()]);
        }
    };
    tokio::join!(client.connect("server:4000"), publish).0.unwrap();
}

#[tokio::test]
async fn real_names_and_both_families_reach_a_server() {
    let endpoint = Cluster::loopback().endpoint(1);
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let listener = match endpoint.listen(address).await {
            // Not every machine has IPv6.
            Err(_) if address.starts_with('[') => continue,
            listener => listener.unwrap(),
        };
        let local = listener.local_addr();
        assert_eq!(endpoint.ping(local).await.unwrap().peer().addr(), local);
        if local.is_ipv4() {
            let ping = endpoint.ping(format!("localhost:{}", local.port())).await.unwrap();
            assert!(ping.stats().mtu() >= 1200 && ping.stats().receive_buffer() > 0);
        }
    }
}

#[tokio::test]
async fn one_forwarded_port_is_enough_and_the_clients_address_may_change() {
    let mut pair = Pair::new(&Cluster::loopback()).await;
    let bind = async || UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let (front, mut back, server) = (bind().await, bind().await, pair.listener.local_addr());
    let address = front.local_addr().unwrap();
    let relay = async {
        let (mut up, mut down, mut client, mut count) = (vec![0; 65_536], vec![0; 65_536], None, 0);
        loop {
            tokio::select! {
                Ok((len, from)) = front.recv_from(&mut up) => {
                    (client, count) = (Some(from), count + 1);
                    if count == 40 {
                        back = bind().await;
                    }
                    back.send_to(&up[..len], server).await.unwrap();
                }
                Ok(len) = back.recv(&mut down) => drop(front.send_to(&down[..len], client.unwrap()).await),
            }
        }
    };
    let talk = async {
        let mut near = pair.client.connect(address).await.unwrap();
        let mut far = pair.listener.accept().await.unwrap();
        for number in 0..30 {
            near.send(numbered(number, 100_000)).await.unwrap();
            let message = far.recv().await.unwrap().unwrap();
            far.send(message).await.unwrap();
            expect(&mut near, &numbered(number, 100_000)).await;
        }
        assert_eq!(
            near.stats().data_path(),
            tensorduct::DataPath::Network,
            "a relay is not bypassed"
        );
    };
    tokio::select! { () = relay => {}, () = talk => {} }
}

#[tokio::test]
async fn a_busy_port_and_a_foreign_address_are_different_errors() {
    let cluster = Cluster::loopback();
    let listener = cluster.endpoint(1).listen("127.0.0.1:0").await.unwrap();
    let (busy, other) = (listener.local_addr(), cluster.endpoint(2));
    fails(other.listen(busy).await, ErrorKind::AddressInUse, &[&busy.to_string(), "os error"]);
    // Binding sends nothing. The address is reserved for documentation.
    fails(
        other.listen("203.0.113.77:4000").await,
        ErrorKind::AddressNotLocal,
        &["203.0.113.77:4000", "os error"],
    );
}

#[tokio::test]
async fn services_share_a_port_and_an_unknown_one_is_named() {
    let Pair { server, client, listener } = Pair::new(&Cluster::loopback()).await;
    let address = listener.local_addr();
    let mut second = server.listen_service(address, "second").await.unwrap();
    fails(server.listen_service(address, "second").await, ErrorKind::AlreadyExists, &["second"]);
    drop(listener);

    let mut near = client.connect_service(address, "second").await.unwrap();
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut second.accept().await.unwrap(), &numbered(0, 8)).await;
    let lost = client.connect_service(address, "third").await.unwrap();
    fails(lost.close().await, ErrorKind::NotFound, &["\"third\"", "\"second\""]);
}

#[test]
fn bad_settings_and_a_missing_runtime_are_errors() {
    let credentials = Cluster::loopback().credentials;
    fails(Endpoint::new(credentials.clone()), ErrorKind::InvalidInput, &["tokio runtime"]);
    let config = Config::default().max_pipes(0);
    fails(Endpoint::with_config(credentials, config), ErrorKind::InvalidInput, &["max_pipes", "0"]);
}

#[tokio::test(start_paused = true)]
async fn clients_that_dial_together_do_not_pass_the_limit_of_connections() {
    let cluster = Cluster::simulated(1, 0.0);
    let server = cluster.endpoint_with(1, Config::default().max_connections(3));
    let listener = server.listen(cluster.any_port(1)).await.unwrap();
    let patience = Config::default().connect_timeout(ms(3000));
    let clients: Vec<_> =
        (2..22).map(|host| cluster.endpoint_with(host, patience.clone())).collect();
    let dials = clients.iter().map(|client| client.connect(listener.local_addr()));
    let (admitted, refused): (Vec<_>, Vec<_>) =
        futures::future::join_all(dials).await.into_iter().partition(Result::is_ok);
    assert_eq!(admitted.len(), 3);
    for result in refused {
        fails(result, ErrorKind::Unreachable, &["limit of connections"]);
    }

    drop((admitted, clients));
    cluster.endpoint(30).connect(listener.local_addr()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_keeps_to_its_range_of_ports_and_says_when_that_is_used_up() {
    let cluster = Cluster::simulated(1, 0.0);
    let confined = Config::default().ports(700..=701);
    let mut pair = Pair::with(&cluster, Config::default(), confined).await;
    let own = pair.client.listen(cluster.any_port(2)).await.unwrap();
    let (_near, far) = pair.pipe().await;
    assert_eq!((own.local_addr().port(), far.peer().addr().port()), (700, 701));
    fails(pair.client.listen(cluster.any_port(2)).await, ErrorKind::AddressInUse, &["700 to 701"]);
    let elsewhere = pair.client.connect("10.0.0.3:1").await;
    fails(elsewhere, ErrorKind::Unreachable, &["700 to 701"]);
}
