//! One port with many connections.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{common::Cluster, numbered};

const CLIENTS: usize = 256;

#[tokio::test]
async fn a_port_reads_for_all_of_its_connections_each_time_that_its_turn_comes() {
    let cluster = Cluster::udp();
    let server = cluster.endpoint(1);
    let mut listener = server.listen(cluster.any_port(1)).await.unwrap();
    let received = Arc::new(AtomicUsize::new(0));
    let mut pipes = Vec::new();
    for _ in 0..CLIENTS {
        pipes.push(cluster.endpoint(2).connect(listener.local_addr()).await.unwrap());
        let (mut far, received) = (listener.accept().await.unwrap(), received.clone());
        tokio::spawn(async move {
            while let Ok(Some(_)) = far.recv().await {
                received.fetch_add(1, Relaxed);
            }
        });
    }

    // A task that yields runs once in each pass through the runtime's queue, as the port's reader does.
    let most_in_one_pass = tokio::spawn(async move {
        for pipe in &mut pipes {
            tokio::task::unconstrained(pipe.send(numbered(0, 8))).await.unwrap();
        }
        let (mut most, mut total) = (0, 0);
        while total < CLIENTS {
            tokio::task::yield_now().await;
            let count = received.swap(0, Relaxed);
            (most, total) = (count.max(most), total + count);
        }
        most
    });
    // Up to 64 connections have sockets of their own, and one batch of the port's has 32 datagrams.
    let most = most_in_one_pass.await.unwrap();
    assert!(most > 64 + 32, "{most}");
}
