//! The task that finds how many lanes a client's session should have.
//!
//! More lanes raise the rate in two cases: where each flow is held back, by a cap or by a full core,
//! and where flows share a full link, whose others then get less. Only the first is wanted, and two
//! tests tell them apart:
//!
//! - A new lane's handshake passes the queue of a shared link, but not that of another flow's cap.
//!   If it had to wait, the lane is closed unused.
//! - Where flows are held back, each new lane adds about as much as each old one carries. On a
//!   shared link it adds less. Lanes that add too little are closed.

mod meter;

use std::{convert::Infallible, time::Duration};

use futures::future::join_all;
use meter::{Idle, Meter};
use tokio_util::sync::CancellationToken;

use super::{hello, lanes::LaneDialler};
use crate::{
    Error, ErrorKind,
    allowance::{Allowance, Allowed},
    pipe::driver::run_lane,
    retry::Retry,
    transport::{Connection, Network, Purpose},
    wire::MAX_LANES,
};

/// What a new lane must add, as a share of what each old one carried. Beside three other flows on a
/// full link it adds 0.6; a longer queue gives away a link with more.
const LEAST_GAIN: f64 = 2.0 / 3.0;

/// A busy runtime delays a handshake by less than this.
const QUEUE: Duration = Duration::from_millis(3);

/// The first and the longest pause after one more lane has not helped.
const RETRY: Retry = Retry::new(Duration::from_secs(4), Duration::from_secs(256));

/// How often a session with lanes looks for a queue, and how soon again after finding one.
const LOOK: Duration = Duration::from_secs(4);
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Each lane has a socket.
static SOCKETS: Allowance = Allowance::new(1024);

struct Search {
    dialler: LaneDialler,
    meter: Meter,
    /// Cancelling one closes its lane, and a lane that ends cancels its own. Oldest first.
    lanes: Vec<CancellationToken>,
    /// How many lanes the next trial adds.
    step: usize,
}

/// A lane that has joined, and carries nothing yet.
struct Newcomer {
    conn: Connection,
    allowed: Option<Allowed>,
}

/// Runs until the session starts to close. The lanes that it has then stay until it has ended.
pub(super) async fn run(dialler: LaneDialler) {
    let session = dialler.session.clone();
    let meter = Meter::new(session.clone(), dialler.context.config.network.clone());
    let mut search = Search { dialler, meter, lanes: Vec::new(), step: 1 };
    let searching = async {
        loop {
            search.meter.wait_for_stripes().await;
            let Err(Idle) = search.until_idle().await;
            // When there is work again, as many are tried at once.
            search.step = search.lanes.len().max(1);
            search.close_down_to(1);
        }
    };
    session.while_open::<Infallible>(searching).await;
}

impl Search {
    async fn until_idle(&mut self) -> Result<Infallible, Idle> {
        let (mut retry, mut doubling) = (RETRY, true);
        loop {
            if self.try_more().await? {
                retry = RETRY;
                self.step = if doubling { self.count() } else { self.step.div_ceil(2) };
            } else if self.step > 1 {
                doubling = false;
                self.step /= 2;
            } else {
                self.give_way_for(retry.next_pause()).await?;
                doubling = true;
            }
        }
    }

    /// Adds a step of lanes, and keeps them if they help. Returns whether they did.
    async fn try_more(&mut self) -> Result<bool, Idle> {
        let before = self.meter.steady_rate().await?;
        if self.meter.fills_the_threads(before).await? {
            self.step = 1;
            return Ok(false);
        }
        let had = self.count();
        let wanted = MAX_LANES.min(had + self.step);
        let joins = (had..wanted).map(|_| async {
            let newcomer = self.join(wanted).await?;
            if self.met_queue(&newcomer) {
                tracing::debug!(peer = %self.dialler.session.peer, "a new lane met a queue");
                self.dismiss(newcomer);
                return None;
            }
            self.start(newcomer)
        });
        let started = Vec::from_iter(join_all(joins).await.into_iter().flatten());
        if started.is_empty() {
            self.step = 1;
            return Ok(false);
        }
        self.lanes.extend(started.iter().cloned());

        let each = before / had as f64;
        self.meter.let_flows_start(each).await?;
        if had == 1 {
            self.meter.let_a_large_stripe_pass().await?;
        }
        let after = self.meter.steady_rate().await?;
        let helped = before > 0.0 && after - before >= LEAST_GAIN * each * started.len() as f64;
        let (peer, added) = (&self.dialler.session.peer, started.len());
        let [mbit_before, mbit_after] = [before, after].map(|rate| (rate * 8e-6).round());
        tracing::debug!(%peer, had, added, mbit_before, mbit_after, helped, "tried more lanes");
        if !helped {
            started.iter().for_each(CancellationToken::cancel);
        }
        Ok(helped)
    }

    /// Closes lanes for as long as they share a queue with others, and returns after `time` or more.
    async fn give_way_for(&mut self, time: Duration) -> Result<(), Idle> {
        let end = self.meter.now() + time;
        let mut sightings = 0;
        while sightings > 0 || self.meter.now() < end {
            self.meter.pause(if sightings > 0 { LOOK_AGAIN } else { LOOK }).await?;
            let count = self.count();
            let scout = if count > 1 { self.join(count).await } else { None };
            let met_queue = scout.as_ref().is_some_and(|scout| self.met_queue(scout));
            if let Some(scout) = scout {
                self.dismiss(scout);
            }
            sightings = if met_queue { sightings + 1 } else { 0 };
            // One sighting may be of a burst, or of a busy host.
            if sightings > 1 {
                self.close_down_to(count - count.div_ceil(8));
            }
        }
        Ok(())
    }

    /// How many connections there are, counting the primary.
    fn count(&mut self) -> usize {
        self.lanes.retain(|lane| !lane.is_cancelled());
        1 + self.lanes.len()
    }

    fn close_down_to(&mut self, count: usize) {
        self.lanes.drain(self.lanes.len().min(count - 1)..).for_each(|lane| lane.cancel());
    }

    async fn join(&self, count: usize) -> Option<Newcomer> {
        let allowed = match self.dialler.context.config.network {
            Network::System => Some(SOCKETS.take()?),
            #[cfg(feature = "sim")]
            Network::Simulated(_) => None,
        };
        let peer = &self.dialler.session.peer;
        let conn = self.dialler.join(Purpose::AutomaticLane, count).await;
        let conn = conn.inspect_err(|error| tracing::debug!(%peer, %error, "a lane cannot join"));
        Some(Newcomer { conn: conn.ok()?, allowed })
    }

    fn met_queue(&self, newcomer: &Newcomer) -> bool {
        let path = self.dialler.session.with(|state| state.totals()).path;
        is_queue(newcomer.conn.stats().min_rtt, path.min_rtt, path.rtt)
    }

    /// Lets the lane carry stripes, and returns what closes it.
    fn start(&self, newcomer: Newcomer) -> Option<CancellationToken> {
        let LaneDialler { context, session, .. } = &self.dialler;
        let Some(id) = session.with(|state| state.add_lane()) else {
            self.dismiss(newcomer);
            return None;
        };
        let Newcomer { conn, allowed } = newcomer;
        let closer = CancellationToken::new();
        let unwanted = closer.clone().cancelled_owned();
        let lane = run_lane(context.clone(), session.clone(), id, conn, unwanted);
        let ended = closer.clone().drop_guard();
        context.transport.spawn(async move {
            lane.await;
            drop((ended, allowed));
        });
        Some(closer)
    }

    /// Closes a lane that has read nothing but the server's hello, and so has lost nothing.
    fn dismiss(&self, Newcomer { conn, allowed }: Newcomer) {
        let context = &self.dialler.context;
        let reason = Error::new(ErrorKind::Closed, "the lane is not needed");
        let closing = hello::refuse(context.clone(), conn, reason);
        context.transport.spawn(async move {
            closing.await;
            drop(allowed);
        });
    }
}

/// Whether a new lane's `handshake` has met a queue, given the primary connection's `shortest` round
/// trip and its `present` one.
fn is_queue(handshake: Duration, shortest: Duration, present: Duration) -> bool {
    let (delay, own_delay) = (handshake.saturating_sub(shortest), present.saturating_sub(shortest));
    // Another route to the same host may be an eighth longer. A delay that both have is no route's.
    delay > QUEUE && (delay > shortest / 8 || (own_delay > QUEUE && delay > own_delay / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_told_from_a_cap_and_from_a_longer_route() {
        let judge = |times: [u64; 3]| {
            let [handshake, shortest, present] = times.map(Duration::from_millis);
            is_queue(handshake, shortest, present)
        };
        assert!(judge([105, 100, 105]) && judge([120, 100, 100]));
        assert!(!judge([101, 100, 130]) && !judge([105, 100, 130]) && !judge([105, 100, 100]));
    }
}
