//! Several connections under one pipe.

use super::*;

fn capped(seed: u64, loss: f64) -> Cluster {
    Cluster::over(seed, Link { flow_mbit: Some(10.0), loss, ..Link::new(200.0, ms(20)) })
}

/// The client's sockets, the first connection's first.
fn client_ports(cluster: &Cluster) -> Vec<std::net::SocketAddr> {
    cluster.network().sockets().into_iter().filter(|addr| addr.ip() == cluster.ip(2)).collect()
}

#[tokio::test(start_paused = true)]
async fn lanes_pass_a_cap_on_each_flow_in_both_directions() {
    let cluster = capped(1, 0.0);
    let (mut near, mut far) = pipe(&cluster, Config::default().lanes(8)).await;
    assert!(share(12_000_000, carry(&mut near, &mut far, 12_000_000).await, 10.0) > 5.0);
    assert!(share(12_000_000, carry(&mut far, &mut near, 12_000_000).await, 10.0) > 5.0);
    assert_eq!(
        (near.stats().lanes(), far.stats().lanes(), client_ports(&cluster).len()),
        (8, 8, 8)
    );
    assert!(near.stats().bytes_sent() > 12_000_000);

    drop((near, far));
    sleep(ms(10_000)).await;
    assert_eq!(cluster.network().sockets(), []);
}

#[tokio::test(start_paused = true)]
async fn lanes_that_die_in_mid_message_lose_nothing_and_are_replaced() {
    for seed in 0..6 {
        let cluster = capped(seed, 0.02);
        let mut listener = cluster.endpoint(1).listen(cluster.any_port(1)).await.unwrap();
        let client = cluster.endpoint_with(2, Config::default().lanes(4));
        let mut near = client.connect(listener.local_addr()).await.unwrap();
        let mut far = listener.accept().await.unwrap();
        sleep(ms(3000)).await;
        let kill = async {
            for port in &client_ports(&cluster)[2..] {
                sleep(ms(100 + 50 * seed)).await;
                cluster.network().darken_port(*port);
            }
        };
        let (from, to) = if seed % 2 == 0 { (&mut near, &mut far) } else { (&mut far, &mut near) };
        let (time, ()) = tokio::join!(carry(from, to, 5_000_000), kill);
        assert!(time < ms(8000), "seed {seed} waited {time:?} for a dead lane");
        sleep(ms(30_000)).await;
        assert_eq!((near.stats().lanes(), far.stats().lanes()), (4, 4));
        carry(&mut near, &mut far, 1_000_000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lane_that_is_lost_in_mid_message_does_not_spin() {
    let cluster = capped(4, 0.0);
    let (mut near, mut far) = pipe(&cluster, Config::default().lanes(2)).await;
    sleep(ms(3000)).await;
    cluster.network().darken_port(client_ports(&cluster)[1]);
    carry(&mut near, &mut far, 1_000_000).await;
    let before = cluster.network().counts().clock_reads;
    sleep(ms(60_000)).await;
    let reads = cluster.network().counts().clock_reads - before;
    assert!(reads < 10_000, "{reads} looks at the clock");
    assert_eq!(near.stats().lanes(), 2);
}

#[tokio::test(start_paused = true)]
async fn lanes_that_cannot_join_leave_a_working_pipe() {
    let cluster = capped(2, 0.0);
    let server = cluster.endpoint_with(1, Config::default().max_connections(1));
    let mut listener = server.listen(cluster.any_port(1)).await.unwrap();
    let client = cluster.endpoint_with(2, Config::default().lanes(4));
    let mut near = client.connect(listener.local_addr()).await.unwrap();
    carry(&mut near, &mut listener.accept().await.unwrap(), 2_000_000).await;
    assert_eq!(near.stats().lanes(), 1);
    client.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn the_first_connection_takes_its_lanes_with_it() {
    let cluster = capped(3, 0.0);
    let (mut near, mut far) = pipe(&cluster, Config::default().lanes(3)).await;
    carry(&mut near, &mut far, 1_000_000).await;
    cluster.network().darken_port(client_ports(&cluster)[0]);
    fails(near.recv().await, ErrorKind::PeerLost, &["stopped answering"]);
    sleep(ms(10_000)).await;
    assert_eq!(client_ports(&cluster), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_keep_their_order_across_lanes_on_threads() {
    let (mut near, mut far) = pipe(&Cluster::udp(), Config::default().lanes(6)).await;
    let message = |number: u32| {
        Message::new().with_tensor("x", vec![number; (number as usize * 7919) % 200_000].into())
    };
    let sending = tokio::spawn(async move {
        for number in 0..300 {
            near.send(message(number)).await.unwrap();
        }
        near.close().await.unwrap();
    });
    for number in 0..300 {
        assert!(far.recv().await.unwrap() == Some(message(number)), "message {number}");
    }
    assert!(far.recv().await.unwrap().is_none());
    sending.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_lanes_proves_its_address_to_a_server_that_has_stopped_listening() {
    let cluster = Cluster::over(5, Link::new(1000.0, ms(20)));
    let mut listener = cluster.endpoint(1).listen(cluster.any_port(1)).await.unwrap();
    let address = listener.local_addr();
    let connect = async |host| {
        let client = cluster.endpoint_with(host, Config::default().lanes(64));
        client.connect(address).await.unwrap()
    };
    let (first, second) = tokio::join!(connect(2), connect(3));
    let _accepted = (listener.accept().await.unwrap(), listener.accept().await.unwrap());
    drop(listener);
    sleep(ms(500)).await;
    assert_eq!((first.stats().lanes(), second.stats().lanes()), (64, 64));
}
