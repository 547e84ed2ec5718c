//! Stripes that go through shared memory.

use tensorduct::{DType, DataPath, Encoding, TensorMut};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn large_messages_go_through_shared_memory_both_ways_at_once_and_in_order() {
    let (near, far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    let size = |number: u32| (number as usize * 104_729 * 4) % 3_000_000;
    let run = |pipe: Pipe| async move {
        let (mut send, mut recv) = pipe.split();
        let sending = async {
            for number in 0..60 {
                send.send(numbered(number, size(number))).await.unwrap();
            }
            send.flush().await.unwrap();
        };
        let receiving = async {
            for number in 0..60 {
                assert!(recv.recv().await.unwrap() == Some(numbered(number, size(number))));
            }
        };
        tokio::join!(sending, receiving);
        (send, recv)
    };
    let (near, far) = tokio::join!(tokio::spawn(run(near)), tokio::spawn(run(far)));
    let ends = [near.unwrap(), far.unwrap()];
    let striped: usize = (0..60).map(size).filter(|&size| size > 64 << 10).sum();
    for stats in ends.iter().map(|(send, _)| send.stats()) {
        assert_eq!((stats.data_path(), stats.lanes()), (DataPath::SharedMemory, 1));
        assert_eq!([stats.shared_bytes_sent(), stats.shared_bytes_received()], [striped as u64; 2]);
        assert!(stats.bytes_sent() - stats.shared_bytes_sent() < striped as u64 / 20, "{stats:?}");
    }
}

#[tokio::test]
async fn either_end_can_turn_it_off() {
    let off = || Config::default().shared_memory(false);
    for (server, client) in [(off(), Config::default()), (Config::default(), off())] {
        let (mut near, mut far) =
            Pair::with(&Cluster::loopback(), server, client).await.pipe().await;
        near.send(numbered(1, 1 << 20)).await.unwrap();
        expect(&mut far, &numbered(1, 1 << 20)).await;
        assert_eq!([near.stats().data_path(), far.stats().data_path()], [DataPath::Network; 2]);
        assert_eq!(far.stats().shared_bytes_received(), 0);
    }
}

#[tokio::test]
async fn many_tensors_encodings_and_posted_buffers_give_what_the_network_gives() {
    let floats = Tensor::from(Vec::from_iter((0..700_001).map(|index| (index as f32).sin())));
    let small = (0..500_u32).map(|index| (index.to_string(), vec![index; index as usize].into()));
    let mixed = Message::from_iter(small)
        .with_tensor("int8", floats.clone().with_encoding(Encoding::Int8).unwrap())
        .with_tensor("exact", floats);
    let mut results = Vec::new();
    for cluster in [Cluster::loopback(), Cluster::udp()] {
        let (mut near, mut far) = Pair::new(&cluster).await.pipe().await;
        far.post(vec![TensorMut::zeros(DType::U32, &[500_000]).unwrap()]);
        near.send(numbered(1, 2_000_000)).await.unwrap();
        expect(&mut far, &numbered(1, 2_000_000)).await;
        assert_eq!(far.stats().messages_copied(), 0);
        near.send(mixed.clone()).await.unwrap();
        results.push(far.recv().await.unwrap().unwrap());
    }
    assert!(results[0] == results[1]);
}

#[tokio::test]
async fn a_pipe_that_is_unread_or_dropped_in_mid_message_holds_up_no_other() {
    let mut pair = Pair::new(&Cluster::loopback()).await;
    let (mut unread, _kept) = pair.pipe().await;
    let (mut abandoned, dropped) = pair.pipe().await;
    let (mut near, mut far) = pair.pipe().await;
    unread.send(numbered(1, 20_000_000)).await.unwrap();
    abandoned.send(numbered(2, 20_000_000)).await.unwrap();
    while far.stats().shared_bytes_received() < 3_000_000 {
        tokio::task::yield_now().await;
    }
    drop(dropped);
    near.send(numbered(3, 20_000_000)).await.unwrap();
    expect(&mut far, &numbered(3, 20_000_000)).await;
    assert!(abandoned.flush().await.is_err());
    assert_eq!(near.stats().data_path(), DataPath::SharedMemory);
}
