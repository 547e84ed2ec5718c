//! What stands in the way of a connection is named, or got around.

use std::{error::Error as _, io};

use tensorduct::{Config, Error, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

fn source_kind(error: &Error) -> Option<io::ErrorKind> {
    Some(error.source()?.downcast_ref::<io::Error>()?.kind())
}

#[tokio::test(start_paused = true)]
async fn no_route_a_firewall_a_closed_port_and_silence_are_told_apart() {
    use io::ErrorKind::{ConnectionRefused, NetworkUnreachable, PermissionDenied};
    let cases = [
        (Some(NetworkUnreachable), "10.0.0.1:1", "no route", Some(NetworkUnreachable)),
        (Some(PermissionDenied), "10.0.0.1:1", "firewall", Some(PermissionDenied)),
        (None, "10.0.0.1:1", "port 1 is closed", Some(ConnectionRefused)),
        (None, "10.0.0.9:1", "no answer", None),
    ];
    for (send_error, address, words, source) in cases {
        let cluster = Cluster::simulated(1, 0.0);
        let pair = Pair::new(&cluster).await;
        cluster.network().set_send_error(cluster.ip(2), send_error);
        let error = fails(pair.client.connect(address).await, ErrorKind::Unreachable, &[words]);
        assert_eq!(source_kind(&error), source);

        // None of them is final.
        cluster.network().set_send_error(cluster.ip(2), None);
        pair.client.ping(pair.listener.local_addr()).await.unwrap();
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_real_closed_port_is_named() {
    let closed = std::net::UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let client = Cluster::loopback().endpoint_with(2, Config::default().connect_timeout(ms(1000)));
    let error = fails(client.connect(closed).await, ErrorKind::Unreachable, &["is closed"]);
    assert_eq!(source_kind(&error), Some(io::ErrorKind::ConnectionRefused));
}

#[tokio::test(start_paused = true)]
async fn a_route_that_goes_for_good_is_named_when_the_peer_is_given_up() {
    for (both_ways, words) in [(true, "stopped answering"), (false, "heard nothing from us")] {
        let cluster = Cluster::simulated(2, 0.0);
        let (mut near, _far) = Pair::new(&cluster).await.pipe().await;
        cluster.network().set_send_error(cluster.ip(2), Some(io::ErrorKind::NetworkUnreachable));
        cluster.set_dark(1, both_ways);
        fails(near.recv().await, ErrorKind::PeerLost, &[words, "no route"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_path_that_drops_marked_packets_works_and_the_next_connection_marks_again() {
    for hosts in [&[1][..], &[2], &[1, 2]] {
        for from_the_start in [true, false] {
            let cluster = Cluster::simulated(3, 0.0);
            let drop_marks = |dropped| {
                for &host in hosts {
                    cluster.network().set_marks_dropped(cluster.ip(host), dropped);
                }
            };
            let (mut pair, start) = (Pair::new(&cluster).await, Instant::now());
            drop_marks(from_the_start);
            let (mut near, mut far) = pair.pipe().await;
            drop_marks(true);
            near.send(numbered(0, 2_000_000)).await.unwrap();
            expect(&mut far, &numbered(0, 2_000_000)).await;
            far.send(numbered(1, 2_000_000)).await.unwrap();
            expect(&mut near, &numbered(1, 2_000_000)).await;
            let limit = ms(if from_the_start { 1500 } else { 8000 });
            assert!(start.elapsed() < limit, "{hosts:?} {from_the_start}: {:?}", start.elapsed());

            drop_marks(false);
            drop((near, far));
            sleep(ms(100_000)).await;
            let before = cluster.network().counts();
            pair.client.ping(pair.listener.local_addr()).await.unwrap();
            let after = cluster.network().counts();
            assert_eq!(after.marked - before.marked, after.offered - before.offered);
        }
    }
}
