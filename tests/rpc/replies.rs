//! The server's budget for replies.

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::*;

const REPLY_BYTES: usize = 200_000;

/// Gets `REPLY_BYTES`, from a handler that reserves room for them or does not.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Fetch {
    reserves: bool,
    takes_ms: u64,
}
method!(Fetch, "fetch", Tensor);

/// The memory of a reply. Its clone of the `Arc` counts the replies that exist.
struct Reply(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A server with `max_bytes`, and the most replies that it has had at once.
async fn serve(cluster: &Cluster, max_bytes: usize) -> (Rig, Arc<AtomicU32>) {
    let (alive, most) = (Arc::new(()), Arc::new(AtomicU32::new(0)));
    let (alive, seen) = (Arc::new(alive), most.clone());
    let fetch = move |context: Context<State>, fetch: Fetch| {
        let (alive, seen) = (alive.clone(), seen.clone());
        async move {
            sleep(ms(fetch.takes_ms)).await;
            if fetch.reserves {
                context.reserve_reply(REPLY_BYTES as u64).await;
            }
            let reply = Reply(vec![1; REPLY_BYTES], Arc::clone(&*alive));
            seen.fetch_max(Arc::strong_count(&*alive) as u32 - 1, SeqCst);
            Ok(Tensor::from_owner(tensorduct::DType::U8, &[REPLY_BYTES], reply).unwrap())
        }
    };
    (Rig::new(cluster, |router| router.method(fetch).max_bytes(max_bytes as u64)).await, most)
}

const RESERVING: Fetch = Fetch { reserves: true, takes_ms: 0 };

/// The most replies that the server has at once, while it serves 20 calls.
async fn most_replies(max_bytes: usize, warm: bool, fetch: Fetch) -> u32 {
    let (rig, most) = serve(&Cluster::simulated(1, 0.0), max_bytes).await;
    if warm {
        rig.client.call(fetch).await.unwrap();
    }
    for reply in join_all((0..20).map(|_| rig.client.call(fetch))).await {
        assert_eq!(reply.unwrap().byte_len(), REPLY_BYTES);
    }
    most.load(SeqCst)
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_room_for_their_replies_and_all_succeed() {
    assert_eq!(most_replies(REPLY_BYTES * 7 / 2, false, RESERVING).await, 3);
    assert_eq!(most_replies(1000, false, RESERVING).await, 1);
}

#[tokio::test(start_paused = true)]
async fn replies_that_are_not_reserved_pass_the_limit_by_at_most_one() {
    for (warm, takes_ms, expected) in [(true, 5, 3), (false, 5, 4), (true, 2500, 4)] {
        let most =
            most_replies(REPLY_BYTES * 7 / 2, warm, Fetch { reserves: false, takes_ms }).await;
        assert!((3..=expected).contains(&most), "{most} with {warm}, {takes_ms}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_stops_polling_does_not_hold_the_others_up_for_good() {
    let cluster = Cluster::simulated(1, 0.0);
    let (rig, _) = serve(&cluster, REPLY_BYTES).await;
    let patient = rig.client.with_timeout(ms(1_000_000));
    let mut lying = Box::pin(patient.call(RESERVING));
    rig.client.call(Sleep(0)).await.unwrap();
    assert!(timeout(ms(15), &mut lying).await.is_err());

    let other = Client::new(&cluster.endpoint(3), rig.server.local_addr()).unwrap();
    other.with_timeout(ms(5000)).call(RESERVING).await.unwrap();
    // Its reply has left the server, and so is not taken from it.
    sleep(ms(100_000)).await;
    assert_eq!(lying.await.unwrap().byte_len(), REPLY_BYTES);
}
