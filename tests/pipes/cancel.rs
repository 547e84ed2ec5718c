//! Every future is safe to drop.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::{Config, DType, TensorMut};
use tokio::time::{sleep, timeout};
use tokio_test::{assert_pending, assert_ready_ok, task};

use crate::{
    Pair,
    common::{Cluster, ms},
    expect, numbered,
};

/// With no budget, every message over 32 KiB waits for its reader.
async fn tight(seed: u64) -> Pair {
    let none = Config::default().memory_budget(0);
    Pair::with(&Cluster::simulated(seed, 0.02), none, Config::default()).await
}

#[tokio::test(start_paused = true)]
async fn a_send_that_is_dropped_while_pending_sends_nothing() {
    let (mut near, mut far) = tight(1).await.pipe().await;
    assert_ready_ok!(task::spawn(near.send(numbered(0, 200_000))).poll());
    let mut blocked = task::spawn(near.send(numbered(1, 8)));
    assert_pending!(blocked.poll());
    expect(&mut far, &numbered(0, 200_000)).await;
    assert!(blocked.is_woken());
    drop(blocked);

    near.send(numbered(2, 8)).await.unwrap();
    expect(&mut far, &numbered(2, 8)).await;
}

#[tokio::test(start_paused = true)]
async fn sends_dropped_at_random_and_receives_under_a_timeout_lose_nothing() {
    for seed in 0..4 {
        let (mut near, mut far) = tight(seed).await.pipe().await;
        let mut rng = SmallRng::seed_from_u64(seed);
        let size = |number: u32| [16, 20_000, 150_000][number as usize % 3];
        let sending = async {
            let mut committed = Vec::new();
            for number in 0..150 {
                let send = near.send(numbered(number, size(number)));
                if let Ok(sent) = timeout(ms(rng.random_range(0..40)), send).await {
                    committed.push(sent.map(|()| number).unwrap());
                }
            }
            near.close().await.unwrap();
            committed
        };
        let receiving = async {
            let mut got = Vec::new();
            loop {
                match timeout(ms(1), far.recv()).await.map(Result::unwrap) {
                    Ok(Some(message)) => got.push(message),
                    Ok(None) => return got,
                    Err(_) => {}
                }
            }
        };
        let (committed, got) = tokio::join!(sending, receiving);
        assert!((20..150).contains(&committed.len()), "{} were committed", committed.len());
        assert!(got.into_iter().eq(committed.into_iter().map(|n| numbered(n, size(n)))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_accept_leaves_the_message_in_its_buffer_for_the_next_receive() {
    let (mut near, mut far) = tight(2).await.pipe().await;
    near.send(numbered(0, 400_000)).await.unwrap();
    drop(far.recv_offer().await.unwrap());
    let mut buffer = TensorMut::zeros(DType::U32, &[100_000]).unwrap();
    let address = buffer.as_bytes_mut().unwrap().as_ptr();
    let mut accept =
        task::spawn(far.recv_offer().await.unwrap().unwrap().accept_into(vec![buffer]));
    assert_pending!(accept.poll());
    sleep(ms(30)).await;
    assert_pending!(accept.poll());
    drop(accept);

    let message = far.recv().await.unwrap().unwrap();
    assert!(message == numbered(0, 400_000));
    assert_eq!(message.tensor("x").unwrap().as_bytes().unwrap().as_ptr(), address);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_close_still_finishes_the_pipe() {
    let (mut near, mut far) = tight(3).await.pipe().await;
    near.send(numbered(0, 400_000)).await.unwrap();
    assert_pending!(task::spawn(near.close()).poll());
    expect(&mut far, &numbered(0, 400_000)).await;
    assert!(far.recv().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn dropped_accepts_and_connects_lose_no_pipe() {
    let mut pair = tight(4).await;
    let address = pair.listener.local_addr();
    assert_pending!(task::spawn(pair.listener.accept()).poll());
    assert_pending!(task::spawn(pair.client.connect(address)).poll());
    let (mut near, mut far) = pair.pipe().await;
    near.send(numbered(0, 8)).await.unwrap();
    expect(&mut far, &numbered(0, 8)).await;
}
