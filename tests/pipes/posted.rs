//! Receiving into buffers that the reader has posted.

use tensorduct::{Config, DType, Encoding, ErrorKind, Message, Pipe, Tensor, TensorMut, sim::Link};
use tokio::time::{Instant, sleep};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

/// Memory of a type that the crate does not know.
struct Words(Vec<u32>);

impl AsMut<[u8]> for Words {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Posts a buffer for `numbered(_, bytes)`, and returns its address.
fn post(pipe: &mut Pipe, bytes: usize) -> *const u8 {
    let words = Words(vec![u32::MAX; bytes / 4]);
    let address = words.0.as_ptr().cast();
    pipe.post(vec![TensorMut::from_owner(DType::U32, &[bytes / 4], words).unwrap()]);
    address
}

fn address_of(message: &Message) -> *const u8 {
    message.tensor("x").unwrap().as_bytes().unwrap().as_ptr()
}

fn post_again(pipe: &mut Pipe, message: Message) {
    pipe.post(message.into_tensors().map(|(_, tensor)| tensor.try_into_mut().unwrap()).collect());
}

/// Sends `count` messages of `bytes`. With `depth` buffers posted, checks that each lands in its
/// own. Returns the seconds that it took, and how many messages were copied.
async fn run(mut pair: Pair, count: u32, bytes: usize, depth: usize) -> (f64, u64) {
    let (mut near, mut far) = pair.pipe().await;
    let addresses: Vec<_> = (0..depth).map(|_| post(&mut far, bytes)).collect();
    let start = Instant::now();
    let sending = async {
        for number in 0..count {
            near.send(numbered(number, bytes)).await.unwrap();
        }
    };
    let receiving = async {
        for number in 0..count {
            let message = far.recv().await.unwrap().unwrap();
            assert!(message == numbered(number, bytes), "message {number} has changed");
            if depth > 0 {
                assert_eq!(address_of(&message), addresses[number as usize % depth]);
                post_again(&mut far, message);
            }
        }
    };
    tokio::join!(sending, receiving);
    (start.elapsed().as_secs_f64(), far.stats().messages_copied())
}

#[tokio::test(start_paused = true)]
async fn a_run_on_a_long_link_lands_in_place_as_fast_as_a_plain_one() {
    let long = || Cluster::over(1, Link::new(200.0, ms(100)));
    let (plain, _) = run(Pair::new(&long()).await, 40, 1_000_000, 0).await;
    let (posted, copied) = run(Pair::new(&long()).await, 40, 1_000_000, 8).await;
    assert!(posted < plain * 1.01 && copied == 0, "{posted} s for {plain} s, {copied} copied");
}

#[tokio::test(start_paused = true)]
async fn messages_too_large_for_credit_follow_each_other_with_no_idle_round_trip() {
    let pair = async || {
        let none = Config::default().memory_budget(0);
        Pair::with(&Cluster::over(2, Link::new(100.0, ms(100))), none, Config::default()).await
    };
    let (plain, _) = run(pair().await, 12, 2_000_000, 0).await;
    let (posted, copied) = run(pair().await, 12, 2_000_000, 3).await;
    assert!(
        posted < plain - 10.0 * 0.1 && copied == 0,
        "{posted} s for {plain} s, {copied} copied"
    );
}

#[tokio::test(start_paused = true)]
async fn one_buffer_is_enough_under_loss_and_over_lanes() {
    let lanes = Config::default().lanes(3);
    let pair = Pair::with(&Cluster::simulated(3, 0.03), Config::default(), lanes).await;
    let (_, copied) = run(pair, 20, 700_000, 1).await;
    assert!(copied > 0, "no message came before its buffer");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn lanes_on_several_threads_fill_one_buffer_at_once() {
    let lanes = Config::default().lanes(4);
    run(Pair::with(&Cluster::loopback(), Config::default(), lanes).await, 30, 4_000_000, 8).await;
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_message_comes_back_in_its_buffers() {
    let (mut near, mut far) = Pair::new(&Cluster::simulated(4, 0.0)).await.pipe().await;
    let halves = |len| Tensor::from(vec![0.5f32; len]);
    let messages = [
        Message::new().with_metadata("no tensors"),
        numbered(0, 0),
        numbered(1, 64),
        numbered(2, 300_000).with_tensor("empty", halves(0)).with_tensor("y", halves(3)),
        numbered(3, 100).with_tensor("y", halves(300_000).with_encoding(Encoding::F16).unwrap()),
    ];
    for message in &messages {
        let zeros = |(_, like): (_, &Tensor)| TensorMut::zeros(like.dtype(), like.shape()).unwrap();
        far.post(message.tensors().map(zeros).collect());
    }
    for (sent, left) in messages.iter().zip((0..5).rev()) {
        near.send(sent.clone()).await.unwrap();
        let got = far.recv().await.unwrap().unwrap();
        assert!(got.metadata() == sent.metadata() && got.tensors().eq(sent.tensors()));
        assert_eq!(far.num_posted(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_does_not_fit_waits_and_no_later_one_takes_its_buffers() {
    let (mut near, mut far) = Pair::new(&Cluster::simulated(5, 0.0)).await.pipe().await;
    let addresses = [400_000, 400_000, 400_000].map(|bytes| post(&mut far, bytes));
    for (number, bytes) in [(0, 400_000), (1, 200_000), (2, 400_000)] {
        near.send(numbered(number, bytes)).await.unwrap();
    }
    sleep(ms(1000)).await;
    assert_eq!(address_of(&far.recv().await.unwrap().unwrap()), addresses[0]);
    for _ in 0..2 {
        fails(far.recv().await, ErrorKind::InvalidInput, &["message 1", "u32[50000]", "unpost"]);
    }
    let mut back = far.unpost();
    assert_eq!(back.len(), 2);
    assert_eq!(back[0][0].as_bytes_mut().unwrap().as_ptr(), addresses[1]);
    expect(&mut far, &numbered(1, 200_000)).await;
    expect(&mut far, &numbered(2, 400_000)).await;
}

#[tokio::test(start_paused = true)]
async fn refusing_a_message_that_does_not_fit_gives_its_buffers_to_the_next() {
    let (mut near, mut far) = Pair::new(&Cluster::simulated(6, 0.0)).await.pipe().await;
    let address = post(&mut far, 400_000);
    near.send(numbered(0, 8)).await.unwrap();
    near.send(numbered(1, 400_000)).await.unwrap();
    far.recv_offer().await.unwrap().unwrap().refuse("too small");
    assert_eq!(address_of(&far.recv().await.unwrap().unwrap()), address);
}

#[tokio::test(start_paused = true)]
async fn buffers_that_no_message_used_come_back_after_the_end_or_an_abort() {
    let mut pair = Pair::new(&Cluster::simulated(7, 0.0)).await;
    for aborts in [false, true] {
        let (mut near, mut far) = pair.pipe().await;
        for _ in 0..3 {
            post(&mut far, 8);
        }
        near.send(numbered(0, 8)).await.unwrap();
        expect(&mut far, &numbered(0, 8)).await;
        if aborts {
            near.send(numbered(1, 8)).await.unwrap();
            near.abort("enough");
            sleep(ms(100)).await;
        } else {
            near.finish();
        }
        assert_eq!(far.recv().await.is_err(), aborts);
        assert_eq!((far.unpost().len(), far.num_posted()), (2, 0));
    }
}

#[test]
fn an_owner_of_the_wrong_length_or_alignment_is_refused() {
    struct Shifted(Words);
    impl AsMut<[u8]> for Shifted {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0.as_mut()[1..9]
        }
    }
    let words = || Words(vec![0; 3]);
    fails(TensorMut::from_owner(DType::U32, &[2], words()), ErrorKind::InvalidInput, &["12"]);
    let shifted = TensorMut::from_owner(DType::U32, &[2], Shifted(words()));
    fails(shifted, ErrorKind::InvalidInput, &["not aligned to 4"]);
    // An owner that holds its bytes itself, and so moves them when it moves.
    let inline = TensorMut::from_owner(DType::U8, &[3], [1u8, 2, 3]).unwrap().freeze();
    assert_eq!(inline.as_bytes().unwrap(), [1, 2, 3]);
}
