//! Clean ends, crashes and shutdown.

use futures::StreamExt;
use tensorduct::{Config, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

#[tokio::test(start_paused = true)]
async fn send_close_and_exit_on_a_lossy_link_to_a_slow_reader_delivers_all() {
    for seed in 0..10 {
        let cluster = Cluster::simulated(seed, 0.1);
        let (mut near, mut far) = Pair::new(&cluster).await.pipe().await;
        let sending = async {
            for number in 0..10 {
                near.send(numbered(number, 10_000 * number as usize)).await.unwrap();
            }
            near.close().await.unwrap();
            cluster.set_dark(2, true);
        };
        let receiving = async {
            for number in 0..10 {
                sleep(ms(5000)).await;
                expect(&mut far, &numbered(number, 10_000 * number as usize)).await;
            }
            sleep(ms(60_000)).await;
            assert!(far.recv().await.unwrap().is_none());
        };
        tokio::join!(sending, receiving);
    }
}

#[tokio::test]
async fn close_fails_if_a_message_was_not_taken() {
    let mut pair = Pair::new(&Cluster::loopback()).await;
    let (mut near, mut far) = pair.pipe().await;
    near.send(numbered(0, 8)).await.unwrap();
    near.send(numbered(1, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
    drop(far);
    fails(near.close().await, ErrorKind::Closed, &["stopped receiving"]);

    let (mut near, mut far) = pair.pipe().await;
    near.send(numbered(0, 8)).await.unwrap();
    far.send(numbered(0, 8)).await.unwrap();
    let (first, second) = tokio::join!(near.close(), far.close());
    assert!(first.is_err() && second.is_err());

    let (mut near, mut far) = pair.pipe().await;
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
    drop(far);
    near.close().await.unwrap();
}

#[tokio::test]
async fn a_drop_delivers_what_was_sent_and_is_not_a_clean_end() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    near.send(numbered(0, 3_000_000)).await.unwrap();
    drop(near);
    expect(&mut far, &numbered(0, 3_000_000)).await;
    fails(far.recv().await, ErrorKind::Aborted, &["without finishing", "127.0.0.1"]);
}

#[tokio::test]
async fn a_stream_ends_after_its_first_error() {
    let (near, far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    near.abort("enough");
    let mut items: Vec<_> = far.split().1.take(5).collect().await;
    assert_eq!(items.len(), 1);
    fails(items.remove(0), ErrorKind::Aborted, &["enough"]);
}

#[tokio::test(start_paused = true)]
async fn an_abort_stops_the_upload_and_its_reason_stays_text() {
    let (mut near, mut far) = Pair::new(&Cluster::simulated(1, 0.0)).await.pipe().await;
    near.send(numbered(0, 60_000_000)).await.unwrap();
    sleep(ms(100)).await;
    near.abort("red\x1b[31m\nline");
    fails(far.recv().await, ErrorKind::Aborted, &[r"red\u{1b}[31m\nline"]);
    sleep(ms(5000)).await;
    assert!(far.stats().bytes_received() < 5_000_000);
}

#[tokio::test(start_paused = true)]
async fn a_dead_peer_fails_every_waiter_by_name_within_the_liveness_timeout() {
    let cluster = Cluster::simulated(2, 0.0);
    let mut pair =
        Pair::with(&cluster, Config::default().memory_budget(0), Config::default()).await;
    let ((mut reading, _a), (mut sending, _b), (mut closing, _c)) =
        (pair.pipe().await, pair.pipe().await, pair.pipe().await);
    sending.send(numbered(0, 100_000)).await.unwrap();
    closing.send(numbered(0, 8)).await.unwrap();
    sleep(ms(1234)).await;
    cluster.set_dark(1, true);

    let (start, name) = (Instant::now(), pair.listener.local_addr().to_string());
    let (read, sent, closed) =
        tokio::join!(reading.recv(), sending.send(numbered(1, 8)), closing.close());
    for result in [read.map(drop), sent, closed] {
        assert_eq!(fails(result, ErrorKind::PeerLost, &[]).peer(), Some(&*name));
    }
    assert!(start.elapsed() <= ms(20_100), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn silence_longer_than_both_timeouts_and_a_short_partition_are_harmless() {
    let liveness = |seconds: u64| Config::default().liveness_timeout(ms(seconds * 1000));
    for (server, client) in [(3, 100), (100, 3)] {
        let cluster = Cluster::simulated(3, 0.01);
        let (mut near, mut far) =
            Pair::with(&cluster, liveness(server), liveness(client)).await.pipe().await;
        sleep(ms(400_000)).await;
        near.send(numbered(0, 2_000_000)).await.unwrap();
        sleep(ms(50)).await;
        cluster.set_dark(1, true);
        sleep(ms(1000)).await;
        cluster.set_dark(1, false);
        expect(&mut far, &numbered(0, 2_000_000)).await;
    }
}

#[tokio::test]
async fn dedicated_threads_keep_a_blocked_program_connected() {
    let config = |threads| Config::default().liveness_timeout(ms(1000)).io_threads(threads);
    let mut pair = Pair::with(&Cluster::loopback(), config(1), config(2)).await;
    let (mut near, mut far) = pair.pipe().await;
    std::thread::sleep(ms(3000));
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
    tokio::join!(pair.client.shutdown(), pair.server.shutdown());
}

#[tokio::test(start_paused = true)]
async fn shutdown_with_a_frozen_peer_and_a_connect_under_way_leaves_nothing() {
    let cluster = Cluster::simulated(4, 0.0);
    let mut pair = Pair::new(&cluster).await;
    let (_near, mut far) = pair.pipe().await;
    cluster.set_dark(2, true);
    far.send(numbered(0, 1_000_000)).await.unwrap();

    let (start, address) = (Instant::now(), pair.listener.local_addr());
    let stop = async {
        sleep(ms(10)).await;
        pair.server.shutdown().await;
    };
    let (connected, accepted, ()) =
        tokio::join!(pair.server.connect("10.0.0.9:1"), pair.listener.accept(), stop);
    fails(connected, ErrorKind::Closed, &["shut down"]);
    fails(accepted, ErrorKind::Closed, &["shut down"]);
    fails(far.close().await, ErrorKind::Closed, &["shut down"]);
    assert!(start.elapsed() <= ms(5020), "{:?}", start.elapsed());
    assert!(cluster.network().sockets().iter().all(|socket| socket.ip() != address.ip()));
    drop(cluster.endpoint(1).listen(address).await.unwrap());

    pair.client.shutdown().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test]
async fn shutdown_delivers_what_was_queued_and_frees_a_real_port() {
    let cluster = Cluster::loopback();
    let mut pair = Pair::new(&cluster).await;
    let (mut near, mut far) = pair.pipe().await;
    far.send(numbered(0, 20_000)).await.unwrap();
    pair.server.shutdown().await;
    std::net::UdpSocket::bind(pair.listener.local_addr()).unwrap();
    expect(&mut near, &numbered(0, 20_000)).await;
    fails(near.recv().await, ErrorKind::Closed, &["shutting down"]);
}

#[tokio::test(start_paused = true)]
async fn a_restarted_server_is_noticed_at_once_and_reached_again() {
    let cluster = Cluster::simulated(5, 0.0);
    let mut pair = Pair::new(&cluster).await;
    let (mut near, _far) = pair.pipe().await;
    let address = pair.listener.local_addr();
    cluster.set_dark(1, true);
    pair.server.shutdown().await;
    pair.listener = cluster.endpoint(1).listen(address).await.unwrap();
    cluster.set_dark(1, false);

    let start = Instant::now();
    near.send(numbered(0, 100)).await.unwrap();
    fails(near.recv().await, ErrorKind::PeerLost, &["restarted"]);
    assert!(start.elapsed() < ms(100));
    drop(pair.pipe().await);
}
