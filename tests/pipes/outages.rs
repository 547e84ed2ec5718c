//! Outages, killed peers and moved ports.

use std::{cell::Cell, time::Duration};

use tensorduct::{Config, Congestion, ErrorKind, Pipe, RecvHalf, SendHalf, sim::Link};
use tokio::time::{Instant, sleep};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

const CONTROLLERS: [Congestion; 2] = [Congestion::Model, Congestion::Cubic];

async fn pipe_over(cluster: &Cluster, congestion: Congestion) -> (Pipe, Pipe) {
    let config = || Config::default().congestion(congestion);
    Pair::with(cluster, config(), config()).await.pipe().await
}

/// Sends messages for ever, and counts those that arrive.
async fn stream(mut send: SendHalf, mut recv: RecvHalf, count: &Cell<u32>) {
    let message = numbered(0, 20_000);
    let sending = async {
        loop {
            send.send(message.clone()).await.unwrap();
        }
    };
    let receiving = async {
        loop {
            recv.recv().await.unwrap().unwrap();
            count.set(count.get() + 1);
        }
    };
    tokio::join!(sending, receiving);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_is_busy_both_ways_outlives_an_outage_and_flows_soon_after() {
    for congestion in CONTROLLERS {
        for (mbit, round_trip, outage) in
            [(10, 2, 15), (50, 2, 10), (20, 1, 12), (10, 300, 15), (20, 50, 3)]
        {
            let cluster = Cluster::over(1, Link::new(mbit.into(), ms(round_trip)));
            let (near, far) = pipe_over(&cluster, congestion).await;
            let ((near_send, near_recv), (far_send, far_recv)) = (near.split(), far.split());
            let counts = [Cell::new(0), Cell::new(0)];
            let watch = async {
                sleep(ms(2000)).await;
                cluster.set_dark(1, true);
                sleep(Duration::from_secs(outage)).await;
                cluster.set_dark(1, false);
                let before = counts.clone();
                sleep(ms(4000)).await;
                for (count, before) in counts.iter().zip(before) {
                    let new = count.get() - before.get();
                    assert!(new >= 10, "{new} came with {congestion:?} at {mbit}, {round_trip} ms");
                }
            };
            tokio::select! {
                () = stream(near_send, far_recv, &counts[0]) => {}
                () = stream(far_send, near_recv, &counts[1]) => {}
                () = watch => {}
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_outlives_an_outage_whenever_it_starts() {
    for phase in (0..2000).step_by(250) {
        let cluster = Cluster::over(2, Link::new(10.0, ms(300)));
        let (mut near, mut far) = pipe_over(&cluster, Congestion::Model).await;
        sleep(ms(5000 + phase)).await;
        cluster.set_dark(1, true);
        sleep(ms(15_000)).await;
        cluster.set_dark(1, false);
        let start = Instant::now();
        near.send(numbered(0, 20_000)).await.unwrap();
        expect(&mut far, &numbered(0, 20_000)).await;
        assert!(start.elapsed() < ms(2000), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_with_more_queued_than_can_leave_is_heard_at_once() {
    for congestion in CONTROLLERS {
        for seed in 0..4 {
            let link = Link { loss: 0.01 * seed as f64, ..Link::new(40.0, ms(20)) };
            let config = || Config::default().congestion(congestion);
            let mut pair = Pair::with(&Cluster::over(seed, link), config(), config()).await;
            let (mut near, mut far) = pair.pipe().await;
            near.send(numbered(0, 60_000_000)).await.unwrap();
            let start = Instant::now();
            let ((), received) = tokio::join!(pair.client.shutdown(), far.recv());
            fails(received, ErrorKind::Closed, &["shut down"]);
            assert!(start.elapsed() < ms(5100), "{:?}", start.elapsed());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn either_end_knows_within_five_seconds_that_the_other_was_killed() {
    for (killed, busy, lanes, round_trip) in
        [(1, false, 1, 2), (2, false, 1, 300), (1, true, 4, 300), (2, true, 4, 20)]
    {
        let cluster = Cluster::over(3, Link::new(20.0, ms(round_trip)));
        let patient = || Config::default().liveness_timeout(ms(600_000));
        let (near, far) =
            Pair::with(&cluster, patient(), patient().lanes(lanes)).await.pipe().await;
        let (mut survivor, _victim) = if killed == 1 { (near, far) } else { (far, near) };
        if busy {
            survivor.send(numbered(0, 30_000_000)).await.unwrap();
        }
        sleep(ms(3000)).await;
        cluster.network().kill(cluster.ip(killed));
        let start = Instant::now();
        fails(survivor.recv().await, ErrorKind::PeerLost, &["process has ended"]);
        assert!(start.elapsed() < ms(5000), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_nat_that_moves_a_client_ends_nothing_whether_it_is_idle_or_being_sent_to() {
    let cluster = Cluster::over(4, Link { loss: 0.02, ..Link::new(20.0, ms(100)) });
    let patient = Config::default().liveness_timeout(ms(600_000));
    let (mut near, mut far) = Pair::with(&cluster, Config::default(), patient).await.pipe().await;
    for number in 0..40 {
        let message = numbered(number, if number % 2 == 0 { 8 } else { 3_000_000 });
        far.send(message.clone()).await.unwrap();
        sleep(ms(100 * u64::from(number))).await;
        cluster.network().rebind(far.peer().addr());
        sleep(ms(6000)).await;
        expect(&mut near, &message).await;
    }
}

#[tokio::test(start_paused = true)]
async fn false_reports_of_a_closed_port_end_nothing() {
    let cluster = Cluster::simulated(5, 0.0);
    let (mut near, mut far) = Pair::new(&cluster).await.pipe().await;
    let report = || cluster.network().report_closed(far.peer().addr(), near.peer().addr());
    // Any number while the peer answers, and then one in an outage.
    for _ in 0..200 {
        report();
        sleep(ms(100)).await;
    }
    cluster.set_dark(1, true);
    sleep(ms(6000)).await;
    report();
    sleep(ms(6000)).await;
    cluster.set_dark(1, false);
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
}
