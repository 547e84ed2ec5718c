//! The datagrams that wait for one connection's task.

use std::{collections::VecDeque, sync::Mutex, task::Context, time::Instant};

use crate::{
    sync::{Waiter, lock},
    transport::datagram::Datagram,
};

/// What may wait before the peer is admitted, which holds the longest TLS handshake, and after.
/// More is dropped, as a full socket buffer would drop it.
const STRANGER_BYTES: usize = 64 << 10;
const ADMITTED_BYTES: usize = 16 << 20;

/// What a waiting datagram costs beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 256;

#[derive(Default)]
pub(super) struct Inbox(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each with the time at which it was read from the socket.
    datagrams: VecDeque<(Datagram, Instant)>,
    bytes: usize,
    task: Waiter,
    admitted: bool,
    evicted: bool,
}

/// What is left after a [`take`](Inbox::take).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::transport) enum Remainder {
    Nothing,
    More,
    /// The port has ended this handshake to make room for newer ones.
    Evicted,
}

impl Inbox {
    /// Adds as many of `datagrams` as there is room for, and wakes the task.
    pub(super) fn push(&self, datagrams: impl Iterator<Item = Datagram>, now: Instant) {
        self.change_and_wake(|state| {
            let limit = if state.admitted { ADMITTED_BYTES } else { STRANGER_BYTES };
            for datagram in datagrams {
                if state.bytes + cost(&datagram) <= limit {
                    state.bytes += cost(&datagram);
                    state.datagrams.push_back((datagram, now));
                }
            }
        });
    }

    /// Moves about `most` bytes of datagrams to `out`, and has the task woken when more come.
    pub(super) fn take(
        &self,
        cx: &Context<'_>,
        most: usize,
        out: &mut Vec<(Datagram, Instant)>,
    ) -> Remainder {
        let mut state = lock(&self.0);
        let floor = state.bytes.saturating_sub(most);
        while state.bytes > floor
            && let Some((datagram, time)) = state.datagrams.pop_front()
        {
            state.bytes -= cost(&datagram);
            out.push((datagram, time));
        }
        state.task.register(cx);
        match state.bytes {
            _ if state.evicted => Remainder::Evicted,
            0 => Remainder::Nothing,
            _ => Remainder::More,
        }
    }

    pub(super) fn is_evicted(&self) -> bool {
        lock(&self.0).evicted
    }

    pub(super) fn admit(&self) {
        lock(&self.0).admitted = true;
    }

    pub(super) fn evict(&self) {
        self.change_and_wake(|state| state.evicted = true);
    }

    fn change_and_wake(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.0);
        change(&mut state);
        let task = state.task.take();
        drop(state);
        if let Some(task) = task {
            task.wake();
        }
    }
}

fn cost(datagram: &Datagram) -> usize {
    datagram.bytes.len() + DATAGRAM_OVERHEAD
}
