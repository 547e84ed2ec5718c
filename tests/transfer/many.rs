//! Many receivers, on the simulated network. Its clock stands still while a thread hashes or writes.

use std::time::Duration;

use futures::future::join_all;
use tensorduct::{Config, sim::Link, transfer::Outcome};
use tokio::time::{Instant, sleep};

use super::*;

const LEN: usize = 24 * MB;

/// The sender is host 1, and receivers are the hosts from 2 on.
struct Fleet {
    cluster: Cluster,
    base: Option<Tensor>,
    weights: Tensor,
}

impl Fleet {
    fn new() -> Self {
        Self {
            cluster: Cluster::over(1, Link::new(100.0, ms(20))),
            base: None,
            weights: bf16(random(1, LEN)),
        }
    }

    fn source(&self) -> Source {
        let source = |tensor: &Tensor| Source::from_tensors([("w", tensor.clone())]).unwrap();
        let version = source(&self.weights);
        self.base.iter().fold(version, |version, base| version.with_base(source(base)).unwrap())
    }

    /// Starts a receiver that takes one version and stays.
    fn take(&self, mut receiver: Receiver) {
        let held = self.base.clone().map(|base| ("w".to_owned(), base));
        let weights = self.weights.clone();
        tokio::spawn(async move {
            let (got, _) = receiver.accept().await?.into_tensors(held).await?;
            assert!(got[0].1 == weights);
            assert!(got.into_iter().all(|(_, tensor)| tensor.try_into_mut().is_ok()));
            std::future::pending::<Result<()>>().await
        });
    }

    /// Each outcome in the order of the hosts, with its time. `upset` runs meanwhile.
    async fn run(
        &self,
        count: u8,
        upset: impl Future<Output = ()>,
    ) -> Vec<(Result<Summary>, Duration)> {
        let addresses =
            Vec::from_iter((2..2 + count).map(|host| format!("{}:1", self.cluster.ip(host))));
        for (host, address) in (2..).zip(&addresses) {
            self.take(Receiver::listen(&self.cluster.endpoint(host), address).await.unwrap());
        }
        let sender = Sender::dial_all(&self.cluster.endpoint(1), self.source(), addresses).unwrap();
        tokio::join!(outcomes(sender), upset).0
    }
}

async fn outcomes(mut sender: Sender) -> Vec<(Result<Summary>, Duration)> {
    let began = Instant::now();
    let mut all = BTreeMap::new();
    while let Some(Outcome { receiver, result, .. }) = sender.next_outcome().await {
        all.insert(receiver, (result, began.elapsed()));
    }
    assert_eq!(sender.progress().done(), sender.progress().total());
    all.into_values().collect()
}

/// What the sender has sent, as a multiple of what the first receiver was.
fn senders_load(outcomes: &[(Result<Summary>, Duration)]) -> f64 {
    let summaries = Vec::from_iter(outcomes.iter().map(|(result, _)| result.clone().unwrap()));
    let direct: u64 = summaries.iter().map(|it| it.bytes_sent() - it.bytes_relayed()).sum();
    direct as f64 / summaries[0].bytes_sent() as f64
}

#[tokio::test(start_paused = true)]
async fn the_sender_sends_little_more_than_one_copy_to_four() {
    let outcomes = Fleet::new().run(4, async {}).await;
    assert!(senders_load(&outcomes) < 1.5, "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn changed_values_are_passed_on_as_such() {
    let base = Some(bf16(random(1, LEN)));
    let fleet = Fleet { base, weights: bf16(stepped(random(1, LEN))), ..Fleet::new() };
    for (result, _) in fleet.run(3, async {}).await {
        let summary = result.unwrap();
        assert!(
            summary.bytes_relayed() > 0 && summary.bytes_sent() < LEN as u64 / 40,
            "{summary:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_receiver_that_falls_silent_holds_up_no_other_and_is_reported() {
    let fleet = Fleet::new();
    let upset = async {
        sleep(ms(700)).await;
        fleet.cluster.set_dark(3, true);
    };
    let mut outcomes = fleet.run(4, upset).await;
    fails(outcomes.remove(1).0, ErrorKind::PeerLost, &["10.0.0.3:1"]);
    for (result, time) in outcomes {
        assert!(result.is_ok() && time < ms(6000), "{result:?} after {time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn receivers_that_cannot_reach_each_other_get_all_from_the_sender() {
    let fleet = Fleet::new();
    fleet.cluster.network().set_cut(fleet.cluster.ip(2), fleet.cluster.ip(3), true);
    for (result, time) in fleet.run(2, async {}).await {
        assert!(result.unwrap().bytes_relayed() == 0 && time < ms(6000), "{time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn receivers_that_dial_pass_blocks_on_and_none_is_offered_a_version_twice() {
    let fleet = Fleet::new();
    let address = format!("{}:1", fleet.cluster.ip(1));
    let endpoint = fleet.cluster.endpoint(1);
    let patient = Config::default().connect_timeout(ms(600_000));
    let receivers = (2..5).map(async |host| {
        let endpoint = fleet.cluster.endpoint_with(host, patient.clone());
        let mut receiver = Receiver::dial(&endpoint, &address).unwrap();
        // The last comes when the others are done, and ask for a later version.
        sleep(ms(if host == 4 { 10_000 } else { 0 })).await;
        for _ in 0..2 {
            let (got, _) = receiver.accept().await.unwrap().into_tensors([]).await.unwrap();
            assert!(got[0].1 == fleet.weights);
        }
        receiver.close().await;
    });
    let sending = async {
        for _ in 0..2 {
            let sender = Sender::listen(&endpoint, fleet.source(), &address, 3).await.unwrap();
            let outcomes = outcomes(sender).await;
            assert!(outcomes.len() == 3 && senders_load(&outcomes) < 2.5, "{outcomes:?}");
            sleep(ms(1000)).await;
        }
    };
    tokio::join!(join_all(receivers), sending);
}

#[tokio::test(start_paused = true)]
async fn a_dialler_that_is_silent_or_has_come_before_takes_no_receivers_place() {
    let fleet = Fleet { weights: bf16(random(1, 10)), ..Fleet::new() };
    let address = format!("{}:1", fleet.cluster.ip(1));
    let sender =
        Sender::listen(&fleet.cluster.endpoint(1), fleet.source(), &address, 2).await.unwrap();
    let endpoint = fleet.cluster.endpoint(2);
    let _silent = endpoint.connect_service(&address, "tensorduct.transfer").await.unwrap();
    let take = async |name| {
        Receiver::dial(&endpoint, &address)?.name(name).accept().await?.into_tensors([]).await
    };
    let began = Instant::now();
    take("a").await.unwrap();
    fails(take("a").await, ErrorKind::Closed, &["already"]);
    take("b").await.unwrap();
    assert!(sender.finish().await.is_ok() && began.elapsed() < ms(1000));
}

#[tokio::test]
async fn a_receiver_is_told_that_its_sender_has_stopped_and_a_sender_that_a_server_is_no_receiver()
{
    let host = Host::new();
    let (sender, mut receiver) = host.start(host.source("cluster.key").await).await;
    let incoming = receiver.accept().await.unwrap();
    drop(sender);
    fails(incoming.save(host.path("copy")).await, ErrorKind::Aborted, &["sender has stopped"]);

    let other = host.endpoint.listen("127.0.0.1:0").await.unwrap();
    let sender = Sender::dial(&host.endpoint, host.source("cluster.key").await, other.local_addr());
    fails(sender.unwrap().finish().await, ErrorKind::NotFound, &["no receiver"]);
}

#[tokio::test]
async fn two_senders_or_two_receivers_that_meet_say_so() {
    let host = Host::new();
    let source = host.source("cluster.key").await;
    let listening = Sender::listen(&host.endpoint, source.clone(), "127.0.0.1:0", 1).await.unwrap();
    let dialling = Sender::dial(&host.endpoint, source, listening.local_addr().unwrap()).unwrap();
    fails(dialling.finish().await, ErrorKind::Refused, &["a sender too"]);

    let mut listening = Receiver::listen(&host.endpoint, "127.0.0.1:0").await.unwrap();
    let mut dialling = Receiver::dial(&host.endpoint, listening.local_addr().unwrap()).unwrap();
    tokio::select! {
        offer = listening.accept() => panic!("{offer:?}"),
        offer = dialling.accept() => fails(offer, ErrorKind::Refused, &["a receiver too"]),
    };
}
