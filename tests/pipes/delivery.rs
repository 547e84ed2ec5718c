//! Whole messages, in order, once.

use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::{
    Config, DType, ErrorKind, Limits, Message, Tensor, TensorMut,
    half::{bf16, f16},
    ndarray::{Array2, Ix2, s},
};

use crate::{
    Pair,
    common::{Cluster, fails},
    expect, numbered,
};

#[tokio::test]
async fn odd_shapes_and_many_tensors_arrive_aligned() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    let shapes: [&[usize]; 4] = [&[], &[0], &[0, 128], &[3, 0, 5]];
    let odd: Message =
        shapes.map(|shape| ("", Tensor::zeros(DType::F32, shape).unwrap())).into_iter().collect();
    let many =
        (0..10_000).map(|i| (format!("t{i}"), Tensor::from(vec![i; i as usize % 97]))).collect();
    let skewed = |len| {
        let bytes = Message::new().with_tensor("a", Tensor::from(vec![1u8, 2, 3]));
        bytes.with_tensor("b", Tensor::from(vec![0.5f64; len]))
    };
    for message in [odd, Message::new(), many, skewed(2), skewed(300_000)] {
        near.send(message.clone()).await.unwrap();
        let got = far.recv().await.unwrap().unwrap();
        assert!(got == message);
        if let Ok(wide) = got.tensor("b") {
            assert!(wide.as_slice::<f64>().unwrap().iter().all(|&value| value == 0.5));
        }
    }
}

#[tokio::test]
async fn strided_arrays_and_every_half_arrive_equal() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    let array = Array2::from_shape_fn((300, 200), |(row, column)| (row * 200 + column) as f32);
    let row = array.row(3);
    let views = [array.t(), array.slice(s![..;3, ..;-1]), row.broadcast((4, 200)).unwrap()];
    for view in views {
        near.send(Message::new().with_tensor("v", Tensor::try_from(view).unwrap())).await.unwrap();
        let got = far.recv().await.unwrap().unwrap();
        assert_eq!(got.tensor("v").unwrap().view::<f32, Ix2>().unwrap(), view);
    }

    let before = near.stats().bytes_sent();
    let halves = Message::new()
        .with_tensor("f16", Tensor::from((0..=u16::MAX).map(f16::from_bits).collect::<Vec<_>>()))
        .with_tensor("bf16", Tensor::from((0..=u16::MAX).map(bf16::from_bits).collect::<Vec<_>>()))
        .with_tensor("bool", Tensor::from_bytes(DType::Bool, &[1], vec![2].into()).unwrap());
    near.send(halves.clone()).await.unwrap();
    let got = far.recv().await.unwrap().unwrap();
    assert!(got == halves);
    assert!(got.tensor("bool").unwrap().as_slice::<bool>().is_err());
    near.flush().await.unwrap();
    assert!(near.stats().bytes_sent() - before < 3 * 2 * 65_536);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tensor_of_four_gibibytes_and_a_byte_arrives() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    let len = (1 << 32) + 1;
    // Untouched pages cost the sender nothing.
    let mut tensor = TensorMut::zeros(DType::U8, &[len]).unwrap();
    let marks = [0, (1 << 31) + 5, (1 << 32) - 1, 1 << 32];
    marks.iter().zip(1..).for_each(|(&at, mark)| tensor.as_bytes_mut().unwrap()[at] = mark);
    near.send(Message::new().with_tensor("x", tensor.freeze())).await.unwrap();
    let message = far.recv().await.unwrap().unwrap();
    let bytes = message.tensor("x").unwrap().as_bytes().unwrap();
    assert_eq!((bytes.len(), marks.map(|at| bytes[at])), (len, [1, 2, 3, 4]));
}

#[tokio::test]
async fn a_message_one_byte_over_the_limit_fails_at_the_sender() {
    let limited = Config::default().limits(Limits::default().message_bytes(1000));
    let (mut near, mut far) =
        Pair::with(&Cluster::loopback(), limited, Config::default()).await.pipe().await;
    let sized = |len| Message::new().with_tensor("x", Tensor::from(vec![7u8; len]));
    fails(near.send(sized(1001)).await, ErrorKind::TooLarge, &["1001", "1000"]);
    fails(
        near.send(sized(1).with_tensor("x", Tensor::from(vec![1u8]))).await,
        ErrorKind::InvalidInput,
        &["\"x\""],
    );
    near.send(sized(1000)).await.unwrap();
    expect(&mut far, &sized(1000)).await;
}

#[tokio::test]
async fn the_server_may_speak_first() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    far.send(numbered(1, 8)).await.unwrap();
    expect(&mut near, &numbered(1, 8)).await;
}

#[tokio::test]
async fn both_ends_send_100_mb_when_send_and_receive_are_joined() {
    let small = || Config::default().memory_budget(8 << 20);
    let (near, far) = Pair::with(&Cluster::loopback(), small(), small()).await.pipe().await;
    let message = numbered(0, 50_000_000);
    let exchange = async |pipe: tensorduct::Pipe| {
        let (mut send, recv) = pipe.split();
        let sending = async {
            send.send_all(&mut stream::repeat(message.clone()).take(2).map(Ok)).await?;
            send.close().await
        };
        let (sent, got) = tokio::join!(sending, recv.try_collect::<Vec<_>>());
        sent.unwrap();
        assert!(got.unwrap() == [message.clone(), message.clone()]);
    };
    tokio::join!(exchange(near), exchange(far));
}

#[tokio::test(start_paused = true)]
async fn mixed_messages_keep_their_order_under_loss_and_a_seed_repeats() {
    let run = async |seed| {
        let cluster = Cluster::simulated(seed, 0.05);
        let budget = Config::default().memory_budget(2 << 20);
        let (mut near, mut far) =
            Pair::with(&cluster, budget, Config::default()).await.pipe().await;
        let mut rng = SmallRng::seed_from_u64(seed);
        let sizes = [0, 100, 3000, 3000, 65_536, 65_540, 300_000, 1_500_000];
        let messages: Vec<_> =
            (0..60).map(|n| numbered(n, sizes[rng.random_range(0..8)])).collect();
        let sending = async {
            for message in &messages {
                near.send(message.clone()).await.unwrap();
            }
            near.close().await.unwrap();
        };
        let receiving = async {
            for message in &messages {
                expect(&mut far, message).await;
            }
            assert!(far.recv().await.unwrap().is_none());
        };
        tokio::join!(biased; sending, receiving);
        assert!(cluster.network().counts().lost > 100);
        (cluster.network().counts(), cluster.network().elapsed())
    };
    let runs = [run(1).await, run(2).await, run(3).await, run(1).await];
    assert_eq!(runs[0], runs[3]);
    assert_ne!(runs[0], runs[1]);
}

#[tokio::test]
async fn an_offer_lands_in_the_callers_buffer() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    for bytes in [64, 3_000_000, 3_000_000] {
        let mut buffer = TensorMut::zeros(DType::U32, &[bytes / 4]).unwrap();
        let address = buffer.as_bytes_mut().unwrap().as_ptr();
        near.send(numbered(5, bytes)).await.unwrap();
        let wrong = vec![TensorMut::zeros(DType::F32, &[1]).unwrap()];
        let offer = far.recv_offer().await.unwrap().unwrap();
        fails(offer.accept_into(wrong).await, ErrorKind::InvalidInput, &["u32", "f32[1]"]);

        let offer = far.recv_offer().await.unwrap().unwrap();
        assert_eq!(offer.descriptor().byte_len(), bytes as u64);
        let message = offer.accept_into(vec![buffer]).await.unwrap();
        assert!(message == numbered(5, bytes));
        assert_eq!(message.tensor("x").unwrap().as_bytes().unwrap().as_ptr(), address);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_stops_the_upload_and_reaches_the_sender() {
    let (mut near, mut far) = Pair::new(&Cluster::simulated(1, 0.0)).await.pipe().await;
    near.send(numbered(0, 60_000_000)).await.unwrap();
    near.send(numbered(1, 8)).await.unwrap();
    far.recv_offer().await.unwrap().unwrap().refuse("too much");
    expect(&mut far, &numbered(1, 8)).await;
    fails(near.flush().await, ErrorKind::Refused, &["message 0", "too much"]);
    assert!(near.stats().bytes_sent() < 3_000_000);

    near.send(numbered(2, 8)).await.unwrap();
    far.recv_offer().await.unwrap().unwrap().refuse("no");
    fails(near.close().await, ErrorKind::Refused, &["message 2"]);
}

#[tokio::test]
async fn a_sender_can_await_the_release_of_its_buffer() {
    let (mut near, mut far) = Pair::new(&Cluster::loopback()).await.pipe().await;
    let tensor = Tensor::from(vec![1.0f32; 1 << 20]);
    let (tracked, released) = tensor.clone().track();
    near.send(Message::new().with_tensor("x", tracked)).await.unwrap();
    assert!(far.recv().await.unwrap().is_some());
    released.await;
    assert!(tensor.try_into_mut().is_ok());
}
