//! Calls that wait for the server's memory, or for a slow link.

use futures::future::join_all;
use tensorduct::{ClusterKey, Credentials, sim::Link};
use tokio::time::Instant;

use super::*;

/// Over 64 KiB, so that it counts, and under the size that is gathered on another thread.
const ROWS: usize = 50_000;

#[tokio::test(start_paused = true)]
async fn calls_past_the_budget_take_turns_and_one_larger_than_it_goes_alone() {
    // On this link a call's time is nearly all round trips, which calls that overlap would share.
    let cluster = Cluster::over(1, Link::new(1000.0, ms(200)));
    let mut times = Vec::new();
    for budget in [1 << 30, 100_000] {
        let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(8).call_memory(budget)).await;
        let open = async |rank| {
            let spec = TableSpec::new("t", DType::F32, &[1, ROWS]);
            rig.client(rank).await.create(spec).await.unwrap()
        };
        let tables = join_all((0..8).map(open)).await;
        let ones = Tensor::from_vec(&[1, ROWS], vec![1.0_f32; ROWS]).unwrap();
        let push = async |table: &Table| table.push(&[0], &ones).await.unwrap().await.unwrap();
        join_all(tables.iter().map(push)).await;
        let began = Instant::now();
        for pulled in join_all(tables.iter().map(all)).await {
            assert_eq!(pulled, [8.0; ROWS]);
        }
        times.push(began.elapsed());
    }
    assert!(times[1] > times[0] * 3, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pull_outlasts_30_s_while_it_moves_or_waits_its_turn_unless_it_has_a_timeout() {
    let cluster = Cluster::over(1, Link::new(0.2, ms(20)));
    let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(2).call_memory(1)).await;
    let (a, b) = (rig.client(0).await, rig.client(1).await);
    let first = a.create(column("t", 5 * ROWS).init(Init::Constant(1.0))).await.unwrap();
    let second = b.table("t").await.unwrap();
    let began = Instant::now();
    let (first, second) = tokio::join!(all(&first), all(&second));
    assert!(first == [1.0; 5 * ROWS] && second == first && began.elapsed() > ms(70_000));

    let hurried = a.with_timeout(ms(5000)).table("t").await.unwrap();
    fails(hurried.pull_all().await, ErrorKind::TimedOut, &[]);
}

#[tokio::test(start_paused = true)]
async fn a_table_that_the_host_cannot_back_is_refused_whatever_the_limit() {
    let config = |_| ServerConfig::new(1).memory_limit(u64::MAX);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, config).await;
    let kv = rig.client(0).await;
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let kib: usize = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    // A little under the host's whole memory, which the kernel would still promise.
    let spec = TableSpec::new("huge", DType::U8, &[kib, 1000]);
    fails(kv.create(spec).await, ErrorKind::OutOfMemory, &["\"huge\""]);
    assert!(kv.tables().await.unwrap().is_empty());
}

/// A table whose whole is large enough to be gathered while it leaves, with each row's number in it.
async fn large_table(client: &Client) -> Table {
    let numbers = Vec::from_iter((0..20_000 * 99).map(|index| (index / 99) as f32));
    let init = Init::Tensor(Tensor::from_vec(&[20_000, 99], numbers).unwrap());
    client.create(TableSpec::new("t", DType::F32, &[20_000, 99]).init(init)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_that_leaves_while_it_is_gathered_never_shows_part_of_a_push() {
    for cluster in [Cluster::udp(), Cluster::loopback()] {
        let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(2)).await;
        let (writer, reader) = (rig.client(0).await, rig.client(1).await);
        let (written, read) = (large_table(&writer).await, reader.table("t").await.unwrap());
        let ids = Vec::from_iter((0..20_000).rev());
        let ones = Tensor::from_vec(&[20_000, 99], vec![1.0_f32; 20_000 * 99]).unwrap();
        let pushing = async {
            // Not waited for, so that each arrives while the one before is applied.
            for _ in 0..12 {
                written.push(&ids, &ones).await.unwrap();
            }
            writer.flush().await.unwrap();
        };
        let pulling = async {
            for by_ids in [true, false].into_iter().cycle() {
                let mut rows =
                    if by_ids { values(&read.pull(&ids).await.unwrap()) } else { all(&read).await };
                if by_ids {
                    rows.reverse();
                }
                let pushes = rows[0];
                assert!(
                    (0..).zip(rows).all(|(index, value)| value == (index / 99) as f32 + pushes)
                );
                if pushes == 12.0 {
                    break;
                }
            }
        };
        tokio::join!(pushing, pulling);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_slow_to_take_a_large_pull_holds_up_no_push() {
    let cluster = Cluster::over(1, Link::new(50.0, ms(20)));
    let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(2)).await;
    let (writer, reader) = (rig.client(0).await, rig.client(1).await);
    let (written, read) = (large_table(&writer).await, reader.table("t").await.unwrap());
    let pushing = async {
        sleep(ms(100)).await;
        let ones = Tensor::from_vec(&[1, 99], vec![1.0_f32; 99]).unwrap();
        written.push(&[19_999], &ones).await.unwrap().await.unwrap();
        Instant::now()
    };
    let (rows, pushed) = tokio::join!(all(&read), pushing);
    assert_eq!(rows.last(), Some(&19_999.0));
    assert!(pushed.elapsed() > ms(500));
}

#[tokio::test(start_paused = true)]
async fn pulls_that_wait_for_a_push_leave_a_pipe_for_a_session() {
    let cluster = Cluster::over(1, Link::new(2.0, ms(20)));
    let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(2)).await;
    let endpoint = cluster.endpoint(CLIENT);
    let kv = Client::connect(&endpoint, 0, rig.addresses()).await.unwrap();
    let small = kv.create(column("small", 1)).await.unwrap();
    let wide = kv.create(TableSpec::new("wide", DType::F32, &[1, 8 * ROWS])).await.unwrap();
    // The first push takes over 6 s, and the second follows it.
    let ones = Tensor::from_vec(&[1, 8 * ROWS], vec![1.0_f32; 8 * ROWS]).unwrap();
    wide.push(&[0], &ones).await.unwrap();
    small.push(&[0], &floats(&[1.0])).await.unwrap();

    // They are more than the pipes that a server allows by default.
    let pulls = join_all((0..1100).map(|_| all(&small)));
    let connecting = async {
        sleep(ms(1000)).await;
        let began = Instant::now();
        Client::connect(&endpoint, 1, rig.addresses()).await.unwrap();
        began.elapsed()
    };
    let (pulled, waited) = tokio::join!(pulls, connecting);
    assert!(waited < ms(2000), "a session on the same connection waited {waited:?}");
    assert!(pulled.iter().all(|rows| rows == &[1.0]));
}

#[tokio::test(start_paused = true)]
async fn a_slow_pull_is_still_seen_to_move_after_its_connection_is_renewed() {
    let (old, new) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
    let mut cluster = Cluster::over(1, Link { queue: ms(500), ..Link::new(0.2, ms(20)) });
    cluster.credentials = Credentials::from_key(old.clone()).trust(new.clone()).unwrap();
    let rig = Rig::with(&cluster, 1, |_| ServerConfig::new(1)).await;
    let endpoint = cluster.endpoint(CLIENT);
    let kv = Client::connect(&endpoint, 0, rig.addresses()).await.unwrap();
    let table = kv.create(column("t", 5 * ROWS).init(Init::Constant(1.0))).await.unwrap();
    let renewing = async {
        sleep(ms(1000)).await;
        let renewed = Credentials::from_key(new.clone()).trust(old).unwrap();
        rig.servers[0].0.set_credentials(renewed).unwrap();
        sleep(ms(20_000)).await;
        let ping = endpoint.ping(rig.addresses()[0]).await.unwrap();
        assert_eq!(ping.peer().identity().key_fingerprint(), Some(new.fingerprint()));
    };
    let began = Instant::now();
    let (rows, ()) = tokio::join!(all(&table), renewing);
    assert!(rows == [1.0; 5 * ROWS] && began.elapsed() > ms(35_000));
}
