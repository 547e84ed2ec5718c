//! One memory budget for all connections of an endpoint.

use futures::future::join_all;
use tensorduct::{Config, Endpoint, ErrorKind, Listener, Message, Pipe, sim::Link};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    common::{Cluster, fails, ms},
    expect, flood, numbered,
};

const MIB: usize = 1 << 20;

struct Server {
    cluster: Cluster,
    listener: Listener,
    next_host: u8,
}

impl Server {
    async fn new(budget: usize) -> Self {
        let cluster = Cluster::over(1, Link::new(1000.0, ms(20)));
        let endpoint =
            cluster.endpoint_with(1, Config::default().endpoint_memory_budget(budget as u64));
        let listener = endpoint.listen(cluster.any_port(1)).await.unwrap();
        Self { cluster, listener, next_host: 2 }
    }

    fn client(&mut self) -> Endpoint {
        self.next_host += 1;
        self.cluster.endpoint(self.next_host)
    }

    async fn pipe_from(&mut self, client: &Endpoint) -> (Pipe, Pipe) {
        let near = client.connect(self.listener.local_addr()).await.unwrap();
        (near, self.listener.accept().await.unwrap())
    }

    /// A pipe on a connection of its own.
    async fn pipe(&mut self) -> (Pipe, Pipe) {
        let client = self.client();
        self.pipe_from(&client).await
    }
}

/// The seconds that a run of 100 messages of 200 KB takes.
async fn time_a_run((mut near, mut far): (Pipe, Pipe)) -> f64 {
    let (start, message) = (Instant::now(), numbered(0, 200_000));
    let sending = async {
        for _ in 0..100 {
            near.send(message.clone()).await.unwrap();
        }
    };
    let receiving = async {
        for _ in 0..100 {
            expect(&mut far, &message).await;
        }
    };
    tokio::join!(sending, receiving);
    start.elapsed().as_secs_f64()
}

#[tokio::test(start_paused = true)]
async fn unread_floods_stay_within_the_budget_lose_nothing_and_leave_another_client_served() {
    for at_once in [false, true] {
        let (mut server, message) = (Server::new(32 * MIB).await, numbered(7, 20_000));
        let (mut pipes, mut counts) = (Vec::new(), Vec::new());
        for _ in 0..32 {
            let (mut near, far) = server.pipe().await;
            if !at_once {
                counts.push(flood(&mut near, &message).await);
            }
            pipes.push((near, far));
        }
        if at_once {
            counts = join_all(pipes.iter_mut().map(|(near, _)| flood(near, &message))).await;
        }
        // Each alone would be let send over 4 MiB.
        let held = counts.iter().sum::<usize>() * 20_000;
        assert!((4 * MIB..32 * MIB).contains(&held), "{held} bytes are held");

        let (mut near, mut far) = server.pipe().await;
        for bytes in [8, 100_000, 40 * MIB] {
            near.send(numbered(1, bytes)).await.unwrap();
            expect(&mut far, &numbered(1, bytes)).await;
        }
        for ((near, mut far), count) in pipes.into_iter().zip(counts) {
            for _ in 0..count {
                expect(&mut far, &message).await;
            }
            near.close().await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn idle_connections_give_up_their_share_to_a_busy_one() {
    let mut server = Server::new(64 * MIB).await;
    let alone = time_a_run(server.pipe().await).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        // Each has been busy, and so has wanted much.
        let (mut near, mut far) = server.pipe().await;
        near.send(numbered(0, 300_000)).await.unwrap();
        far.recv().await.unwrap();
        idle.push((near, far));
    }
    sleep(ms(20_000)).await;
    let crowded = time_a_run(server.pipe().await).await;
    assert!(crowded < alone * 1.15, "{crowded} s among idle ones, and {alone} s alone");
}

#[tokio::test(start_paused = true)]
async fn two_ends_that_both_send_before_they_read_get_the_credit_that_is_free() {
    let mut server = Server::new(256 * MIB).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(server.pipe().await);
    }
    // A message is larger than the share that a connection starts with.
    let (mut near, mut far) = server.pipe().await;
    for number in 0..3 {
        timeout(ms(1000), near.send(numbered(number, MIB))).await.unwrap().unwrap();
    }
    expect(&mut far, &numbered(0, MIB)).await;
}

#[tokio::test(start_paused = true)]
async fn what_clients_leave_unread_when_they_go_still_counts() {
    let (mut server, message) = (Server::new(16 * MIB).await, numbered(0, 100_000));
    let (mut left, mut held) = (Vec::new(), 0);
    for _ in 0..40 {
        let client = server.client();
        let (mut near, far) = server.pipe_from(&client).await;
        held += (flood(&mut near, &message).await - 1) * 100_000;
        client.shutdown().await;
        left.push(far);
    }
    assert!((8 * MIB..16 * MIB).contains(&held), "{held} bytes are held");

    let (mut near, _far) = server.pipe().await;
    drop(left);
    assert!(flood(&mut near, &message).await > 20, "the memory was not lent again");
}

#[tokio::test(start_paused = true)]
async fn a_connection_whose_descriptors_spend_the_budget_is_told_so_and_others_go_on() {
    let mut server = Server::new(0).await;
    let (greedy, mut pipes) = (server.client(), Vec::new());
    let large = Message::new().with_metadata(vec![0; MIB]);
    for _ in 0..70 {
        let (mut near, far) = server.pipe_from(&greedy).await;
        near.send(large.clone()).await.unwrap();
        sleep(ms(200)).await;
        pipes.push((near, far));
    }
    fails(pipes[69].0.flush().await, ErrorKind::Overloaded, &["endpoint_memory_budget"]);
    let (mut near, mut far) = server.pipe().await;
    near.send(large.clone()).await.unwrap();
    expect(&mut far, &large).await;
    expect(&mut pipes[0].1, &large).await;
}

#[cfg(target_os = "linux")]
#[tokio::test(start_paused = true)]
async fn a_message_larger_than_the_hosts_memory_is_refused_and_the_pipe_goes_on() {
    // With the larger budget it leaves on credit, and with the smaller it asks.
    for budget in [256 << 20, 1 << 50] {
        let limits = tensorduct::Limits::default().message_bytes(u64::MAX);
        let any_size = Config::default().limits(limits).memory_budget(budget);
        let mut pair =
            crate::Pair::with(&Cluster::simulated(1, 0.0), any_size, Config::default()).await;
        let (mut near, mut far) = pair.pipe().await;
        near.send(numbered(0, 8)).await.unwrap();
        // 16 TiB, of which each GiB is the same untouched one. The system would map each of them.
        let gibibyte = tensorduct::Tensor::zeros(tensorduct::DType::U8, &[1 << 30]).unwrap();
        near.send((0..1 << 14).map(|_| ("", gibibyte.clone())).collect()).await.unwrap();
        sleep(ms(300)).await;
        expect(&mut far, &numbered(0, 8)).await;
        fails(far.recv().await, ErrorKind::OutOfMemory, &["17592186044416 bytes", "refused"]);
        fails(near.flush().await, ErrorKind::OutOfMemory, &["17592186044416 bytes", "refused"]);
        near.send(numbered(1, 8)).await.unwrap();
        expect(&mut far, &numbered(1, 8)).await;
    }
}
