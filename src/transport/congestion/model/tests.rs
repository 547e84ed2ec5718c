//! What the model makes of a simulated link. `tests/wan/congestion.rs` does the same through quinn.

mod simulation;

use std::time::Duration;

use simulation::{INITIAL_WINDOW, Link, PACKET, Simulation, Tcp};

use super::{Acks, Model};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// 50 Mbit/s and 40 ms. The path holds 172 packets, and so does its queue.
fn link() -> Link {
    Link::new(50.0, ms(40))
}

/// A flow that has had three seconds to settle on `link`.
fn settled_on(link: Link) -> Simulation {
    let mut simulation = Simulation::new(link);
    simulation.run(ms(3000));
    simulation
}

#[test]
fn it_finds_the_rate_of_a_link_within_ten_round_trips() {
    for (mbit, millis) in [(10.0, 300), (20.0, 10), (100.0, 40), (400.0, 100)] {
        let mut simulation = Simulation::new(Link::new(mbit, ms(millis)));
        simulation.run(ms(10 * millis));
        let report = simulation.run(ms(10 * millis));
        assert!(report.share > 0.97, "{mbit} Mbit/s, {millis} ms: {report:?}");
    }
}

#[test]
fn it_starts_faster_only_on_a_long_path_where_no_packet_waits() {
    let after_a_round = |round_trip: u64, wait: u64| {
        let mut model = Model::new(INITIAL_WINDOW, PACKET);
        for (now, bytes) in [(round_trip, 0), (round_trip + wait, INITIAL_WINDOW)] {
            let in_flight = INITIAL_WINDOW - bytes;
            let (now, sent) = (ms(now), Duration::ZERO);
            model.on_acks(Acks { now, sent, bytes, received: 0, in_flight, app_limited: false });
        }
        model.window() / INITIAL_WINDOW
    };
    assert_eq!([after_a_round(100, 1), after_a_round(100, 6), after_a_round(20, 1)], [3, 2, 2]);
}

#[test]
fn alone_it_fills_a_link_with_a_queue_of_a_few_milliseconds() {
    for (mbit, millis) in [(10.0, 300), (20.0, 10), (100.0, 40), (400.0, 1)] {
        // The queue is so deep that loss gives no warning.
        let link = Link { queue: ms(2000), ..Link::new(mbit, ms(millis)) };
        let mut simulation = Simulation::new(link);
        simulation.run(ms(30 * millis.max(10)));
        let report = simulation.run(ms(100 * millis.max(10)));
        assert!(report.share > 0.99, "{link:?}: {report:?}");
        assert!(report.mean_queue < ms(8), "{link:?}: {report:?}");
    }
}

#[test]
fn it_fills_a_link_that_loses_up_to_three_percent_at_random() {
    for loss in [0.01, 0.02, 0.03] {
        let report = settled_on(Link { loss, ..link() }).run(ms(10_000));
        assert!(report.share > 0.98, "{loss}: {report:?}");
        assert!(report.mean_queue < ms(8), "{loss}: {report:?}");
    }
}

#[test]
fn a_single_loss_is_taken_for_the_links_own_and_leaves_the_window_alone() {
    let Simulation { mut flow, now, .. } = settled_on(link());
    let before = flow.controller.window();
    assert!(flow.controller.on_loss(now, now - ms(45), PACKET));
    assert_eq!(flow.controller.window(), before);
}

#[test]
fn a_burst_of_loss_cuts_the_window_by_thirty_percent_and_only_once() {
    let Simulation { mut flow, now, .. } = settled_on(link());
    let before = flow.controller.window();
    for later in [ms(0), ms(20)] {
        assert!(!flow.controller.on_loss(now + later, now + later - ms(45), 150 * PACKET));
        assert_eq!((flow.controller.window() as f64 / before as f64 * 100.0).round(), 70.0);
    }
}

#[test]
fn an_ecn_mark_cuts_the_window_by_fifteen_percent_and_the_cut_lasts() {
    let mut simulation = settled_on(link());
    let before = simulation.window() as f64;
    let now = simulation.now;
    assert!(!simulation.flow.controller.on_loss(now, now - ms(45), 0));
    assert_eq!((simulation.window() as f64 / before * 100.0).round(), 85.0);

    let report = simulation.run(ms(300));
    assert!((report.largest_window as f64) < before * 0.9, "{report:?}");
}

#[test]
fn it_backs_off_under_lasting_heavy_loss_and_recovers_when_that_ends() {
    let mut simulation = settled_on(link());
    simulation.link.loss = 0.15;
    simulation.run(ms(3000));
    let report = simulation.run(ms(1000));
    assert!(report.share < 0.15, "{report:?}");

    // The longest wait for a probe is 128 round trips, or about 5 s.
    simulation.link.loss = 0.0;
    simulation.run(ms(7000));
    let report = simulation.run(ms(1000));
    assert!(report.share > 0.98, "{report:?}");
}

#[test]
fn it_loses_under_four_percent_to_a_queue_shorter_than_the_one_it_aims_for() {
    let report = settled_on(Link { queue: ms(3), ..link() }).run(ms(20_000));
    assert!(report.share > 0.9, "{report:?}");
    assert!(report.dropped < 0.04, "{report:?}");
}

#[test]
fn it_returns_to_a_short_queue_after_the_rate_halves() {
    for queue in [ms(40), ms(1000)] {
        let mut simulation = settled_on(Link { queue, ..link() });
        simulation.link.mbit /= 2.0;
        simulation.run(ms(4000));
        let report = simulation.run(ms(3000));
        assert!(report.share > 0.98, "{queue:?}: {report:?}");
        assert!(report.mean_queue < ms(8), "{queue:?}: {report:?}");
    }
}

#[test]
fn it_fills_the_link_within_a_second_after_the_rate_doubles() {
    let mut simulation = settled_on(link());
    simulation.link.mbit *= 2.0;
    simulation.run(ms(1000));
    let report = simulation.run(ms(2000));
    assert!(report.share > 0.98, "{report:?}");
    assert!(report.mean_queue < ms(8), "{report:?}");
}

#[test]
fn it_fills_the_link_again_after_the_route_gets_longer() {
    let mut simulation = settled_on(link());
    simulation.link.round_trip *= 3;
    simulation.run(ms(16_000));
    let report = simulation.run(ms(4000));
    assert!(report.share > 0.98, "{report:?}");
    assert!(report.mean_queue < ms(8), "{report:?}");
}

#[test]
fn it_keeps_its_window_through_an_outage() {
    for outage in [ms(300), ms(3000)] {
        let mut simulation = settled_on(link());
        let before = simulation.window();
        simulation.link.loss = 1.0;
        simulation.run(outage);
        simulation.link.loss = 0.0;
        let report = simulation.run(ms(1000));
        assert!(report.least_window > before * 98 / 100, "{outage:?}, {before}: {report:?}");
        assert!(report.share > 0.8, "{outage:?}: {report:?}");
    }
}

#[test]
fn it_keeps_its_window_through_an_idle_pause_or_a_trickle() {
    for mbit in [0.0, 1.0] {
        let mut simulation = settled_on(link());
        simulation.flow.supply_mbit = Some(mbit);
        simulation.run(ms(15_000));
        simulation.flow.supply_mbit = None;
        // The first acknowledgement takes a round trip to come.
        simulation.run(ms(40));
        let report = simulation.run(ms(200));
        assert!(report.share > 0.98, "{mbit} Mbit/s: {report:?}");
    }
}

#[test]
fn it_does_not_grow_a_window_that_the_application_does_not_use() {
    let mut simulation = Simulation::new(link());
    simulation.flow.supply_mbit = Some(2.0);
    assert_eq!(simulation.run(ms(5000)).largest_window, INITIAL_WINDOW);

    // This rate keeps 35 packets in flight.
    simulation.flow.supply_mbit = Some(10.0);
    let report = simulation.run(ms(5000));
    assert!(report.share > 0.19, "{report:?}");
    assert!(report.largest_window < 3 * 35 * PACKET, "{report:?}");
}

#[test]
fn on_a_short_path_the_window_fits_the_peers_socket_buffer() {
    const BUFFER: u64 = 30_000;
    // The queue stands for the peer's socket buffer. It holds 30,000 bytes at this rate.
    let link = Link { queue: Duration::from_micros(600), ..Link::new(400.0, ms(1) / 5) };
    let unaware = Simulation::new(link).run(ms(500));
    assert!(unaware.dropped > 0.01, "{unaware:?}");

    let mut simulation = Simulation::new(link);
    simulation.flow.controller.set_peer_buffer(BUFFER);
    simulation.run(ms(10));
    let report = simulation.run(ms(500));
    assert!(report.largest_window <= BUFFER, "{report:?}");
    assert_eq!(report.dropped, 0.0);
    assert!(report.share > 0.98, "{report:?}");
}

#[test]
fn on_a_long_path_a_small_socket_buffer_does_not_limit_the_rate() {
    let mut simulation = Simulation::new(link());
    simulation.flow.controller.set_peer_buffer(30_000);
    simulation.run(ms(1000));
    let report = simulation.run(ms(1000));
    assert!(report.share > 0.98, "{report:?}");
}

#[test]
fn the_window_is_never_under_four_packets() {
    let mut simulation = Simulation::new(Link { loss: 0.5, ..link() });
    assert_eq!(simulation.run(ms(20_000)).least_window, 4 * PACKET);

    let mut simulation = Simulation::new(link());
    simulation.flow.controller.set_peer_buffer(100);
    assert_eq!(simulation.run(ms(1000)).least_window, 4 * PACKET);

    let mut model = Model::new(0, 1200);
    assert_eq!(model.window(), 4 * 1200);
    model.set_mtu(9000);
    assert_eq!(model.window(), 4 * 9000);
}

#[test]
fn the_window_never_grows_past_what_quinn_paces() {
    let mut model = Model::new(INITIAL_WINDOW, PACKET);
    for round in 0..30 {
        let sent = ms(100) * round;
        let bytes = model.window();
        model.on_acks(Acks {
            now: sent + ms(100),
            sent,
            bytes,
            received: 0,
            in_flight: 0,
            app_limited: false,
        });
    }
    assert_eq!(model.window(), 1 << 31);
}

#[test]
fn it_keeps_about_half_of_a_link_when_a_rival_joins_and_fills_the_queue() {
    for queue in [ms(20), ms(40), ms(160)] {
        let mut simulation = settled_on(Link { queue, ..link() });
        simulation.rival = Some(Tcp::flow());
        let report = simulation.run(ms(25_000));
        assert!(report.mean_queue > queue / 3, "{queue:?}: {report:?}");
        assert!((0.45..0.7).contains(&report.share), "{queue:?}: {report:?}");
    }
}

#[test]
fn it_wins_about_half_of_a_link_whose_queue_a_rival_has_already_filled() {
    for queue in [ms(20), ms(40), ms(160)] {
        let mut simulation = Simulation::new(Link { queue, ..link() });
        simulation.rival = Some(Tcp::flow());
        simulation.flow.supply_mbit = Some(0.0);
        simulation.run(ms(3000));
        simulation.flow.supply_mbit = None;
        simulation.run(ms(5000));
        let report = simulation.run(ms(20_000));
        assert!((0.4..0.7).contains(&report.share), "{queue:?}: {report:?}");
    }
}

#[test]
fn many_flows_on_one_link_lose_under_three_percent_at_its_queue() {
    for (flows, link) in [(3, link()), (6, link()), (6, Link::new(200.0, ms(20)))] {
        let mut simulation = Simulation::new(link);
        for _ in 1..flows {
            simulation.run(ms(7));
            simulation.add_sibling();
        }
        let report = simulation.run(ms(15_000));
        assert!(report.dropped < 0.03, "{flows} on {link:?}: {report:?}");
        assert!(report.share > 0.3 / f64::from(flows), "{flows} on {link:?}: {report:?}");
    }
}

#[test]
fn it_fills_the_link_within_half_a_second_after_the_other_flows_end() {
    let mut simulation = Simulation::new(link());
    for _ in 1..3 {
        simulation.run(ms(7));
        simulation.add_sibling();
    }
    simulation.run(ms(10_000));
    simulation.end_siblings();
    simulation.run(ms(500));
    let report = simulation.run(ms(500));
    assert!(report.share > 0.95, "{report:?}");
}

#[test]
fn with_data_coming_back_it_allows_for_a_longer_queue() {
    let mut queues = Vec::new();
    for received in [0, 2 * PACKET] {
        let mut model = Model::new(INITIAL_WINDOW, PACKET);
        for sent in (0..200).map(ms) {
            let now = sent + ms(40);
            let bytes = 2 * PACKET;
            model.on_acks(Acks { now, sent, bytes, received, in_flight: 0, app_limited: false });
        }
        queues.push(model.cruising_queue());
    }
    assert_eq!(queues[1], queues[0] * 4);
}
