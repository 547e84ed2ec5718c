//! Calls and reconnects leave nothing behind. Alone in its process, since it counts every byte.
#![cfg(all(feature = "rpc", feature = "sim"))]

#[path = "common/mod.rs"]
pub mod common;

use std::alloc::System;

use common::{Cluster, ms};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tensorduct::rpc::{Client, Method, Router};
use tokio::time::{sleep, timeout};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(Serialize, Deserialize)]
struct Work {
    slow: bool,
}

impl Method for Work {
    const NAME: &str = "work";
    type Reply = ();
    type Error = ();
}

#[tokio::test(start_paused = true)]
async fn memory_is_flat_over_200_000_calls_and_1_000_reconnects() {
    let cluster = Cluster::simulated(1, 0.0);
    let router = Router::new(()).method(|_, work: Work| async move {
        sleep(ms(if work.slow { 10_000 } else { 0 })).await;
        Ok(())
    });
    let server = router.serve(&cluster.endpoint(1), "10.0.0.1:1").await.unwrap();
    let client = Client::new(&cluster.endpoint(2), server.local_addr()).unwrap();
    let call = async |n: u32| match n % 10 {
        0 => assert!(client.with_timeout(ms(300)).call(Work { slow: true }).await.is_err()),
        1 => assert!(timeout(ms(300), client.call(Work { slow: true })).await.is_err()),
        _ => client.call(Work { slow: false }).await.unwrap(),
    };
    let mut levels = Vec::new();
    for _ in 0..10 {
        for _ in 0..100 {
            join_all((0..200).map(call)).await;
            let passing = Client::new(&cluster.endpoint(3), server.local_addr()).unwrap();
            passing.call(Work { slow: false }).await.unwrap();
        }
        sleep(ms(5000)).await;
        let heap = HEAP.stats();
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        levels.push((heap.bytes_allocated - heap.bytes_deallocated, tasks));
    }
    let (warm, last) = (levels[1], levels[9]);
    // Under two bytes for each call.
    assert!(last.0 < warm.0 + 300_000 && last.1 == warm.1, "{levels:?}");
}
