//! How well a group uses its members' links, by the simulated clock.

use std::time::Duration;

use super::*;

/// A group of sites with these rates in Mbit/s, and 40 ms between any two.
async fn sites(rates: &[f64]) -> (Cluster, Vec<Group>) {
    let cluster = Cluster::over(1, Link::new(1.0, ms(40)));
    (1..).zip(rates).for_each(|(host, &mbit)| cluster.network().set_site(cluster.ip(host), mbit));
    let groups = fixed(&cluster, rates.len() as u32).await;
    (cluster, groups)
}

/// How long the third of three rounds takes.
async fn time_of(groups: &[Group], round: impl AsyncFn(&Group, u32)) -> Duration {
    let mut start = Instant::now();
    for _ in 0..3 {
        on_all(groups, async |group, _| group.barrier().await.unwrap()).await;
        start = Instant::now();
        on_all(groups, &round).await;
    }
    start.elapsed()
}

/// The time that 4 MB take at `mbit`, with the packets' headers.
fn once_at(mbit: f64) -> Duration {
    Duration::from_secs_f64(32.0 * 1.05 / mbit)
}

async fn sum_4_mb(group: &Group, _: u32) {
    checked_sum(group, 1_000_000).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_all_reduce_fills_the_links_and_spares_their_queues() {
    let (cluster, groups) = sites(&[40.0; 4]).await;
    let time = time_of(&groups, sum_4_mb).await;
    let counts = cluster.network().counts();
    assert!(time < once_at(40.0).mul_f64(1.5 * 1.3), "{time:?}");
    assert!(counts.overflowed * 33 < counts.offered, "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_slow_site_comes_to_own_nothing() {
    let (_cluster, groups) = sites(&[80.0, 20.0, 80.0, 80.0]).await;
    // With an even share it would carry the tensor one and a half times.
    let time = time_of(&groups, sum_4_mb).await;
    assert!(time < once_at(20.0).mul_f64(1.45), "{time:?}");
}

#[tokio::test(start_paused = true)]
async fn the_root_of_a_broadcast_sends_one_copy() {
    let (_cluster, groups) = sites(&[40.0; 4]).await;
    let broadcast = async |group: &Group, _| {
        group.broadcast(&mut tensor(vec![0_u32; 1_000_000]), 1).await.unwrap();
    };
    let time = time_of(&groups, broadcast).await;
    assert!(time < once_at(40.0).mul_f64(2.0), "{time:?}");
}

#[tokio::test(start_paused = true)]
async fn a_small_all_reduce_takes_half_a_round_trip() {
    let (_cluster, groups) = sites(&[40.0; 4]).await;
    let time =
        time_of(&groups, async |group, _| drop(checked_sum(group, 256).await.unwrap())).await;
    assert!(time < ms(25), "{time:?}");
}
