//! The receiver queue: on loopback, or on a simulated network where time must pass.

#![cfg(feature = "sim")]

use std::{net::Ipv4Addr, time::Duration};

use futures::future::join_all;
use tensorduct::{
    ClusterKey, Config, Credentials, Endpoint, Error, ErrorKind, Message, Result, Tensor,
    queue::{Event, Receiver, Sender},
    sim::{Link, Network},
};
use tokio::time::{Instant, timeout};

const SECOND: Duration = Duration::from_secs(1);
const LIVENESS: Duration = Duration::from_secs(20);

/// Makes receivers, on host 0, and their senders.
struct Job {
    credentials: Credentials,
    network: Option<Network>,
}

impl Job {
    fn loopback() -> Self {
        Self { credentials: Credentials::from_key(ClusterKey::generate().unwrap()), network: None }
    }

    fn simulated() -> Self {
        let network = Network::new(1, Link::new(200.0, SECOND / 50));
        Self { network: Some(network), ..Self::loopback() }
    }

    fn ip(&self, host: u8) -> Ipv4Addr {
        if self.network.is_some() { Ipv4Addr::new(10, 0, 0, host + 1) } else { Ipv4Addr::LOCALHOST }
    }

    fn endpoint(&self, host: u8, config: Config) -> Endpoint {
        let config = match &self.network {
            Some(network) => {
                config.simulate(network.host(self.ip(host))).liveness_timeout(LIVENESS)
            }
            None => config,
        };
        Endpoint::with_config(self.credentials.clone(), config).unwrap()
    }

    async fn receiver(&self, senders: u32, config: Config) -> Receiver {
        let address = format!("{}:0", self.ip(0));
        Receiver::listen(&self.endpoint(0, config), address, senders).await.unwrap()
    }

    /// Claims `rank` from a new endpoint on `host`. The receiver has the id 0.
    async fn claim(&self, host: u8, rank: u32, receiver: &Receiver) -> Result<Sender> {
        let endpoint = self.endpoint(host, Config::default());
        Sender::connect(&endpoint, rank, [(0, receiver.local_addr())]).await
    }

    /// A sender for each rank, on the host after its rank.
    async fn senders(&self, ranks: impl IntoIterator<Item = u8>, to: &Receiver) -> Vec<Sender> {
        let claims = ranks.into_iter().map(|rank| self.claim(rank + 1, rank.into(), to));
        join_all(claims).await.into_iter().map(Result::unwrap).collect()
    }

    fn kill(&self, host: u8) {
        self.network.as_ref().unwrap().set_dark(self.ip(host), true);
    }
}

fn numbered(number: u32, bytes: usize) -> Message {
    let tensor = Tensor::from_vec(&[bytes], vec![number as u8; bytes]).unwrap();
    Message::new().with_metadata(number.to_le_bytes().to_vec()).with_tensor("x", tensor)
}

/// The arguments of `numbered`, once the message's bytes have been checked against them.
fn read(message: &Message) -> (u32, usize) {
    let number = u32::from_le_bytes(message.metadata()[..].try_into().unwrap());
    let bytes = message.tensor("x").unwrap().as_bytes().unwrap();
    assert!(bytes == vec![number as u8; bytes.len()], "message {number} is damaged");
    (number, bytes.len())
}

/// The sender, number and size of the next event, which must be a message.
async fn next(receiver: &mut Receiver) -> (u32, (u32, usize)) {
    match receiver.recv().await.unwrap() {
        Some(Event::Message { sender, message, .. }) => (sender, read(&message)),
        other => panic!("expected a message, not {other:?}"),
    }
}

async fn finished(receiver: &mut Receiver) -> u32 {
    match receiver.recv().await.unwrap() {
        Some(Event::Finished { sender, .. }) => sender,
        other => panic!("expected an end, not {other:?}"),
    }
}

#[track_caller]
fn fails<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let Err(error) = result else { panic!("succeeded, where {kind:?} was expected") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_mixed_messages_of_64_senders_arrive_once_and_in_order() {
    const COUNT: u32 = 2000;
    let size = |rank: u32, number: u32| match (rank * 31 + number) % COUNT {
        0 => 1_200_000,
        turn if turn % 200 == 0 => 70_000,
        turn => [0, 1, 64, 1500][turn as usize % 4],
    };
    let job = Job::loopback();
    let mut receiver = job.receiver(64, Config::default().queue_bytes(16 << 20)).await;
    let tasks = job.senders(0..64, &receiver).await.into_iter().map(|sender| {
        tokio::spawn(async move {
            for number in 0..COUNT {
                sender.send(0, numbered(number, size(sender.rank(), number))).await?;
            }
            sender.close().await
        })
    });
    let tasks: Vec<_> = tasks.collect();

    let (mut counts, mut ends) = ([0; 64], Vec::new());
    while let Some(event) = receiver.recv().await.unwrap() {
        match event {
            Event::Message { sender, message, .. } => {
                let count = &mut counts[sender as usize];
                assert_eq!(read(&message), (*count, size(sender, *count)));
                *count += 1;
            }
            Event::Finished { sender, .. } => ends.push((sender, counts[sender as usize])),
            other => panic!("unexpected {other:?}"),
        }
    }
    ends.sort();
    assert_eq!(ends, Vec::from_iter((0..64).map(|rank| (rank, COUNT))));
    for task in tasks {
        task.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_takes_only_its_turn_among_15_other_senders() {
    let job = Job::simulated();
    let mut receiver = job.receiver(16, Config::default().queue_bytes(16 << 20)).await;
    let mut senders = job.senders(0..16, &receiver).await;
    let flooder = senders.remove(0);
    let flood = async { while flooder.send(0, numbered(0, 1000)).await.is_ok() {} };
    let mut flood = std::pin::pin!(flood);
    timeout(SECOND, &mut flood).await.unwrap_err();
    for sender in &mut senders {
        for number in 0..10 {
            sender.send(0, numbered(number, 1000)).await.unwrap();
        }
        sender.finish();
    }
    timeout(SECOND, &mut flood).await.unwrap_err();

    let drain = async {
        let (mut counts, mut ended) = ([0; 16], 0);
        while ended < 15 {
            match receiver.recv().await.unwrap().unwrap() {
                Event::Message { sender, .. } => counts[sender as usize] += 1,
                _ => ended += 1,
            }
        }
        counts
    };
    let counts = tokio::select! {
        () = flood => panic!("the flood failed"),
        counts = drain => counts,
    };
    assert_eq!(counts[1..], [10; 15]);
    assert!((5..=20).contains(&counts[0]), "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn the_timeout_lists_the_senders_that_never_came_and_they_may_still_come() {
    let job = Job::simulated();
    let mut receiver = job.receiver(8, Config::default()).await;
    let _early = job.senders([0, 1, 3, 4, 6, 7], &receiver).await;
    fails(receiver.wait_for_senders(SECOND).await, ErrorKind::TimedOut, "missing: 2, 5");
    fails(receiver.recv().await, ErrorKind::TimedOut, "missing: 2, 5");

    let late = job.senders([2, 5], &receiver).await;
    late[1].send(0, numbered(7, 8)).await.unwrap();
    assert_eq!(next(&mut receiver).await, (5, (7, 8)));
}

#[tokio::test(start_paused = true)]
async fn a_live_rank_is_refused_but_a_quick_restart_is_admitted() {
    let job = Job::simulated();
    let mut receiver = job.receiver(1, Config::default()).await;
    let first = job.claim(1, 0, &receiver).await.unwrap();
    fails(job.claim(2, 0, &receiver).await, ErrorKind::AlreadyExists, "rank 0");
    first.send(0, numbered(1, 8)).await.unwrap();
    assert_eq!(next(&mut receiver).await, (0, (1, 8)));

    job.kill(1);
    let died = Instant::now();
    let second = job.claim(2, 0, &receiver).await.unwrap();
    second.send(0, numbered(2, 8)).await.unwrap();
    assert_eq!(fails(receiver.recv().await, ErrorKind::PeerLost, "sender 0").rank(), Some(0));
    assert_eq!(next(&mut receiver).await, (0, (2, 8)));
    assert!(died.elapsed() < LIVENESS / 2, "the restart took {:?}", died.elapsed());

    receiver.reply(0, numbered(3, 8)).await.unwrap();
    assert_eq!(read(&second.recv(0).await.unwrap().unwrap()), (3, 8));
}

#[tokio::test(start_paused = true)]
async fn silent_and_malformed_clients_neither_count_nor_delay_a_sender() {
    let job = Job::simulated();
    let mut receiver = job.receiver(1, Config::default()).await;
    let (stranger, address) = (job.endpoint(9, Config::default()), receiver.local_addr());
    let open = async || stranger.connect_service(address, "tensorduct.queue").await.unwrap();
    let mut silent = open().await;
    for claim in [Message::new(), Message::new().with_metadata("rank 0"), numbered(0, 1 << 20)] {
        let mut pipe = open().await;
        pipe.send(claim).await.unwrap();
        fails(pipe.recv().await, ErrorKind::Protocol, "claim a rank");
    }
    fails(job.claim(2, 1, &receiver).await, ErrorKind::InvalidInput, "rank 1");
    fails(receiver.wait_for_senders(SECOND).await, ErrorKind::TimedOut, "missing: 0");

    let _sender = timeout(SECOND, job.claim(1, 0, &receiver)).await.unwrap().unwrap();
    receiver.wait_for_senders(SECOND).await.unwrap();
    assert_eq!(receiver.peer(0).unwrap().addr().ip(), job.ip(1));
    fails(silent.recv().await, ErrorKind::TimedOut, "no rank was claimed");
}

#[tokio::test(start_paused = true)]
async fn a_close_and_a_death_are_different_events_and_the_queue_goes_on() {
    let job = Job::simulated();
    let mut receiver = job.receiver(3, Config::default()).await;
    let [closing, _dying, mut last] = job.senders(0..3, &receiver).await.try_into().unwrap();
    job.kill(2);
    let died = Instant::now();
    let (closed, rank) = tokio::join!(closing.close(), finished(&mut receiver));
    assert_eq!((closed.unwrap(), rank), ((), 0));
    let error = fails(receiver.recv().await, ErrorKind::PeerLost, &job.ip(2).to_string());
    assert_eq!(error.rank(), Some(1));
    assert!(died.elapsed() <= LIVENESS + SECOND, "{:?}", died.elapsed());

    last.send(0, numbered(1, 8)).await.unwrap();
    last.finish();
    assert_eq!(next(&mut receiver).await, (2, (1, 8)));
    assert_eq!(finished(&mut receiver).await, 2);
    assert!(receiver.recv().await.unwrap().is_none());
}

#[tokio::test]
async fn replies_reach_the_sender_that_they_name_even_after_it_has_finished() {
    let job = Job::loopback();
    let mut receiver = job.receiver(3, Config::default()).await;
    let mut senders = job.senders(0..3, &receiver).await;
    senders.iter_mut().for_each(Sender::finish);
    while receiver.recv().await.unwrap().is_some() {}
    for rank in [2, 0, 1] {
        receiver.reply(rank, numbered(rank, 8)).await.unwrap();
    }
    fails(receiver.reply(3, Message::new()).await, ErrorKind::NotFound, "sender 3");

    let takes = senders.iter().map(async |sender| {
        assert_eq!(read(&sender.recv(0).await.unwrap().unwrap()), (sender.rank(), 8));
        assert!(sender.recv(0).await.unwrap().is_none());
    });
    tokio::join!(receiver.close(), join_all(takes)).0.unwrap();
}

#[tokio::test]
async fn one_sender_feeds_several_receivers_and_outlasts_one() {
    let job = Job::loopback();
    let mut four = job.receiver(1, Config::default()).await;
    let mut nine = job.receiver(1, Config::default()).await;
    let endpoint = job.endpoint(1, Config::default());
    let twice = [(4, four.local_addr()), (4, nine.local_addr())];
    fails(Sender::connect(&endpoint, 0, twice).await, ErrorKind::InvalidInput, "id 4");
    let both = [(9, nine.local_addr()), (4, four.local_addr())];
    let sender = Sender::connect(&endpoint, 0, both).await.unwrap();
    for id in sender.receivers() {
        sender.send(id, numbered(id, 8)).await.unwrap();
    }
    assert_eq!((next(&mut four).await, next(&mut nine).await), ((0, (4, 8)), (0, (9, 8))));
    fails(sender.send(5, Message::new()).await, ErrorKind::NotFound, "4, 9");

    sender.send(4, numbered(1, 8)).await.unwrap();
    drop(four);
    sender.send(9, numbered(2, 8)).await.unwrap();
    assert_eq!(next(&mut nine).await, (0, (2, 8)));
    let (closed, rank) = tokio::join!(sender.close(), finished(&mut nine));
    assert_eq!((closed.unwrap_err().rank(), rank), (Some(4), 0));
}

#[tokio::test(start_paused = true)]
async fn an_unread_queue_stops_its_senders_at_its_bound_and_loses_nothing() {
    const BOUND: usize = 2 << 20;
    for bytes in [1000, 100_000] {
        let job = Job::simulated();
        let mut receiver = job.receiver(4, Config::default().queue_bytes(BOUND as u64)).await;
        let senders = job.senders(0..4, &receiver).await;
        let fills = senders.iter().map(async |sender| {
            let mut sent = 0;
            while let Ok(result) =
                timeout(LIVENESS * 2, sender.send(0, numbered(sent, bytes))).await
            {
                result.unwrap();
                sent += 1;
                // A sender's share, and the one message that waits at the sender.
                assert!(sent as usize * bytes <= BOUND / 2 / 4 + bytes, "{sent} of {bytes} bytes");
            }
            sent
        });
        let sent = join_all(fills).await;
        assert!(sent.iter().all(|&count| count >= 2), "{sent:?}");

        let mut counts = [0; 4];
        while counts[..] != sent {
            let (sender, message) = next(&mut receiver).await;
            assert_eq!(message, (counts[sender as usize], bytes));
            counts[sender as usize] += 1;
        }
        timeout(SECOND, receiver.recv()).await.unwrap_err();
    }
}

#[tokio::test(start_paused = true)]
async fn messages_larger_than_the_queue_are_admitted_one_at_a_time() {
    const BYTES: usize = 3 << 20;
    let job = Job::simulated();
    let mut receiver = job.receiver(3, Config::default().queue_bytes(1 << 20)).await;
    let senders = job.senders(0..3, &receiver).await;
    for sender in &senders {
        sender.send(0, numbered(sender.rank(), BYTES)).await.unwrap();
    }
    let mut ranks = Vec::new();
    for taken in 1..=3 {
        let (sender, message) = next(&mut receiver).await;
        assert_eq!(message, (sender, BYTES));
        ranks.push(sender);
        // Time for any other upload that was let in to cross the network.
        tokio::time::sleep(SECOND).await;
        let packets = job.network.as_ref().unwrap().counts();
        let crossed = (packets.offered - packets.overflowed) as usize * 1200;
        assert!(crossed < (taken + 1) * BYTES, "{packets:?} after {taken} messages");
    }
    ranks.sort();
    assert_eq!(ranks, [0, 1, 2]);
}
