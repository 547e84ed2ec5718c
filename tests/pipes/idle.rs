//! Connections that have no pipes.

use tensorduct::{Config, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

#[tokio::test(start_paused = true)]
async fn clients_that_pinged_once_make_room_whichever_end_has_to_close() {
    // A client that never closes stands for one of an earlier release.
    for client_timeout in [60_000, u64::MAX] {
        let cluster = Cluster::simulated(1, 0.0);
        let server = cluster.endpoint_with(1, Config::default().max_connections(8));
        let listener = server.listen(cluster.any_port(1)).await.unwrap();
        let config = Config::default().idle_timeout(ms(client_timeout));
        let clients: Vec<_> =
            (2..11).map(|host| cluster.endpoint_with(host, config.clone())).collect();
        for client in &clients[..8] {
            client.ping(listener.local_addr()).await.unwrap();
        }
        let ninth = || clients[8].ping(listener.local_addr());
        fails(ninth().await, ErrorKind::Unreachable, &["limit of connections"]);
        sleep(ms(100_000)).await;
        ninth().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_leaves_no_socket_and_one_with_a_pipe_stays() {
    let cluster = Cluster::simulated(2, 0.0);
    let mut pair = Pair::with(&cluster, Config::default(), Config::default().lanes(3)).await;
    let (mut near, mut far) = pair.pipe().await;
    sleep(ms(600_000)).await;
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
    assert_eq!(cluster.network().sockets().len(), 4);

    // A handle to a pipe that has ended holds nothing open.
    drop(far);
    near.finish();
    sleep(ms(59_000)).await;
    assert_eq!(cluster.network().sockets().len(), 4);
    sleep(ms(12_000)).await;
    assert_eq!(cluster.network().sockets(), [pair.listener.local_addr()]);
}

#[tokio::test(start_paused = true)]
async fn a_pipe_that_opens_as_its_connection_closes_is_on_a_new_one() {
    let cluster = Cluster::simulated(3, 0.02);
    let brief = || Config::default().idle_timeout(ms(100));
    let mut pair = Pair::with(&cluster, brief(), brief()).await;
    let mut redials = 0;
    for pause in 0..300 {
        let start = Instant::now();
        let (mut near, mut far) = pair.pipe().await;
        redials += u32::from(start.elapsed() >= ms(40));
        near.send(numbered(pause, 8)).await.unwrap();
        expect(&mut far, &numbered(pause, 8)).await;
        drop((near, far));
        sleep(ms(pause.into())).await;
    }
    assert!((50..250).contains(&redials), "{redials}");
}

#[tokio::test(start_paused = true)]
async fn a_short_idle_timeout_does_not_keep_waking_a_connection_that_has_a_pipe() {
    let cluster = Cluster::simulated(4, 0.0);
    let brief = || Config::default().idle_timeout(ms(10));
    let mut pair = Pair::with(&cluster, brief(), brief()).await;
    let _pipe = pair.pipe().await;
    sleep(ms(1000)).await;
    let before = cluster.network().counts().clock_reads;
    sleep(ms(60_000)).await;
    let reads = cluster.network().counts().clock_reads - before;
    assert!(reads < 2000, "{reads}");
}
