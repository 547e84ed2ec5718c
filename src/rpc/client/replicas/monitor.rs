//! The task that keeps a connection to one replica, and finds out how that is.
//!
//! It judges by what the server says of its health, and by whether packets are acknowledged. How
//! long calls take plays no part, so a slow handler never looks like a dead replica.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    pool::Pool,
    replica::{Condition, Pulse, Replica, Service},
};
use crate::{Error, ErrorKind, Result, pipe::ServerLink};

/// How long a connection may go with no acknowledgement before it is pinged: while the replica has
/// calls, and while it has none. The second is longer than the time between keep-alives.
const QUIET_IN_USE: Duration = Duration::from_millis(200);
const QUIET_AT_REST: Duration = Duration::from_millis(2500);

/// The time between pings that are not answered, on a short path.
const PING_EVERY: Duration = Duration::from_millis(50);

/// With no answer for this long and two round trips, new calls go elsewhere. That costs little if it
/// is wrong. After the second time and four round trips, idempotent calls are sent elsewhere too.
const LATE: Duration = Duration::from_millis(150);
const SILENT: Duration = Duration::from_millis(700);

/// The bounds of the pause between tries to reach a replica that has gone. Between them it is an
/// eighth of the time that it has been away, so one that restarts quickly is back as quickly.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
const MOST_PAUSE: Duration = Duration::from_secs(1);

/// How long a server that is shutting down waits to hear that this client has no calls on the way.
const LEAVING_TIME: Duration = Duration::from_secs(1);

struct Monitor {
    pool: Arc<Pool>,
    replica: Arc<Replica>,
}

/// Runs until the replica is `removed`, and its last call has ended.
pub(super) async fn run(pool: Arc<Pool>, replica: Arc<Replica>, removed: CancellationToken) {
    let monitor = Monitor { pool, replica };
    tokio::select! {
        biased;
        () = async { removed.cancelled().await; monitor.replica.empty().await } => {}
        never = monitor.stay_connected() => match never {},
    }
}

impl Monitor {
    async fn stay_connected(&self) -> Infallible {
        let mut lost = None;
        loop {
            match self.connect(lost).await {
                Ok(link) => {
                    self.watch(link).await;
                    lost = Some(Instant::now());
                    let error = Error::new(ErrorKind::PeerLost, "the connection has ended");
                    self.set_service(Service::Unconnected(Some(error)));
                }
                Err(error) => self.set_service(Service::Unconnected(Some(error))),
            }
            sleep(lost.map_or(MOST_PAUSE, pause_after)).await;
        }
    }

    /// The endpoint's own tries are up to a second apart. It adds more for a replica just `lost`.
    async fn connect(&self, lost: Option<Instant>) -> Result<ServerLink> {
        let Self { pool, replica } = self;
        let hurry = async {
            while let Some(pause) = lost.map(pause_after).filter(|&pause| pause < MOST_PAUSE) {
                sleep(pause).await;
                pool.endpoint.hurry(&replica.address);
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            link = pool.endpoint.link(&replica.address) => link,
            never = hurry => never,
        }
    }

    /// Follows `link`, and each connection that takes its place when credentials change.
    async fn watch(&self, mut link: ServerLink) {
        loop {
            self.set_pulse(Pulse::Answering);
            let both = futures::future::join(self.follow_health(&link), self.follow_pulse(&link));
            link.while_current(both).await;
            match self.pool.endpoint.link(&self.replica.address).now_or_never() {
                Some(Ok(next)) => link = next,
                _ => return,
            }
        }
    }

    async fn follow_health(&self, link: &ServerLink) -> Infallible {
        let mut gone = Instant::now();
        loop {
            let mut was_offered = false;
            let watching = async {
                let mut watch = link.watch_health(self.pool.marker.service()).await?;
                while let Some(health) = watch.next().await? {
                    self.set_service(Service::Offered(health));
                    was_offered = true;
                }
                self.set_service(Service::Withdrawn);
                let _ = timeout(LEAVING_TIME, self.replica.empty()).await;
                Ok::<_, Error>(())
            };
            match watching.await {
                Err(error) if error.kind() != ErrorKind::Closed => {
                    self.set_service(Service::Absent(error));
                }
                _ => self.set_service(Service::Withdrawn),
            }
            if was_offered {
                gone = Instant::now();
            }
            sleep(pause_after(gone)).await;
        }
    }

    async fn follow_pulse(&self, link: &ServerLink) -> Infallible {
        loop {
            let (acknowledged, _) = link.signs();
            let is_in_use = self.replica.is_in_use();
            let is_quiet = tokio::select! {
                biased;
                () = self.pool.alarm.notified() => true,
                () = self.replica.called.notified(), if !is_in_use => false,
                () = sleep(if is_in_use { QUIET_IN_USE } else { QUIET_AT_REST }) => {
                    link.signs().0 == acknowledged
                }
            };
            if is_quiet {
                self.ping_until_answered(link).await;
            }
        }
    }

    async fn ping_until_answered(&self, link: &ServerLink) {
        let (acknowledged, round_trip) = link.signs();
        let mut pulse = Pulse::Answering;
        // Counted in steps, so that time in which our own runtime is blocked does not count.
        let mut waited = Duration::ZERO;
        loop {
            link.ping();
            let step = if pulse == Pulse::Silent { QUIET_IN_USE } else { PING_EVERY };
            let step = step.max(round_trip / 2);
            sleep(step).await;
            waited += step;
            if link.signs().0 != acknowledged {
                break;
            }
            match pulse {
                Pulse::Answering if waited >= LATE + round_trip * 2 => {
                    pulse = Pulse::Late;
                    self.pool.alarm.notify_waiters();
                }
                Pulse::Late if waited >= SILENT + round_trip * 4 => pulse = Pulse::Silent,
                _ => continue,
            }
            self.set_pulse(pulse);
        }
        if pulse != Pulse::Answering {
            self.set_pulse(Pulse::Answering);
        }
    }

    fn set_service(&self, service: Service) {
        self.change(|condition| condition.service = service);
    }

    fn set_pulse(&self, pulse: Pulse) {
        self.change(|condition| condition.pulse = pulse);
    }

    fn change(&self, change: impl FnOnce(&mut Condition)) {
        self.replica.change(change);
        self.pool.changed.notify_waiters();
    }
}

fn pause_after(lost: Instant) -> Duration {
    (lost.elapsed() / 8).clamp(LEAST_PAUSE, MOST_PAUSE)
}
