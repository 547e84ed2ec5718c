//! Founding a group.

use std::io;

use tensorduct::{ClusterKey, Credentials, Endpoint};

use super::*;

#[tokio::test(start_paused = true)]
async fn processes_that_all_pass_one_list_get_ranks_in_the_order_of_their_addresses() {
    for seed in 0..6 {
        let cluster = Cluster::simulated(seed, 0.02);
        let joins = (0..4).map(async |rank| {
            sleep(ms((u64::from(rank) * 1700 + seed * 900) % 5000)).await;
            join(&cluster, rank, &[0, 1, 3], GroupConfig::new(4).elastic(seed % 2 == 0))
                .await
                .unwrap()
        });
        let groups = join_all(joins).await;
        assert!((0..).zip(&groups).all(|(rank, group)| group.rank() == Some(rank)));
        goes_on(&groups, &[0, 1, 2, 3]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn more_processes_than_the_size_found_one_group_and_never_a_second() {
    for seed in 0..6 {
        let cluster = Cluster::simulated(seed, 0.02);
        let config = GroupConfig::new(2).elastic(true);
        let joins = (0..6).map(|rank| join(&cluster, rank, &[0, 1], config.clone()));
        let groups = Vec::from_iter(join_all(joins).await.into_iter().map(Result::unwrap));
        assert_eq!(groups.iter().filter_map(Group::rank).count(), 2);
        let all_in = groups.iter().map(async |group| {
            while group.sync([("none", &mut tensor([0]))]).await.unwrap().count() < 6 {}
        });
        join_all(all_in).await;
        goes_on(&groups, &[0, 1, 2, 3, 4, 5]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_be_dialled_founds_admits_and_comes_through_an_outage() {
    for hidden in [1, 2] {
        let cluster = cluster();
        cluster.network().darken_port(address(&cluster, hidden));
        let joins = (0..3).map(async |rank| {
            sleep(ms(1000) * rank).await;
            join(&cluster, rank, &[0], GroupConfig::new(3).rank(rank).elastic(true)).await.unwrap()
        });
        let mut groups = join_all(joins).await;
        groups.push(join(&cluster, 3, &[0], GroupConfig::new(3).elastic(true)).await.unwrap());
        let all_in = groups.iter().map(async |group| {
            while group.sync([("none", &mut tensor([0]))]).await.unwrap().count() < 4 {}
        });
        join_all(all_in).await;
        (1..=4).for_each(|host| cluster.set_dark(host, true));
        sleep(ms(30_000)).await;
        (1..=4).for_each(|host| cluster.set_dark(host, false));
        goes_on(&groups, &[0, 1, 2, 3]).await;
        let subgroups =
            on_all(&groups[1..], async |group, _| group.subgroup(&[1, 2, 3]).await.unwrap());
        goes_on(&subgroups.await, &[0, 1, 2]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_process_that_restarts_before_the_founding_takes_its_own_place() {
    let cluster = cluster();
    let member = async |rank, millis| {
        sleep(ms(millis)).await;
        join(&cluster, rank, &[0], GroupConfig::new(3).rank(rank)).await.unwrap()
    };
    let restarted = async {
        let mut first = Box::pin(member(1, 0));
        assert!(timeout(ms(1000), &mut first).await.is_err());
        kill(&cluster, 1);
        member(1, 0).await
    };
    let groups: [_; 3] = tokio::join!(member(0, 0), restarted, member(2, 1100)).into();
    goes_on(&groups, &[0, 1, 2]).await;
}

#[tokio::test(start_paused = true)]
async fn one_fixed_group_can_follow_another_on_the_same_ports() {
    let cluster = cluster();
    let member = async |rank| {
        let endpoint = cluster.endpoint(host(rank));
        for _ in 0..3 {
            let config = GroupConfig::new(3).rank(rank);
            let group =
                Group::join(&endpoint, address(&cluster, rank), [address(&cluster, 0)], config);
            let group = group.await.unwrap();
            assert_eq!(checked_sum(&group, 5).await.unwrap(), [0, 1, 2]);
            sleep(ms(2000) * (2 - rank)).await;
            group.leave().await;
        }
    };
    join_all([0, 1, 2].map(member)).await;
}

#[tokio::test(start_paused = true)]
async fn settings_that_conflict_fail_all_at_once() {
    for (odd, words) in [
        (GroupConfig::new(3).rank(1), "two processes have rank 1"),
        (GroupConfig::new(4).rank(2), "a group of size"),
        (GroupConfig::new(3).rank(2).elastic(true), "an elastic"),
    ] {
        let (cluster, start) = (cluster(), Instant::now());
        let usual = |rank| join(&cluster, rank, &[0], GroupConfig::new(3).rank(rank));
        let late = async {
            sleep(ms(1000)).await;
            join(&cluster, 2, &[0], odd).await
        };
        for result in <[_; 3]>::from(tokio::join!(usual(0), usual(1), late)) {
            fails(result, ErrorKind::InvalidInput, &[words]);
        }
        assert!(start.elapsed() < ms(2000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_join_that_cannot_succeed_says_why() {
    let cluster = cluster();
    let config = |rank| GroupConfig::new(4).rank(rank).join_timeout(ms(10_000));
    let (first, third) =
        tokio::join!(join(&cluster, 0, &[0], config(0)), join(&cluster, 2, &[0], config(2)));
    for result in [first, third] {
        fails(result, ErrorKind::TimedOut, &["within 10s", "2 of its 4", "without ranks 1 and 3"]);
    }
    cluster.network().set_send_error(cluster.ip(host(4)), Some(io::ErrorKind::NetworkUnreachable));
    fails(
        join(&cluster, 4, &[5], config(1)).await,
        ErrorKind::TimedOut,
        &["10.0.0.6:1", "unreachable"],
    );

    let cluster = super::cluster();
    let _running = fixed(&cluster, 2).await;
    let late = join(&cluster, 2, &[0], config(1)).await;
    fails(late, ErrorKind::TimedOut, &["a fixed group of this name is running"]);
    let other_name = join(&cluster, 3, &[0], config(1).name("other")).await;
    fails(other_name, ErrorKind::TimedOut, &["no service", "other"]);
    let mut stranger = cluster.clone();
    stranger.credentials = Credentials::from_key(ClusterKey::generate().unwrap());
    fails(join(&stranger, 4, &[0], config(1)).await, ErrorKind::Authentication, &[]);
}

#[tokio::test]
async fn bad_settings_and_a_name_in_use_are_refused() {
    let endpoint = Endpoint::new(Cluster::loopback().credentials).unwrap();
    let join = |listen: String, config| Group::join(&endpoint, listen, [""; 0], config);
    for (config, words) in [
        (GroupConfig::new(0), "from 1 to 1024"),
        (GroupConfig::new(1025), "from 1 to 1024"),
        (GroupConfig::new(2).rank(2), "has no rank 2"),
        (GroupConfig::new(2).min_size(3), "minimum size 3"),
        (GroupConfig::new(1).name("n".repeat(201)), "201 bytes"),
    ] {
        fails(join("127.0.0.1:0".into(), config).await, ErrorKind::InvalidInput, &[words]);
    }
    let alone = join("127.0.0.1:0".into(), GroupConfig::new(1)).await.unwrap();
    let again = join(alone.local_addr().to_string(), GroupConfig::new(1)).await;
    fails(again, ErrorKind::AlreadyExists, &["another name"]);
    endpoint.shutdown().await;
    fails(alone.barrier().await, ErrorKind::Closed, &["shut down"]);
}

#[tokio::test(start_paused = true)]
async fn processes_that_are_slow_to_reach_each_other_do_not_found_two_groups() {
    for seed in 0..12 {
        let cluster = Cluster::simulated(seed, 0.0);
        let apart = |cut| {
            for (near, far) in [(1, 2), (1, 3), (2, 1), (3, 1)] {
                set_cut(&cluster, near, far, cut);
            }
        };
        apart(true);
        let joins =
            (0..4).map(|rank| join(&cluster, rank, &[0], GroupConfig::new(2).elastic(true)));
        let (groups, ()) = tokio::join!(join_all(joins), async {
            sleep(ms(500)).await;
            apart(false);
        });
        assert_eq!(groups.iter().filter_map(|group| group.as_ref().unwrap().rank()).count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_process_that_may_not_found_waits_for_a_group_and_hinders_no_founding() {
    let cluster = cluster();
    let config = GroupConfig::new(1).elastic(true);
    let only_joins = config.clone().may_found(false).join_timeout(ms(20_000));
    fails(
        join(&cluster, 1, &[0], only_joins.clone()).await,
        ErrorKind::TimedOut,
        &["no running group"],
    );
    let (joined, founder) =
        tokio::join!(join(&cluster, 2, &[0], only_joins), join(&cluster, 0, &[2], config));
    assert_eq!((joined.unwrap().rank(), founder.unwrap().rank()), (None, Some(0)));
}
