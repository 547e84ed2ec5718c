//! Barriers, and members that are slow, late or gone.

use futures::future::{join_all, try_join_all};
use tokio::time::Instant;

use super::*;

#[tokio::test(start_paused = true)]
async fn after_a_barrier_all_read_every_push_though_one_server_is_slow() {
    let rig = &Rig::new(3, 4).await;
    let member = |rank| async move {
        let kv = rig.client(rank).await;
        let table = kv.create(column("t", 3)).await.unwrap();
        (kv, table)
    };
    let members = join_all((0..4).map(member)).await;
    let work = members.iter().zip(0..).map(|((kv, table), rank)| async move {
        sleep(ms(rank * 300)).await;
        for _ in 0..1000 {
            table.push(&[0, 1, 2], &floats(&[1.0; 3])).await.unwrap();
        }
        kv.barrier().await.unwrap();
        all(table).await
    });
    let stall = async {
        for dark in [true, false].repeat(4) {
            rig.cluster.set_dark(3, dark);
            sleep(ms(if dark { 1000 } else { 50 })).await;
        }
    };
    assert_eq!(tokio::join!(stall, join_all(work)).1, [[4000.0; 3]; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_dies_or_leaves_is_named_at_once_and_can_rejoin() {
    for (dies, word, within) in [(true, "died", 30_000), (false, "left", 1000)] {
        let rig = Rig::new(2, 3).await;
        let (a, b, c) = tokio::join!(rig.client(0), rig.client(1), rig.client(2));
        let go = async {
            // Longer than any timeout but the barrier's own.
            sleep(ms(100_000)).await;
            if dies {
                rig.cluster.set_dark(CLIENT + 2, true);
            } else {
                c.clone().close().await.unwrap();
            }
            Instant::now()
        };
        let (first, second, gone) = tokio::join!(a.barrier(), b.barrier(), go);
        assert!(gone.elapsed() < ms(within));
        for result in [first, second] {
            assert_eq!(fails(result, ErrorKind::PeerLost, &["rank 2", word]).rank(), Some(2));
        }
        let c = rig.client_on(CLIENT + 3, 2).await.unwrap();
        try_join_all([a.barrier(), b.barrier(), c.barrier()]).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn one_timeout_fails_the_barrier_for_all_and_no_arrival_carries_over() {
    let rig = Rig::new(1, 3).await;
    let (a, b, c) = tokio::join!(rig.client(0), rig.client(1), rig.client(2));
    let (first, second) = tokio::join!(a.barrier_among(0..3, ms(1000)), b.barrier());
    for result in [first, second, c.barrier().await] {
        assert_eq!(fails(result, ErrorKind::TimedOut, &["missing: 2"]).rank(), Some(0));
    }
    for late in 0..3 {
        let began = Instant::now();
        let arrivals = [&a, &b, &c].into_iter().zip(0..).map(|(kv, rank)| async move {
            sleep(ms(if rank == late { 5000 } else { 0 })).await;
            kv.barrier().await.unwrap();
            assert!(began.elapsed() >= ms(5000), "rank {rank} did not wait for {late}");
        });
        join_all(arrivals).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_overtakes_the_end_of_the_last_is_the_next_arrival() {
    let rig = Rig::new(1, 2).await;
    let (a, b) = tokio::join!(rig.client(0), rig.client(1));
    let again = async {
        sleep(ms(1000)).await;
        a.barrier().await
    };
    let other = async {
        sleep(ms(2000)).await;
        (b.barrier().await, b.barrier().await)
    };
    let (first, second, (missed, met)) = tokio::join!(a.barrier(), again, other);
    for result in [first, missed] {
        assert_eq!(fails(result, ErrorKind::Aborted, &["stopped waiting"]).rank(), Some(0));
    }
    second.and(met).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_barrier_waits_for_its_own_ranks_only() {
    let rig = Rig::new(1, 3).await;
    let (a, c) = tokio::join!(rig.client(0), rig.client(2));
    tokio::try_join!(a.barrier_among([0, 2], ms(1000)), c.barrier_among([2, 0], ms(1000))).unwrap();
    fails(a.barrier_among([1, 2], ms(1000)).await, ErrorKind::InvalidInput, &["rank 0"]);
    fails(a.barrier_among([0, 3], ms(1000)).await, ErrorKind::InvalidInput, &["rank 3"]);
    fails(rig.client_on(CLIENT + 5, 2).await, ErrorKind::AlreadyExists, &["rank 2"]);
}

#[tokio::test(start_paused = true)]
async fn an_unseen_failed_push_fails_the_barrier_for_all() {
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| picky(ServerConfig::new(2))).await;
    let (a, b) = tokio::join!(rig.client(0), rig.client(1));
    b.create(picky_column(1)).await.unwrap().push(&[0], &floats(&[-1.0])).await.unwrap();
    let (first, second) = tokio::join!(a.barrier(), b.barrier());
    assert_eq!(fails(first, ErrorKind::Aborted, &["panicked"]).rank(), Some(1));
    fails(second, ErrorKind::Aborted, &["panicked"]);
    tokio::try_join!(a.barrier(), b.barrier()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_that_never_reaches_the_server_still_counts() {
    for cut_off in [false, true] {
        let rig = Rig::new(1, 2).await;
        let (a, b) = tokio::join!(rig.client(0), rig.client(1));
        rig.cluster.set_dark(CLIENT + 1, true);
        let lost = async {
            // Given up before the connection is, or ended by its loss.
            let limit = ms(if cut_off { 100_000 } else { 10 });
            let outcome = tokio::time::timeout(limit, b.barrier()).await;
            assert!(!matches!(outcome, Ok(Ok(()))));
        };
        let mend = async {
            sleep(ms(22_000)).await;
            rig.cluster.set_dark(CLIENT + 1, false);
        };
        tokio::join!(lost, mend);
        sleep(ms(10_000)).await;

        let calls = async |kv: &Client, count| {
            let mut passed = Vec::new();
            for _ in 0..count {
                passed.push(kv.barrier_within(ms(5000)).await.is_ok());
            }
            passed
        };
        let (first, second) = tokio::join!(calls(&a, 3), calls(&b, 2));
        assert_eq!((first, second), (vec![false, true, true], vec![true, true]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_server_0_and_a_lost_member_0_have_different_roles() {
    let mut rig = Rig::new(1, 2).await;
    let (_a, b) = tokio::join!(rig.client(0), rig.client(1));
    rig.cluster.set_dark(CLIENT, true);
    let error = b.barrier().await.unwrap_err();
    assert_eq!((error.role(), error.rank()), (Some(Role::Member), Some(0)));

    let _a = rig.client_on(CLIENT + 2, 0).await.unwrap();
    let restart = async {
        sleep(ms(1000)).await;
        rig.restart(0, ServerConfig::new(2)).await;
    };
    let error = tokio::join!(b.barrier(), restart).0.unwrap_err();
    assert_eq!((error.role(), error.rank()), (Some(Role::Server), Some(0)));
}
