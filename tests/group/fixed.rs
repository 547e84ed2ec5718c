//! How a fixed group ends.

use tensorduct::Role;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_loss_fails_every_member_promptly_and_all_name_it() {
    for (lost, is_killed, limit) in [(0, true, 5000), (2, true, 5000), (1, false, 21_000)] {
        let cluster = cluster();
        let mut groups = fixed(&cluster, 4).await;
        let _lost = groups.remove(lost as usize);
        let start = Instant::now();
        if is_killed {
            kill(&cluster, lost)
        } else {
            cluster.set_dark(host(lost), true)
        }
        on_all(&groups, async |group, rank| {
            let result = if rank == 3 {
                group.recv(None, 0).await.map(drop)
            } else {
                checked_sum(group, LARGE).await.map(drop)
            };
            let error = fails(
                result,
                ErrorKind::PeerLost,
                &[&format!("rank {lost} (10.0.0.{}:", lost + 1)],
            );
            assert_eq!((error.rank(), error.role()), (Some(lost), Some(Role::Member)));
            fails(group.barrier().await, ErrorKind::PeerLost, &[&format!("rank {lost}")]);
        })
        .await;
        assert!(start.elapsed() < ms(limit));
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_fails_one_way_fails_all_members() {
    let cluster = cluster();
    let groups = fixed(&cluster, 3).await;
    set_cut(&cluster, 1, 2, true);
    for result in on_all(&groups, async |group, _| checked_sum(group, LARGE).await).await {
        assert_ne!(fails(result, ErrorKind::PeerLost, &[]).rank(), Some(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_done_may_leave_or_shut_down_while_the_others_finish() {
    for shuts_down in [false, true] {
        let cluster = Cluster::simulated(3, 0.01);
        let member = async |rank| {
            let endpoint = cluster.endpoint(host(rank));
            let config = GroupConfig::new(3).rank(rank);
            let group =
                Group::join(&endpoint, address(&cluster, rank), [address(&cluster, 0)], config);
            let group = group.await.unwrap();
            let mut copy = tensor(input(rank, 4 * LARGE));
            group.broadcast(&mut copy, 0).await.unwrap();
            assert!(values::<f32>(&mut copy) == input(0, 4 * LARGE));
            if shuts_down {
                endpoint.shutdown().await
            } else {
                group.leave().await
            }
            kill(&cluster, rank);
            fails(group.barrier().await, ErrorKind::Closed, &[]);
        };
        join_all([0, 1, 2].map(member)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn once_a_member_has_left_only_what_needs_it_fails() {
    let mut groups = fixed(&cluster(), 3).await;
    drop(groups.pop());
    sleep(ms(60_000)).await;
    groups[0].send(Tensor::from(vec![1_u8]), 1, 0).await.unwrap();
    assert_eq!(received::<u8>(groups[1].recv(None, 0).await), [[1]]);
    fails(groups[1].recv(2, 0).await, ErrorKind::PeerLost, &["rank 2", "has left"]);
    for result in on_all(&groups, async |group, _| group.barrier().await).await {
        fails(
            result,
            ErrorKind::Closed,
            &["rank 2", "left the group without finishing operation 1"],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_subgroup_is_not_waited_for_once_one_of_its_members_is_lost() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    kill(&cluster, 2);
    let start = Instant::now();
    fails(groups[0].subgroup(&[0, 2]).await, ErrorKind::PeerLost, &["rank 2"]);
    assert!(start.elapsed() < ms(8000));
}

#[tokio::test(start_paused = true)]
async fn a_subgroup_that_times_out_says_who_had_to_call_it_and_how_many_did() {
    let groups = fixed(&cluster(), 3).await;
    let alone = groups[0].with_timeout(ms(5000)).subgroup(&[0, 2]).await;
    fails(alone, ErrorKind::TimedOut, &["[0, 2] called subgroup", "within 5s", "1 of"]);
}
