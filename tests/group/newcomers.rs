//! Processes join a running group, and get its state.

use super::*;

fn config() -> GroupConfig {
    GroupConfig::new(3).elastic(true)
}

/// A model and its step.
struct State(TensorMut, TensorMut);

impl State {
    fn new(seed: u32) -> Self {
        Self(tensor(input(seed, 4 * LARGE)), tensor([u64::from(seed)]))
    }

    async fn sync(&mut self, group: &Group) -> Result<Outcome> {
        group.sync([("weights", &mut self.0), ("step", &mut self.1)]).await
    }

    fn is(&mut self, seed: u32) -> bool {
        values::<f32>(&mut self.0) == input(seed, 4 * LARGE)
            && values::<u64>(&mut self.1) == [u64::from(seed)]
    }
}

/// Has `members`, whose state is that of seed 7, sync until there are `size` of them.
async fn admit_until(members: &[Group], size: usize) {
    on_all(members, async |group, _| {
        let mut state = State::new(7);
        while state.sync(group).await.unwrap().count() < size {
            sleep(ms(200)).await;
        }
        assert!(state.is(7));
    })
    .await;
}

/// Joins from the host of `rank`, and syncs until there are `size` members.
async fn newcomer(cluster: &Cluster, rank: u32, meet: &[u32], size: usize) -> Group {
    let group = join(cluster, rank, meet, config()).await.unwrap();
    assert_eq!(group.rank(), None);
    let mut state = State::new(0);
    let outcome = state.sync(&group).await.unwrap();
    assert!(state.is(7) && outcome.newcomers().contains(&group.rank().unwrap()));
    if outcome.count() < size {
        admit_until(std::slice::from_ref(&group), size).await;
    }
    group
}

#[tokio::test(start_paused = true)]
async fn a_sync_without_a_newcomer_takes_one_round_trip_and_moves_nothing() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    sleep(ms(1000)).await;
    let (start, before) = (Instant::now(), cluster.network().counts().offered);
    on_all(&groups, async |group, rank| {
        let mut state = State::new(rank);
        assert!(state.sync(group).await.unwrap().newcomers().is_empty() && state.is(rank));
    })
    .await;
    assert!(start.elapsed() < ms(25) && cluster.network().counts().offered < before + 40);
}

#[tokio::test(start_paused = true)]
async fn newcomers_join_through_any_member_and_draw_the_state_from_several() {
    // One link would need 9.6 s for the state.
    let cluster = Cluster::over(1, Link::new(2.0, ms(20)));
    let mut groups = elastic(&cluster, 3).await;
    let start = Instant::now();
    let (first, second, ()) = tokio::join!(
        newcomer(&cluster, 3, &[2], 4),
        async { newcomer(&cluster, 4, &[1], 4).await },
        admit_until(&groups, 4)
    );
    assert!(start.elapsed() < ms(5000), "{:?}", start.elapsed());
    groups.extend([first, second]);
    goes_on(&groups, &[0, 1, 2, 3, 4]).await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_restarts_on_its_port_joins_as_new_though_it_knows_only_its_own_address() {
    for pause in [0, 30_000] {
        let cluster = cluster();
        let mut groups = elastic(&cluster, 3).await;
        let _killed = groups.remove(0);
        kill(&cluster, 0);
        let restart = async {
            sleep(ms(pause)).await;
            newcomer(&cluster, 0, &[0], 3).await
        };
        let (restarted, ()) = tokio::join!(restart, admit_until(&groups, 3));
        groups.push(restarted);
        goes_on(&groups, &[0, 1, 2]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_evicted_member_joins_again_on_the_same_endpoint_and_port() {
    let cluster = cluster();
    let endpoint = cluster.endpoint(host(2));
    let join_again =
        || Group::join(&endpoint, address(&cluster, 2), [address(&cluster, 0)], config());
    let (groups, evicted) = tokio::join!(found(&cluster, 2, config()), join_again());
    cluster.set_dark(host(2), true);
    goes_on(&groups, &[0, 1]).await;
    cluster.set_dark(host(2), false);
    let evicted = evicted.unwrap();
    fails(evicted.barrier().await, ErrorKind::Evicted, &[]);
    let again = join_again().await.unwrap();
    fails(again.barrier().await, ErrorKind::InvalidInput, &["must first finish a sync"]);
    let mut state = State::new(0);
    let (synced, ()) = tokio::join!(state.sync(&again), admit_until(&groups, 3));
    assert!(synced.unwrap().newcomers() == [2] && state.is(7));
}

#[tokio::test(start_paused = true)]
async fn a_death_during_the_copy_disturbs_nobody_else() {
    for (size, lost) in [(1, 3), (3, 3), (3, 0)] {
        let cluster = Cluster::over(1, Link::new(10.0, ms(20)));
        let groups = elastic(&cluster, size).await;
        let joined = join(&cluster, 3, &[0], config()).await.unwrap();
        let mut state = State::new(0);
        let (synced, outcomes, ()) = tokio::join!(
            state.sync(&joined),
            on_all(&groups, async |group, _| {
                sleep(ms(100)).await;
                State::new(7).sync(group).await
            }),
            async {
                sleep(ms(500)).await;
                kill(&cluster, lost);
            }
        );
        // A sync may count a newcomer that was sent all of the state before it died.
        let everyone = Vec::from_iter(0..=size);
        let lost_rank = if lost == 3 { size } else { lost };
        let survivors = Vec::from_iter((0..=size).filter(|&rank| rank != lost_rank));
        let kept = (0..).zip(outcomes).filter(|&(rank, _)| rank != lost);
        let seen =
            Vec::from_iter(kept.map(|(_, outcome)| outcome.unwrap().contributors().to_vec()));
        assert!(
            seen.iter().all(|ranks| *ranks == seen[0]) && [survivors, everyone].contains(&seen[0])
        );
        assert!(synced.is_ok() == (lost != 3) && state.is(if lost == 3 { 0 } else { 7 }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_that_is_slow_unlike_the_members_or_gives_up_disturbs_nobody() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    let slow = join(&cluster, 3, &[0], config()).await.unwrap();
    let unlike = join(&cluster, 4, &[0], config()).await.unwrap();
    let hasty = join(&cluster, 5, &[0], config()).await.unwrap();
    assert!(timeout(ms(100), State::new(0).sync(&hasty)).await.is_err());
    let (mut weights, mut step) = (tensor([0.0_f32]), tensor([0_u64]));
    let refused = unlike.sync([("step", &mut step), ("weights", &mut weights)]);
    sleep(ms(100)).await;
    admit_until(&groups, 3).await;
    fails(
        refused.await,
        ErrorKind::InvalidInput,
        &["\"weights\": f32[1]", "\"weights\": f32[600004]"],
    );
    fails(State::new(0).sync(&hasty).await, ErrorKind::Closed, &["has left"]);
    goes_on(&groups, &[0, 1, 2]).await;

    join_all(groups.iter().map(Group::leave)).await;
    fails(State::new(0).sync(&slow).await, ErrorKind::Closed, &["the group has ended"]);
}

#[tokio::test(start_paused = true)]
async fn a_checked_sync_names_whose_state_differs_and_a_newcomer_never_gets_a_mixture() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    let state_of = |rank| State::new(if rank == 0 { 8 } else { 7 });
    on_all(&groups, async |group, rank| {
        let State(weights, step) = &mut state_of(rank);
        let checked = group.sync_checked([("weights", &mut *weights)]).await;
        fails(
            checked,
            ErrorKind::InvalidInput,
            &["state of rank 0 differs from that of ranks 1 and 2"],
        );
        let state = [("step", step)];
        let mixed = if rank == 1 { group.sync_checked(state) } else { group.sync(state) };
        fails(mixed.await, ErrorKind::InvalidInput, &["rank 1 called sync_checked"]);
        group.sync_checked([("same", &mut tensor([1, 2]))]).await.unwrap();
    })
    .await;
    let admit = on_all(&groups, async |group, rank| {
        sleep(ms(1000)).await;
        state_of(rank).sync(group).await.unwrap();
    });
    tokio::join!(newcomer(&cluster, 3, &[0], 4), admit);
}

#[tokio::test(start_paused = true)]
async fn below_its_least_size_a_group_waits_at_its_sync() {
    let cluster = cluster();
    let groups = found(&cluster, 3, config().min_size(3)).await;
    groups[2].leave().await;
    on_all(&groups[..2], async |group, _| {
        let waited = State::new(7).sync(&group.with_timeout(ms(5000))).await;
        fails(waited, ErrorKind::TimedOut, &["has 2 of its minimum of 3 members"]);
    })
    .await;
    let late = async {
        sleep(ms(100_000)).await;
        newcomer(&cluster, 5, &[1], 3).await
    };
    let counts =
        on_all(&groups[..2], async |group, _| State::new(7).sync(group).await.unwrap().count());
    assert_eq!(tokio::join!(counts, late).0, [3, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_whose_own_deadline_passes_leaves_and_the_members_go_on_waiting() {
    let cluster = cluster();
    let groups = found(&cluster, 3, config().min_size(3)).await;
    join_all(groups[1..].iter().map(Group::leave)).await;
    let hasty = join(&cluster, 3, &[0], config().min_size(3).timeout(ms(5000))).await.unwrap();
    let (mut state, mut own) = (State::new(7), State::new(0));
    let (waited, gave_up) =
        tokio::join!(timeout(ms(60_000), state.sync(&groups[0])), own.sync(&hasty));
    assert!(waited.is_err(), "{waited:?}");
    fails(gave_up, ErrorKind::TimedOut, &["has 2 of its minimum of 3 members"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_founded_anew_goes_on_from_the_state_of_a_survivor() {
    let cluster = cluster();
    let config = GroupConfig::new(2).elastic(true);
    let kept = cluster.endpoint(host(1));
    let join_kept =
        || Group::join(&kept, address(&cluster, 1), [address(&cluster, 0)], config.clone());
    let groups: [_; 2] =
        tokio::try_join!(join(&cluster, 0, &[1], config.clone()), join_kept()).unwrap().into();
    admit_until(&groups, 2).await;
    kill(&cluster, 0);
    fails(groups[1].barrier().await, ErrorKind::Evicted, &["no quorum"]);

    let (restarted, survivor) =
        tokio::try_join!(join(&cluster, 0, &[1], config.clone()), join_kept()).unwrap();
    assert_eq!((restarted.rank(), survivor.size()), (None, 1));
    let mut state = State::new(0);
    let survivors = [survivor];
    let (synced, ()) = tokio::join!(state.sync(&restarted), admit_until(&survivors, 2));
    assert!(synced.is_ok() && state.is(7));
}
