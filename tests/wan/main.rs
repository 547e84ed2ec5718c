//! Congestion control, lanes and lossy encodings, mostly on the simulated network.
#![cfg(feature = "sim")]

#[path = "../common/mod.rs"]
pub mod common;

mod congestion;
mod encodings;
mod lane_search;
mod lanes;

use std::time::Duration;

use common::{Cluster, fails, ms};
use tensorduct::{Config, Encoding, ErrorKind, Message, Pipe, Tensor, sim::Link};
use tokio::time::sleep;

/// A client's end of a pipe on host 2, and the server's on host 1.
async fn pipe(cluster: &Cluster, client: Config) -> (Pipe, Pipe) {
    let mut listener = cluster.endpoint(1).listen(cluster.any_port(1)).await.unwrap();
    let near = cluster.endpoint_with(2, client).connect(listener.local_addr()).await.unwrap();
    (near, listener.accept().await.unwrap())
}

/// Sends `bytes` that differ from word to word, and checks them. Returns the time that they took.
async fn carry(from: &mut Pipe, to: &mut Pipe, bytes: u32) -> Duration {
    let message = Message::new().with_tensor("x", Vec::from_iter(0..bytes / 4).into());
    let start = tokio::time::Instant::now();
    from.send(message.clone()).await.unwrap();
    assert!(to.recv().await.unwrap() == Some(message), "the message has changed");
    start.elapsed()
}

/// `bytes` in `time`, as a share of `mbit`. Only the simulated clock gives a time that is fixed.
fn share(bytes: u32, time: Duration, mbit: f64) -> f64 {
    f64::from(bytes) * 8e-6 / time.as_secs_f64() / mbit
}
