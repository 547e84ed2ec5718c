//! Pipes over real sockets and over the simulated network.
#![cfg(feature = "sim")]

#[path = "../common/mod.rs"]
pub mod common;

#[path = "../common/authority.rs"]
pub mod authority;
mod budget;
mod cancel;
mod connecting;
mod credit;
mod crowds;
mod delivery;
mod endings;
mod foreign_code;
mod identity;
mod idle;
mod obstacles;
mod outages;
mod posted;
mod renewal;
mod runtimes;
#[cfg(target_os = "linux")]
mod same_host;
#[cfg(target_os = "linux")]
mod sockets;
mod tcp;

use common::{Cluster, ms};
use tensorduct::{Config, Endpoint, Listener, Message, Pipe, Tensor};
use tokio::time::timeout;

/// A server on host 1 and a client on host 2.
struct Pair {
    server: Endpoint,
    client: Endpoint,
    listener: Listener,
}

impl Pair {
    async fn new(cluster: &Cluster) -> Self {
        Self::with(cluster, Config::default(), Config::default()).await
    }

    async fn with(cluster: &Cluster, server: Config, client: Config) -> Self {
        let (server, client) = (cluster.endpoint_with(1, server), cluster.endpoint_with(2, client));
        Self { listener: server.listen(cluster.any_port(1)).await.unwrap(), server, client }
    }

    /// The client's end of a new pipe, and the server's.
    async fn pipe(&mut self) -> (Pipe, Pipe) {
        let near = self.client.connect(self.listener.local_addr()).await.unwrap();
        (near, self.listener.accept().await.unwrap())
    }
}

/// A message of about `bytes` whose contents follow from `number`.
fn numbered(number: u32, bytes: usize) -> Message {
    let words: Vec<u32> =
        (0..bytes as u32 / 4).map(|index| index ^ number.rotate_left(20)).collect();
    Message::new().with_metadata(number.to_string()).with_tensor("x", Tensor::from(words))
}

/// Asserts that the next message is `expected`, without printing megabytes if it is not.
async fn expect(pipe: &mut Pipe, expected: &Message) {
    let message = pipe.recv().await.unwrap().expect("a message, not the end");
    assert!(
        message == *expected,
        "got {:?}, not {:?}",
        message.descriptor(),
        expected.descriptor()
    );
}

/// Sends until a send has waited for a minute, and returns how many went.
async fn flood(pipe: &mut Pipe, message: &Message) -> usize {
    let mut count = 0;
    while let Ok(sent) = timeout(ms(60_000), pipe.send(message.clone())).await {
        sent.unwrap();
        count += 1;
    }
    count
}
