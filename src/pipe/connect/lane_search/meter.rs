//! Measures what a session carries while it has stripes under way.

use std::{
    future::poll_fn,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    runtime::Handle,
    time::{Sleep, sleep_until, timeout_at},
};

use crate::{
    pipe::session::{Session, Totals},
    transport::Network,
    wire::Layout,
};

/// A sample covers one round trip, or this if it is longer, which outlasts a busy host's stalls.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(25);

/// How many samples make one reading.
const SAMPLES: usize = 4;

/// A reading that is no more than this many times the last shows that the rate has stopped rising.
const STEADY: f64 = 1.1;

/// About what a new flow sends in its first round trip. That doubles in each one after it.
const FIRST_WINDOW: f64 = 45_000.0;

/// A session that carries this many bytes a second takes a good part of a core for it.
const FAST: f64 = 250e6;

/// Threads that work this much of their time have too little left for another lane.
const FULL: f64 = 0.75;

/// How long a session goes without a stripe before it counts as idle.
const IDLE: Duration = Duration::from_secs(60);

/// The session has long had no stripe under way.
pub(super) struct Idle;

pub(super) struct Meter {
    session: Arc<Session>,
    /// Round trips are measured on its clock.
    network: Network,
}

impl Meter {
    pub(super) fn new(session: Arc<Session>, network: Network) -> Self {
        Self { session, network }
    }

    pub(super) fn now(&self) -> Instant {
        self.network.now()
    }

    pub(super) async fn wait_for_stripes(&self) -> Totals {
        poll_fn(|cx| self.session.with(|state| state.poll_has_stripes(cx))).await
    }

    /// Waits for `time`, and then for stripes.
    pub(super) async fn pause(&self, time: Duration) -> Result<(), Idle> {
        self.sleep(time).await;
        self.busy().await.map(drop)
    }

    /// Waits until new flows have had the time to reach `rate`, in bytes a second.
    pub(super) async fn let_flows_start(&self, rate: f64) -> Result<(), Idle> {
        let round_trip = self.busy().await?.path.min_rtt;
        let doublings = (rate * round_trip.as_secs_f64() / FIRST_WINDOW).max(1.0).log2();
        let mut left = round_trip.mul_f64(doublings + 2.0);
        while !left.is_zero() {
            left = left.saturating_sub(self.sample().await?.1);
        }
        Ok(())
    }

    /// A lone connection's stripes are so large that a message may have none left for a new lane.
    /// This waits until one has passed, and so perhaps for the next message.
    pub(super) async fn let_a_large_stripe_pass(&self) -> Result<(), Idle> {
        let mut left = 1_u64 << Layout::SHIFTS.end();
        while left > 0 {
            left = left.saturating_sub(self.sample().await?.0);
        }
        Ok(())
    }

    /// The bytes a second in both directions together, once they have stopped rising.
    pub(super) async fn steady_rate(&self) -> Result<f64, Idle> {
        let mut last = self.reading().await?;
        loop {
            let next = self.reading().await?;
            if next <= last * STEADY {
                return Ok(next.max(last));
            }
            last = next;
        }
    }

    /// Whether a session that carries `rate` keeps every thread of this runtime busy.
    pub(super) async fn fills_the_threads(&self, rate: f64) -> Result<bool, Idle> {
        // A simulated network has no cores, and its runs must repeat.
        if rate < FAST || !matches!(self.network, Network::System) {
            return Ok(false);
        }
        for _ in 0..SAMPLES {
            self.busy().await?;
            let (before, began) = (work_of_a_thread(), Instant::now());
            self.sleep(SHORTEST_SAMPLE).await;
            if (work_of_a_thread() - before).div_duration_f64(began.elapsed()) > FULL {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The highest of some samples, which a gap between messages does not lower.
    async fn reading(&self) -> Result<f64, Idle> {
        let mut highest = 0.0;
        for _ in 0..SAMPLES {
            let (bytes, time) = self.sample().await?;
            highest = f64::max(highest, bytes as f64 / time.as_secs_f64());
        }
        Ok(highest)
    }

    /// The bytes that arrived in some time that began and ended with stripes under way.
    async fn sample(&self) -> Result<(u64, Duration), Idle> {
        let arrived = |Totals { path, .. }| path.bytes_acknowledged + path.bytes_received;
        loop {
            let (first, began) = (self.busy().await?, self.now());
            self.sleep(first.path.min_rtt.max(SHORTEST_SAMPLE)).await;
            let last = self.session.with(|state| state.totals());
            if last.has_stripes {
                return Ok((arrived(last).saturating_sub(arrived(first)), self.now() - began));
            }
        }
    }

    async fn busy(&self) -> Result<Totals, Idle> {
        let deadline = self.network.timer(self.now() + IDLE);
        timeout_at(deadline, self.wait_for_stripes()).await.map_err(|_| Idle)
    }

    fn sleep(&self, time: Duration) -> Sleep {
        sleep_until(self.network.timer(self.now() + time))
    }
}

/// How long a thread of this runtime has worked, on average. tokio counts that only on some systems.
fn work_of_a_thread() -> Duration {
    #[cfg(target_has_atomic = "64")]
    {
        let metrics = Handle::current().metrics();
        let threads = metrics.num_workers();
        let work = (0..threads).map(|thread| metrics.worker_total_busy_duration(thread));
        work.sum::<Duration>() / threads as u32
    }
    #[cfg(not(target_has_atomic = "64"))]
    Duration::ZERO
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_work_of_a_task_that_only_yields_is_counted() {
        let before = work_of_a_thread();
        let work = async {
            for _ in 0..5 {
                std::thread::sleep(Duration::from_millis(2));
                tokio::task::yield_now().await;
            }
        };
        tokio::spawn(work).await.unwrap();
        assert!(work_of_a_thread() - before >= Duration::from_millis(8));
    }
}
