//! The two state machines against each other, one event at a time.

use std::task::Poll::{self, Pending, Ready};

use super::harness::{Application, CLIENT, Network, SERVER};
use crate::{
    Error, ErrorKind, Result,
    wire::{Frame, Reason},
};

const MIB: u64 = 1 << 20;

/// Three stripes.
const LARGE: usize = 300_000;

/// Pipe 0, with `budget` of fixed credit each way.
fn pipe(budget: u64) -> (Network, Application, Application) {
    let mut network = Network::new(budget, false);
    let id = network.open().unwrap();
    (network, Application::new(CLIENT, id), Application::new(SERVER, id))
}

/// A result that can be compared.
fn kind<T>(result: Poll<Result<T>>) -> Poll<Result<T, ErrorKind>> {
    result.map_err(|error| error.kind())
}

#[test]
fn a_flush_waits_for_the_reader_and_not_for_the_arrival() {
    let (mut network, mut near, mut far) = pipe(MIB);
    assert_eq!(kind(near.send(&mut network, 100)), Ready(Ok(())));
    network.settle();
    assert_eq!(kind(near.flush(&mut network, false)), Pending);
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(100))));
    network.settle();
    assert_eq!(kind(near.flush(&mut network, false)), Ready(Ok(())));
}

#[test]
fn a_small_message_does_not_pass_a_large_one_whose_stripes_are_late() {
    let (mut network, mut near, mut far) = pipe(MIB);
    for len in [LARGE, 100] {
        assert_eq!(kind(near.send(&mut network, len)), Ready(Ok(())));
    }
    network.write(CLIENT);
    assert!(!network.deliver_stripe(CLIENT, 0), "its descriptor has not come");
    while network.deliver_frame(CLIENT, 0) {}
    for nth in [2, 0, 0] {
        assert_eq!(kind(far.recv(&mut network)), Pending);
        assert!(network.deliver_stripe(CLIENT, nth));
    }
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(LARGE))));
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(100))));
}

#[test]
fn a_message_past_the_credit_sends_no_stripe_until_it_is_wanted() {
    let (mut network, mut near, mut far) = pipe(0);
    assert_eq!(kind(near.send(&mut network, LARGE)), Ready(Ok(())));
    network.write(CLIENT);
    assert!(matches!(network.frames_on_the_way(CLIENT, 0)[..], [Frame::Striped { ask: true, .. }]));
    assert_eq!(network.stripes_on_the_way(CLIENT), 0);
    network.settle();
    assert_eq!(kind(near.send(&mut network, 100)), Pending);

    assert_eq!(kind(far.recv(&mut network)), Pending);
    network.write(SERVER);
    assert_eq!(network.frames_on_the_way(SERVER, 0), [&Frame::Grant(0)]);
    network.settle();
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(LARGE))));
}

#[test]
fn posted_buffers_grant_each_message_before_the_first_is_taken() {
    let (mut network, mut near, mut far) = pipe(0);
    for _ in 0..3 {
        far.post(&mut network, LARGE);
    }
    for _ in 0..3 {
        assert_eq!(kind(near.send(&mut network, LARGE)), Ready(Ok(())));
        network.settle();
    }
    for _ in 0..3 {
        assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(LARGE))));
    }
    assert_eq!(far.change(&mut network, |pipe, _| pipe.copied()), 0);
}

#[test]
fn a_stripe_that_comes_twice_does_not_stand_in_for_one_that_is_missing() {
    let (mut network, mut near, mut far) = pipe(MIB);
    assert_eq!(kind(near.send(&mut network, LARGE)), Ready(Ok(())));
    network.write(CLIENT);
    network.deliver_frame(CLIENT, 0);
    network.hand_back(CLIENT, 0);
    network.write(CLIENT);
    for nth in [3, 0, 0] {
        assert!(network.deliver_stripe(CLIENT, nth));
    }
    assert_eq!(kind(far.recv(&mut network)), Pending);
    assert!(network.deliver_stripe(CLIENT, 0));
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(LARGE))));
}

#[test]
fn a_refusal_fails_one_flush_and_the_pipe_goes_on() {
    let (mut network, mut near, mut far) = pipe(0);
    assert_eq!(kind(near.send(&mut network, LARGE)), Ready(Ok(())));
    network.settle();
    far.refuse(&mut network);
    network.settle();
    assert_eq!(kind(near.flush(&mut network, false)), Ready(Err(ErrorKind::Refused)));
    assert_eq!(kind(near.flush(&mut network, false)), Ready(Ok(())));
    assert_eq!(kind(near.send(&mut network, 100)), Ready(Ok(())));
    network.settle();
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(100))));
}

#[test]
fn a_close_succeeds_only_if_the_reader_that_left_had_taken_everything() {
    for (takes, closed) in [(true, Ok(())), (false, Err(ErrorKind::Closed))] {
        let (mut network, mut near, mut far) = pipe(MIB);
        assert_eq!(kind(near.send(&mut network, 100)), Ready(Ok(())));
        network.settle();
        if takes {
            assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(100))));
        }
        far.drop_receiver(&mut network);
        near.change(&mut network, |pipe, _| pipe.finish());
        network.settle();
        assert_eq!(kind(near.flush(&mut network, true)), Ready(closed));
    }
}

#[test]
fn after_a_lost_connection_whole_messages_are_read_and_then_the_first_error() {
    let (mut network, mut near, mut far) = pipe(MIB);
    for len in [100, LARGE] {
        assert_eq!(kind(near.send(&mut network, len)), Ready(Ok(())));
    }
    network.write(CLIENT);
    while network.deliver_frame(CLIENT, 0) {}
    for kind in [ErrorKind::PeerLost, ErrorKind::Closed] {
        network.with(SERVER, |table| table.disconnect(&Error::new(kind, "")));
    }
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(100))));
    assert_eq!(kind(far.recv(&mut network)), Ready(Err(ErrorKind::PeerLost)));
}

#[test]
fn aborts_that_cross_leave_nothing_behind() {
    let (mut network, near, far) = pipe(MIB);
    for mut end in [near, far] {
        assert_eq!(kind(end.send(&mut network, LARGE)), Ready(Ok(())));
        let reason = Reason::new(ErrorKind::Aborted, "");
        end.change(&mut network, |pipe, connection| pipe.abort(reason, connection));
        end.drop_sender(&mut network);
        end.drop_receiver(&mut network);
    }
    network.settle();
    network.assert_empty();
}

#[test]
fn a_notice_brings_the_credit_that_lets_a_message_go_unasked() {
    let mut network = Network::new(0, true);
    let id = network.open().unwrap();
    let (mut near, mut far) = (Application::new(CLIENT, id), Application::new(SERVER, id));
    assert_eq!(kind(near.send(&mut network, LARGE)), Ready(Ok(())));
    network.settle();
    assert_eq!(kind(far.recv(&mut network)), Ready(Ok(Some(LARGE))));
}
