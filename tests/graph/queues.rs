//! Subgraphs from samplers to trainers.

use tensorduct::{
    Config, Endpoint,
    graph::{Event, Receiver, Sender},
};
use tokio::time::timeout;

use super::*;

/// A trainer on host 1, and its samplers on hosts 2 and up.
async fn join<const N: usize>(cluster: &Cluster) -> (Receiver, [Sender; N], Vec<Endpoint>) {
    let mut endpoints = vec![cluster.endpoint_with(1, Config::default().queue_bytes(4 << 20))];
    let receiver = Receiver::listen(&endpoints[0], cluster.any_port(1), N as u32).await.unwrap();
    let mut senders = Vec::new();
    for rank in 0..N as u32 {
        let endpoint = cluster.endpoint(2 + rank as u8);
        senders.push(Sender::connect(&endpoint, rank, [(0, receiver.local_addr())]).await.unwrap());
        endpoints.push(endpoint);
    }
    (receiver, senders.try_into().unwrap(), endpoints)
}

fn tagged(tag: i64) -> Subgraph {
    small_sample().with_feature("tag", Tensor::from(vec![tag]))
}

/// The tags up to the end of `epoch`, sorted.
async fn read_epoch(receiver: &mut Receiver, epoch: u64) -> Vec<i64> {
    let mut tags = Vec::new();
    loop {
        match receiver.recv().await.unwrap() {
            Some(Event::Subgraph { subgraph, .. }) => {
                assert_is_small_sample(&subgraph);
                tags.push(subgraph.feature("tag").unwrap().as_slice::<i64>().unwrap()[0]);
            }
            Some(Event::EndOfEpoch { epoch: ended, .. }) if ended == epoch => break,
            other => panic!("{other:?} came in epoch {epoch}"),
        }
    }
    tags.sort_unstable();
    tags
}

#[tokio::test]
async fn many_samplers_reach_many_trainers() {
    let cluster = Cluster::loopback();
    let (near, far) = (cluster.endpoint(1), cluster.endpoint(2));
    let mut trainers = Vec::new();
    for _ in 0..2 {
        trainers.push(Receiver::listen(&near, "127.0.0.1:0", 3).await.unwrap());
    }
    let addresses: Vec<_> = (0..).zip(trainers.iter().map(Receiver::local_addr)).collect();
    let sample = async |rank: u32| {
        let mut sender = Sender::connect(&far, rank, addresses.clone()).await.unwrap();
        for epoch in 0..2 {
            for trainer in 0..2 {
                sender
                    .send(trainer, &tagged((100 * epoch + 10 * trainer + rank).into()))
                    .await
                    .unwrap();
            }
            sender.end_epoch().await.unwrap();
        }
        sender.close().await.unwrap();
    };
    let train = async |(id, mut trainer): (i64, Receiver)| {
        for epoch in 0..2 {
            let first = 100 * epoch + 10 * id;
            assert_eq!(read_epoch(&mut trainer, epoch as u64).await, [first, first + 1, first + 2]);
        }
        assert!(trainer.recv().await.unwrap().is_none());
    };
    use futures::future::join_all;
    tokio::join!(join_all((0..3).map(&sample)), join_all((0..).zip(trainers).map(&train)));
}

#[tokio::test(start_paused = true)]
async fn a_sampler_that_runs_ahead_waits_for_its_epoch() {
    let cluster = Cluster::simulated(1, 0.02);
    let (mut receiver, [mut fast, mut slow], _endpoints) = join(&cluster).await;
    for epoch in 0..3 {
        fast.send(0, &tagged(10 * epoch)).await.unwrap();
        fast.end_epoch().await.unwrap();
    }
    let sample = async {
        for epoch in 0..3 {
            tokio::time::sleep(ms(5000)).await;
            slow.send(0, &tagged(10 * epoch + 1)).await.unwrap();
            slow.end_epoch().await.unwrap();
        }
    };
    let train = async {
        for epoch in 0..3 {
            assert_eq!(read_epoch(&mut receiver, epoch as u64).await, [10 * epoch, 10 * epoch + 1]);
        }
    };
    tokio::join!(sample, train);
}

#[tokio::test(start_paused = true)]
async fn a_dead_sampler_is_named_and_its_successor_carries_on() {
    let cluster = Cluster::simulated(2, 0.0);
    let (mut receiver, [mut alive, _dead], _endpoints) = join(&cluster).await;
    cluster.set_dark(3, true);
    alive.send(0, &tagged(1)).await.unwrap();
    alive.end_epoch().await.unwrap();
    assert!(matches!(receiver.recv().await, Ok(Some(Event::Subgraph { sender: 0, .. }))));
    assert_eq!(fails(receiver.recv().await, ErrorKind::PeerLost, &["sender 1"]).rank(), Some(1));
    assert_eq!(read_epoch(&mut receiver, 0).await, [0; 0]);

    let endpoint = cluster.endpoint(4);
    let mut successor =
        Sender::connect(&endpoint, 1, [(0, receiver.local_addr())]).await.unwrap().start_at(1);
    successor.send(0, &tagged(2)).await.unwrap();
    successor.end_epoch().await.unwrap();
    alive.end_epoch().await.unwrap();
    assert_eq!(read_epoch(&mut receiver, 1).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn an_epoch_whose_only_sampler_died_still_ends() {
    let cluster = Cluster::simulated(5, 0.0);
    let (mut receiver, [doomed], _endpoints) = join(&cluster).await;
    doomed.send(0, &tagged(1)).await.unwrap();
    receiver.recv().await.unwrap();
    drop(doomed);
    assert_eq!(receiver.recv().await.unwrap_err().rank(), Some(0));
    let endpoint = cluster.endpoint(4);
    let mut successor =
        Sender::connect(&endpoint, 0, [(0, receiver.local_addr())]).await.unwrap().start_at(1);
    successor.send(0, &tagged(2)).await.unwrap();
    successor.end_epoch().await.unwrap();
    assert_eq!(read_epoch(&mut receiver, 0).await, [0; 0]);
    assert_eq!(read_epoch(&mut receiver, 1).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn a_subgraph_of_another_parent_is_refused_at_both_ends() {
    let cluster = Cluster::simulated(3, 0.0);
    let (receiver, [wrong, mut right], _endpoints) = join(&cluster).await;
    let mut receiver = receiver.expect_parent(6, 7);
    let stray = validity::with_array("node_mapping", vec![0_i64, 0, 2, 3, 6]);
    wrong.send(0, &Subgraph::from_message(&stray).unwrap()).await.unwrap();
    let words = ["invalid subgraph", "node_mapping[4]"];
    assert_eq!(fails(receiver.recv().await, ErrorKind::InvalidInput, &words).rank(), Some(0));
    tokio::time::sleep(ms(1000)).await;
    let told = wrong.close().await.unwrap_err();
    assert!(told.to_string().contains(words[1]), "{told}");

    right.send(0, &tagged(5)).await.unwrap();
    right.end_epoch().await.unwrap();
    assert_eq!(read_epoch(&mut receiver, 0).await, [5]);
}

#[tokio::test(start_paused = true)]
async fn a_trainer_that_does_not_read_holds_its_sampler_back() {
    let cluster = Cluster::simulated(4, 0.0);
    let (mut receiver, [mut sender], _endpoints) = join(&cluster).await;
    let heavy = tagged(0).with_feature("rows", Tensor::from(vec![0_u8; 1 << 20]));
    let mut sent = 0;
    while timeout(ms(5000), sender.send(0, &heavy)).await.is_ok() {
        sent += 1;
        assert!(sent < 100, "nothing held the sampler back");
    }
    let (marked, tags) = tokio::join!(sender.end_epoch(), read_epoch(&mut receiver, 0));
    marked.unwrap();
    assert_eq!(tags.len(), sent);
}
