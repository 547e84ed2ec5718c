//! What the controller makes of links that it has never seen.

use tensorduct::Congestion;

use super::*;

#[tokio::test(start_paused = true)]
async fn it_fills_a_link_and_spares_its_queue_in_spite_of_loss_and_reordering() {
    let links = [(10.0, 300, 0.0), (20.0, 10, 0.03), (50.0, 80, 0.01), (200.0, 30, 0.0)];
    for (seed, (mbit, millis, loss)) in (0..).zip(links) {
        let cluster =
            Cluster::over(seed, Link { loss, reorder: 0.02, ..Link::new(mbit, ms(millis)) });
        let (mut near, mut far) = pipe(&cluster, Config::default()).await;
        let bytes = (mbit * millis.max(40) as f64 * 4000.0) as u32;
        carry(&mut near, &mut far, bytes / 2).await;
        let used = share(bytes, carry(&mut near, &mut far, bytes).await, mbit);
        let counts = cluster.network().counts();
        assert!(
            used > 0.8 && counts.overflowed * 33 < counts.offered,
            "{mbit}: {used}, {counts:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn it_keeps_its_estimate_across_a_silence() {
    let cluster = Cluster::over(1, Link::new(100.0, ms(50)));
    let (mut near, mut far) = pipe(&cluster, Config::default()).await;
    carry(&mut near, &mut far, 8_000_000).await;
    sleep(ms(60_000)).await;
    assert!(share(3_000_000, carry(&mut near, &mut far, 3_000_000).await, 100.0) > 0.8);
}

/// Some 40 packets of each message's last round trip are lost, so most messages would lose a repair.
#[tokio::test(start_paused = true)]
async fn the_last_repairs_of_a_message_seldom_need_repair() {
    let cluster = Cluster::over(7, Link { loss: 0.025, ..Link::new(200.0, ms(100)) });
    // A lane that is being tried slows the message that it helps to carry.
    let (mut near, mut far) = pipe(&cluster, Config::default().lanes(1)).await;
    carry(&mut near, &mut far, 20_000_000).await;
    let mut times = Vec::new();
    for _ in 0..15 {
        sleep(ms(500)).await;
        times.push(carry(&mut near, &mut far, 2_000_000).await);
    }
    // 83 ms to send, 50 to cross, and one round trip of repair.
    assert!(times.iter().filter(|&&time| time > ms(290)).count() <= 3, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn it_follows_a_link_that_slows_goes_dark_and_speeds_up() {
    let cluster = Cluster::over(2, Link::new(80.0, ms(40)));
    let (mut near, mut far) = pipe(&cluster, Config::default()).await;
    let darkness = async {
        sleep(ms(700)).await;
        cluster.set_dark(1, true);
        sleep(ms(3000)).await;
        cluster.set_dark(1, false);
    };
    tokio::join!(carry(&mut near, &mut far, 12_000_000), darkness);
    for mbit in [80.0, 40.0, 5.0, 60.0] {
        cluster.network().set_link(Link::new(mbit, ms(40)));
        let second = (mbit * 125_000.0) as u32;
        carry(&mut near, &mut far, 5 * second).await;
        let before = cluster.network().counts();
        let used = share(second, carry(&mut near, &mut far, second).await, mbit);
        let (overflowed, round_trip) =
            (cluster.network().counts().overflowed - before.overflowed, near.stats().round_trip());
        assert!(
            used > 0.8 && overflowed < 10 && round_trip < ms(65),
            "{mbit}: {used}, {overflowed}, {round_trip:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn it_recovers_from_a_longer_route_and_backs_off_behind_a_policer() {
    let policer = Link { queue: ms(3), ..Link::new(8.0, ms(40)) };
    for after in [Link::new(30.0, ms(200)), Link::new(30.0, ms(100)), policer] {
        let cluster = Cluster::over(5, Link::new(30.0, ms(40)));
        let (mut near, mut far) = pipe(&cluster, Config::default()).await;
        near.send(Message::new().with_tensor("x", vec![0_u8; 120_000_000].into())).await.unwrap();
        let watch = async {
            sleep(ms(2000)).await;
            cluster.network().set_link(after);
            sleep(ms(20_000)).await;
            let before = cluster.network().counts();
            let sent = near.stats().bytes_sent();
            sleep(ms(4000)).await;
            let (now, sent) = (cluster.network().counts(), near.stats().bytes_sent() - sent);
            (
                share(sent as u32, ms(4000), after.mbit),
                (now.overflowed - before.overflowed) as f64 * 1452.0 / sent as f64,
            )
        };
        tokio::select! {
            _ = far.recv() => panic!("more arrived than the link can carry"),
            (used, dropped) = watch => assert!(used > 0.6 && dropped < 0.06, "{after:?}: {used}, {dropped}"),
        }
    }
}

/// Each row is a link and what it turns into, in two steps. The buffers are so deep that loss gives no warning.
#[tokio::test(start_paused = true)]
async fn it_ends_with_a_short_queue_after_a_deep_link_slows_or_its_route_grows_manyfold() {
    let deep = |mbit, millis| Link { queue: ms(2000), ..Link::new(mbit, ms(millis)) };
    let changes = [
        [30.0, 17.0, 17.0].map(|mbit| deep(mbit, 40)),
        [30.0, 15.0, 7.5].map(|mbit| deep(mbit, 40)),
        [30.0, 5.0, 5.0].map(|mbit| deep(mbit, 40)),
        [2, 80, 80].map(|millis| deep(20.0, millis)),
    ];
    for [before, between, after] in changes {
        let cluster = Cluster::over(8, before);
        let (mut near, mut far) = pipe(&cluster, Config::default()).await;
        near.send(Message::new().with_tensor("x", vec![0_u8; 120_000_000].into())).await.unwrap();
        let watch = async {
            sleep(ms(2000)).await;
            cluster.network().set_link(between);
            sleep(ms(10_000)).await;
            cluster.network().set_link(after);
            sleep(ms(12_000)).await;
            let (sent, mut round_trips) = (near.stats().bytes_sent(), Vec::new());
            for _ in 0..9 {
                sleep(ms(1000)).await;
                round_trips.push(near.stats().round_trip());
            }
            round_trips.sort();
            (share((near.stats().bytes_sent() - sent) as u32, ms(9000), after.mbit), round_trips[4])
        };
        tokio::select! {
            _ = far.recv() => panic!("more arrived than the link can carry"),
            (used, round_trip) = watch => assert!(
                used > 0.8 && round_trip < after.round_trip * 2,
                "{after:?}: {used}, {round_trip:?}"
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_flow_and_a_rival_each_get_a_share() {
    for rival in [Congestion::Model, Congestion::Cubic] {
        let cluster = Cluster::over(3, Link::new(40.0, ms(40)));
        let (mut first, mut first_far) = pipe(&cluster, Config::default().congestion(rival)).await;
        let (mut late, mut late_far) = pipe(&cluster, Config::default()).await;
        let join = async {
            sleep(ms(1500)).await;
            carry(&mut late, &mut late_far, 20_000_000).await
        };
        let (first, late) = tokio::join!(carry(&mut first, &mut first_far, 25_000_000), join);
        // Whichever ends first had less than three quarters of the link while both ran.
        let shares =
            [share(25_000_000 - 6_500_000, first - ms(1500), 40.0), share(20_000_000, late, 40.0)];
        assert!(shares.iter().all(|&share| share < 0.72), "beside {rival:?}: {shares:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn cubic_can_be_chosen_and_takes_loss_for_congestion() {
    let mut times = Vec::new();
    for congestion in [Congestion::Model, Congestion::Cubic] {
        let cluster = Cluster::over(4, Link { loss: 0.01, ..Link::new(100.0, ms(50)) });
        let (mut near, mut far) = pipe(&cluster, Config::default().congestion(congestion)).await;
        times.push(carry(&mut near, &mut far, 6_000_000).await);
    }
    assert!(times[0] * 3 < times[1], "{times:?}");
}

/// A pause of either process looks the same to QUIC as this spell of delay.
#[tokio::test(start_paused = true)]
async fn an_inflated_round_trip_does_not_stretch_the_liveness_timeout() {
    let cluster = Cluster::over(6, Link::new(100.0, ms(20)));
    let (mut near, mut far) = pipe(&cluster, Config::default()).await;
    cluster.network().set_link(Link::new(100.0, ms(15_000)));
    carry(&mut near, &mut far, 4000).await;
    sleep(ms(12_000)).await;
    assert!(near.stats().round_trip() > ms(1500));
    cluster.set_dark(1, true);
    // What was on its way still arrives.
    let lost =
        tokio::time::timeout(ms(7500 + 22_000), near.recv()).await.expect("it waits too long");
    fails(lost, ErrorKind::PeerLost, &["stopped answering"]);
}
