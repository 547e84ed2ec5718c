//! Lanes that find their own number.

use tensorduct::{SendHalf, Stats};
use tokio::task::JoinSet;

use super::*;

fn capped(flow_mbit: f64, mbit: f64, round_trip: u64) -> Link {
    Link { flow_mbit: Some(flow_mbit), ..Link::new(mbit, ms(round_trip)) }
}

/// Sends without pause on a new session, until this is dropped.
struct Flow {
    /// An idle pipe's two ends, for their statistics.
    ends: (Pipe, Pipe),
    _tasks: JoinSet<()>,
}

impl Flow {
    async fn start(cluster: &Cluster, client: Config) -> Self {
        let mut listener = cluster.endpoint(1).listen(cluster.any_port(1)).await.unwrap();
        let client = cluster.endpoint_with(2, client);
        let mut open = async || {
            (client.connect(listener.local_addr()).await.unwrap(), listener.accept().await.unwrap())
        };
        let (ends, (near, mut far)) = (open().await, open().await);
        let mut tasks = JoinSet::new();
        tasks.spawn(flood(near.split().0));
        tasks.spawn(async move { while far.recv().await.unwrap().is_some() {} });
        Self { ends, _tasks: tasks }
    }

    fn stats(&self) -> Stats {
        self.ends.1.stats()
    }

    /// What arrives in the next ten seconds.
    async fn mbit(&self) -> f64 {
        let before = self.stats().bytes_received();
        sleep(ms(10_000)).await;
        (self.stats().bytes_received() - before) as f64 * 8e-7
    }
}

async fn flood(mut half: SendHalf) {
    let message = Message::new().with_tensor("x", vec![0_u8; 1 << 20].into());
    while half.send(message.clone()).await.is_ok() {}
}

#[tokio::test(start_paused = true)]
async fn lanes_open_by_themselves_under_any_cap_and_in_either_direction() {
    for (seed, link) in [capped(10.0, 80.0, 40), capped(4.0, 50.0, 5), capped(3.0, 20.0, 150)]
        .into_iter()
        .enumerate()
    {
        let cap = link.flow_mbit.unwrap();
        let (mut near, mut far) = pipe(&Cluster::over(seed as u64, link), Config::default()).await;
        let (from, to) = if seed % 2 == 0 { (&mut near, &mut far) } else { (&mut far, &mut near) };
        let bytes = (cap * link.round_trip.as_secs_f64().max(0.04) * 8e6) as u32;
        for _ in 0..6 {
            carry(from, to, bytes).await;
        }
        let gain = share(2 * bytes, carry(from, to, 2 * bytes).await, cap);
        assert!(gain > 4.0, "{gain} times the cap on {link:?}, with {:?}", from.stats());
    }
}

#[tokio::test(start_paused = true)]
async fn a_flow_gains_nothing_on_others_that_share_a_full_link() {
    for rivals in [1, 5] {
        let cluster = Cluster::over(rivals, Link::new(12.0, ms(30)));
        let mut others = Vec::new();
        for _ in 0..rivals {
            others.push(Flow::start(&cluster, Config::default().lanes(1)).await);
        }
        let flow = Flow::start(&cluster, Config::default()).await;
        let mut with_lanes = 0;
        for _ in 0..400 {
            sleep(ms(100)).await;
            with_lanes += u32::from(flow.stats().lanes() > 1);
        }
        assert!(with_lanes < 80, "beside {rivals}, it had lanes at {with_lanes} of 400 looks");
    }
}

#[tokio::test(start_paused = true)]
async fn lanes_give_way_when_the_link_is_the_limit_after_all() {
    let cluster = Cluster::over(1, capped(2.0, 16.0, 30));
    let flow = Flow::start(&cluster, Config::default()).await;
    sleep(ms(10_000)).await;
    assert!(flow.stats().lanes() >= 6, "{:?}", flow.stats());

    cluster.network().set_link(Link::new(8.0, ms(30)));
    let rival = Flow::start(&cluster, Config::default().lanes(1)).await;
    sleep(ms(30_000)).await;
    let (ours, theirs) = tokio::join!(flow.mbit(), rival.mbit());
    assert!(ours.min(theirs) > 2.0, "{ours} beside {theirs}, with {:?}", flow.stats());
}

#[tokio::test(start_paused = true)]
async fn idle_lanes_close_and_come_back_with_the_next_transfer() {
    let cluster = Cluster::over(2, capped(5.0, 40.0, 20));
    let (mut near, mut far) = pipe(&cluster, Config::default()).await;
    for _ in 0..2 {
        carry(&mut near, &mut far, 16_000_000).await;
        assert!(near.stats().lanes() >= 4, "{:?}", near.stats());
        sleep(ms(90_000)).await;
        assert_eq!((near.stats().lanes(), far.stats().lanes()), (1, 1));
        assert_eq!(cluster.network().sockets().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_search_rests_between_transfers() {
    for bytes in (1..8).map(|step| 1_500_000 + step * 500_000) {
        let cluster = Cluster::over(6, capped(5.0, 400.0, 20));
        let (mut near, mut far) = pipe(&cluster, Config::default()).await;
        carry(&mut far, &mut near, bytes).await;
        sleep(ms(150)).await;
        let lanes = near.stats().lanes();
        for _ in 0..50 {
            sleep(ms(100)).await;
            assert_eq!(near.stats().lanes(), lanes, "after {bytes} bytes");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fixed_number_or_a_range_of_ports_stops_the_search() {
    for (config, lanes) in [
        (Config::default().lanes(1), 1),
        (Config::default().lanes(2), 2),
        (Config::default().ports(4000..=4063), 1),
    ] {
        let (mut near, mut far) = pipe(&Cluster::over(3, capped(5.0, 40.0, 20)), config).await;
        carry(&mut near, &mut far, 4_000_000).await;
        assert_eq!(near.stats().lanes(), lanes);
    }
}

#[tokio::test(start_paused = true)]
async fn lanes_that_nobody_asked_for_keep_no_client_out() {
    let cluster = Cluster::over(4, capped(5.0, 40.0, 20));
    let server = cluster.endpoint_with(1, Config::default().max_connections(2));
    let mut listener = server.listen(cluster.any_port(1)).await.unwrap();
    let mut near = cluster.endpoint(2).connect(listener.local_addr()).await.unwrap();
    let mut far = listener.accept().await.unwrap();
    carry(&mut near, &mut far, 6_000_000).await;
    assert!(near.stats().lanes() > 1);
    cluster.endpoint(3).ping(listener.local_addr()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_stopped_listening_takes_lanes_and_no_new_client() {
    let cluster = Cluster::over(5, capped(5.0, 40.0, 20));
    let (mut near, mut far) = pipe(&cluster, Config::default()).await;
    carry(&mut near, &mut far, 6_000_000).await;
    assert!(near.stats().lanes() > 1);
    fails(
        cluster.endpoint(3).ping(near.peer().addr()).await,
        ErrorKind::Unreachable,
        &["no answer"],
    );
}

#[tokio::test(start_paused = true)]
async fn lanes_that_are_tried_and_closed_on_a_lossy_link_lose_nothing() {
    for seed in 0..4 {
        let link = Link { loss: 0.03, reorder: 0.03, ..capped(10.0, 25.0, 20) };
        let cluster = Cluster::over(seed, link);
        let (mut near, mut far) = pipe(&cluster, Config::default()).await;
        let echoes = async {
            for _ in 0..20 {
                carry(&mut near, &mut far, 1_000_000).await;
                carry(&mut far, &mut near, 1_000_000).await;
            }
        };
        let mut sockets = Vec::new();
        let watch = async {
            loop {
                sleep(ms(50)).await;
                sockets.push(cluster.network().sockets().len());
            }
        };
        tokio::select! { () = echoes => {}, () = watch => {} }
        assert!(!sockets.is_sorted(), "seed {seed} closed no lane: {sockets:?}");
    }
}
