//! Backpressure and bounded memory.

use tensorduct::Config;
use tokio::time::{Instant, timeout};

use crate::{
    Pair,
    common::{Cluster, ms},
    expect, flood, numbered,
};

#[tokio::test(start_paused = true)]
async fn paused_readers_hold_bounded_memory_and_slow_no_other_pipe() {
    const BUDGET: usize = 16 << 20;
    let budget = Config::default().memory_budget(BUDGET as u64);
    let mut pair = Pair::with(&Cluster::simulated(1, 0.0), budget, Config::default()).await;
    let (mut near, mut far) = pair.pipe().await;
    let mut transfer = async || {
        let (start, message) = (Instant::now(), numbered(0, 10_000_000));
        near.send(message.clone()).await.unwrap();
        expect(&mut far, &message).await;
        start.elapsed()
    };
    transfer().await;
    let alone = transfer().await;

    let (mut paused, mut held) = (Vec::new(), 0);
    for bytes in [0, 1000, 200_000, 1000, 200_000, 1000, 1000, 1000] {
        let (mut near, far) = pair.pipe().await;
        let count = flood(&mut near, &numbered(1, bytes)).await;
        held += (count - 1) * bytes;
        paused.push((near, far, count, bytes));
    }
    assert!((BUDGET / 4..BUDGET).contains(&held), "{held} bytes are held");
    assert!(transfer().await < alone.mul_f64(1.15));

    for (near, mut far, count, bytes) in paused {
        for _ in 0..count {
            expect(&mut far, &numbered(1, bytes)).await;
        }
        near.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn credit_comes_back_from_pipes_that_end_in_any_way() {
    let budget = Config::default().memory_budget(1 << 20);
    let mut pair = Pair::with(&Cluster::simulated(2, 0.01), budget, Config::default()).await;
    let message = numbered(0, 100_000);
    let mut counts = Vec::new();
    for round in 0..9 {
        let (mut near, far) = pair.pipe().await;
        counts.push(flood(&mut near, &message).await);
        match round % 3 {
            0 => near.abort("enough"),
            1 => far.abort("enough"),
            _ => drop(far),
        }
        tokio::time::sleep(ms(2000)).await;
    }
    assert!(counts[0] > 3 && counts.iter().all(|&count| count == counts[0]), "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_new_pipe_and_its_message_cost_no_extra_round_trip() {
    let mut pair = Pair::new(&Cluster::simulated(3, 0.0)).await;
    let (mut warm, mut far) = pair.pipe().await;
    warm.send(numbered(0, 5_000_000)).await.unwrap();
    far.recv().await.unwrap();
    warm.flush().await.unwrap();

    let start = Instant::now();
    let mut near = pair.client.connect(pair.listener.local_addr()).await.unwrap();
    near.send(numbered(1, 100_000)).await.unwrap();
    expect(&mut pair.listener.accept().await.unwrap(), &numbered(1, 100_000)).await;
    assert!(start.elapsed() < ms(20), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn pipes_past_the_limit_wait_for_a_place() {
    let few = Config::default().max_pipes(3);
    let mut pair = Pair::with(&Cluster::simulated(4, 0.0), few, Config::default()).await;
    let mut open = vec![pair.pipe().await, pair.pipe().await, pair.pipe().await];
    for _ in 0..20 {
        assert!(timeout(ms(1000), pair.pipe()).await.is_err());
        open.remove(0);
        open.push(timeout(ms(1000), pair.pipe()).await.unwrap());
    }
}
