//! An elastic group loses members, and goes on.

use super::*;

/// Has the members in `groups` sum twice, and returns each one's contributors or error.
async fn sum_twice(groups: &[Group]) -> Vec<Result<[Vec<u32>; 2]>> {
    on_all(groups, async |group, _| {
        Ok([checked_sum(group, LARGE).await?, checked_sum(group, 9).await?])
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn survivors_agree_whenever_a_member_is_killed_the_first_too() {
    let mut counted_the_dead = 0;
    for (lost, millis) in
        [0, 3].into_iter().flat_map(|lost| (0..130).step_by(10).map(move |ms| (lost, ms)))
    {
        let cluster = cluster();
        let groups = elastic(&cluster, 4).await;
        let survivors = Vec::from_iter((0..4).filter(|&rank| rank != lost));
        let (ended, start) = (std::cell::Cell::new(ms(0)), Instant::now());
        let sums = on_all(&groups, async |group, rank| {
            let contributors = checked_sum(group, LARGE).await;
            if rank != lost {
                ended.set(start.elapsed());
            }
            contributors
        });
        let (mut sums, ()) = tokio::join!(sums, async {
            sleep(ms(millis)).await;
            kill(&cluster, lost);
        });
        let _ = sums.remove(lost as usize);
        let sums = Vec::from_iter(sums.into_iter().map(Result::unwrap));
        assert!(
            sums.iter().all(|sum| *sum == sums[0]) && ended.get() < ms(5500),
            "{sums:?}, {ended:?}"
        );
        counted_the_dead += usize::from(sums[0] != survivors);
        goes_on(survivors.iter().map(|&rank| &groups[rank as usize]), &survivors).await;
    }
    assert!((1..25).contains(&counted_the_dead), "{counted_the_dead}");
}

#[tokio::test(start_paused = true)]
async fn a_second_member_may_die_during_the_recovery() {
    for millis in (3950..4400).step_by(30) {
        let cluster = cluster();
        let groups = elastic(&cluster, 5).await;
        kill(&cluster, 4);
        let (sums, ()) = tokio::join!(sum_twice(&groups[..4]), async {
            sleep(ms(millis)).await;
            kill(&cluster, 0);
        });
        let sums = Vec::from_iter(sums.into_iter().skip(1).map(Result::unwrap));
        assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
        goes_on(&groups[1..4], &[1, 2, 3]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_was_cut_off_is_told_that_it_is_out_and_keeps_its_input() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    cluster.set_dark(host(0), true);
    let mut own = tensor(input(0, LARGE));
    let call = groups[0].all_reduce(&mut own, ReduceOp::Sum);
    goes_on(&groups[1..], &[1, 2]).await;
    cluster.set_dark(host(0), false);
    let start = Instant::now();
    fails(
        call.await,
        ErrorKind::Evicted,
        &["have gone on", "may or may not have counted", "join again"],
    );
    assert!(start.elapsed() < ms(5000) && values::<f32>(&mut own) == input(0, LARGE));
    goes_on(&groups[1..], &[1, 2]).await;
}

#[tokio::test(start_paused = true)]
async fn of_two_halves_only_that_with_the_first_member_goes_on() {
    let cluster = cluster();
    let groups = elastic(&cluster, 4).await;
    for (from, to) in [(0, 1), (0, 2), (3, 1), (3, 2)] {
        set_cut(&cluster, from, to, true);
        set_cut(&cluster, to, from, true);
    }
    let start = Instant::now();
    for (rank, result) in sum_twice(&groups).await.into_iter().enumerate() {
        match rank {
            0 | 3 => assert_eq!(result.unwrap(), [[0, 3]; 2]),
            _ => drop(fails(result, ErrorKind::Evicted, &["no quorum for 60s", "ranks 0 and 3"])),
        }
    }
    assert!(start.elapsed() < ms(85_000));
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_all_links_that_outlasts_the_connections_loses_nobody() {
    let cluster = cluster();
    let groups = elastic(&cluster, 4).await;
    (1..=4).for_each(|host| cluster.set_dark(host, true));
    tokio::join!(goes_on(&groups, &[0, 1, 2, 3]), async {
        sleep(ms(45_000)).await;
        (1..=4).for_each(|host| cluster.set_dark(host, false));
    });
}

#[tokio::test(start_paused = true)]
async fn a_link_that_fails_one_way_costs_one_member_which_cannot_come_back_until_it_heals() {
    for (from, to) in [(0, 2), (2, 0), (1, 2)] {
        let cluster = cluster();
        let groups = elastic(&cluster, 4).await;
        set_cut(&cluster, from, to, true);
        let mut sums = sum_twice(&groups).await;
        fails(sums.remove(2), ErrorKind::Evicted, &[]);
        assert!(sums.into_iter().all(|sum| sum.unwrap() == [[0, 1, 3]; 2]));

        let config = GroupConfig::new(4).elastic(true).join_timeout(ms(60_000));
        let rejoin = Group::join(
            &cluster.endpoint(host(2)),
            cluster.any_port(host(2)),
            [address(&cluster, 3)],
            config,
        )
        .await;
        fails(rejoin, ErrorKind::TimedOut, &[&format!("cannot reach rank {}", from.min(to))]);
        goes_on([0, 1, 3].map(|rank| &groups[rank]), &[0, 1, 3]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn members_leave_one_by_one_at_once_even_the_first_of_two() {
    let groups = elastic(&cluster(), 3).await;
    let start = Instant::now();
    tokio::join!(groups[0].leave(), goes_on(&groups[1..], &[1, 2]));
    tokio::join!(groups[1].leave(), goes_on(&groups[2..], &[2]));
    groups[2].leave().await;
    assert!(start.elapsed() < ms(1000));
    fails(groups[0].barrier().await, ErrorKind::Closed, &["has left"]);
}

#[tokio::test(start_paused = true)]
async fn an_operation_whose_root_is_lost_fails_and_parts_for_the_lost_go_nowhere() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    kill(&cluster, 1);
    on_all([&groups[0], &groups[2]], async |group, rank| {
        let mut own = tensor([rank]);
        let broadcast = group.broadcast(&mut own, 1);
        let parts = group.all_to_all((0..3).map(|to| Tensor::from(vec![10 * rank + to])));
        fails(broadcast.await, ErrorKind::PeerLost, &["lost its root", "ranks 0 and 2"]);
        assert_eq!(received::<u32>(parts.await), [[rank], [20 + rank]]);
        assert_eq!((values::<u32>(&mut own), group.size()), (vec![rank], 2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn with_a_witness_either_of_two_members_survives_the_other() {
    for (lost, comes_after) in [(0, 0), (1, 0), (0, 10_000)] {
        let cluster = cluster();
        let witness = async {
            sleep(ms(comes_after)).await;
            let endpoint = cluster.endpoint(host(2));
            Group::witness(
                &endpoint,
                address(&cluster, 2),
                [address(&cluster, 1)],
                GroupConfig::new(2),
            )
            .await
            .unwrap();
        };
        tokio::join!(witness, async {
            sleep(ms(100)).await;
            let groups = elastic(&cluster, 2).await;
            sleep(ms(comes_after + 2000)).await;
            goes_on(&groups, &[0, 1]).await;
            cluster.set_dark(host(lost), true);
            let survivor = &groups[1 - lost as usize];
            let left = [1 - lost];
            let (out, ()) =
                tokio::join!(groups[lost as usize].barrier(), goes_on([survivor], &left));
            fails(out, ErrorKind::Evicted, &["and a witness"]);
            survivor.leave().await;
        });
    }
}

#[tokio::test(start_paused = true)]
async fn witnesses_that_lose_a_link_to_the_only_member_do_not_end_its_group() {
    for seed in 0..4 {
        let cluster = Cluster::simulated(seed, 0.0);
        let groups = elastic(&cluster, 1).await;
        let witness = async |rank| {
            let endpoint = cluster.endpoint(host(rank));
            let meet = [address(&cluster, 0)];
            Group::witness(&endpoint, address(&cluster, rank), meet, GroupConfig::new(1)).await
        };
        tokio::select! {
            ended = join_all([1, 2].map(witness)) => panic!("{ended:?}"),
            () = async {
                sleep(ms(5000)).await;
                set_cut(&cluster, 0, 1 + seed as u32 % 2, true);
                sleep(ms(100_000)).await;
                goes_on(&groups, &[0]).await;
            } => {}
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_subgroup_can_be_made_after_tries_before_and_after_the_links_were_known_to_be_down() {
    let cluster = cluster();
    let groups = elastic(&cluster, 4).await;
    (1..=4).for_each(|host| cluster.set_dark(host, true));
    assert!(groups[1].subgroup(&[0, 1]).await.is_err());
    sleep(ms(5000)).await;
    fails(groups[0].subgroup(&[0, 1]).await, ErrorKind::PeerLost, &["rank 1"]);
    (1..=4).for_each(|host| cluster.set_dark(host, false));
    goes_on(&groups, &[0, 1, 2, 3]).await;
    let pair = on_all(&groups[..2], async |group, _| group.subgroup(&[0, 1]).await.unwrap()).await;
    goes_on(&pair, &[0, 1]).await;
}
