//! Waiting on the replicas of `bench --via rpc`, whose calls have no deadline.

use std::time::Duration;

use tensorduct::{
    Endpoint, Error, ErrorKind, Stats,
    rpc::{ReplicaState, ReplicaStatus, Replicas},
};
use tokio::time::{Instant, sleep, timeout};

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// After this long with no answer to a ping, the replicas are looked at again.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

/// The state of the connection to some replica that takes calls, once there is one.
pub(crate) async fn stats_of_any(endpoint: &Endpoint, replicas: &Replicas) -> Stats {
    loop {
        if let Some(replica) = replicas.status().iter().find(|replica| takes_calls(replica))
            && let Ok(Ok(ping)) = timeout(PING_TIMEOUT, endpoint.ping(replica.address())).await
        {
            return ping.stats().clone();
        }
        sleep(LOOK_EVERY).await;
    }
}

/// Resolves once no replica has taken calls for `limit`, or all have refused our credentials.
pub(crate) async fn all_lost(replicas: &Replicas, limit: Duration) -> Error {
    let mut last_served = Instant::now();
    loop {
        let all = replicas.status();
        let refuses_us = |replica: &ReplicaStatus| {
            let kind = replica.error().map(Error::kind);
            matches!(kind, Some(ErrorKind::Authentication | ErrorKind::Refused))
        };
        if all.iter().any(takes_calls) {
            last_served = Instant::now();
        } else if last_served.elapsed() >= limit || all.iter().all(refuses_us) {
            let states: Vec<_> = all.iter().map(ReplicaStatus::to_string).collect();
            let text = format!("no replica takes calls: {}", states.join("; "));
            return Error::new(ErrorKind::Unreachable, text);
        }
        sleep(LOOK_EVERY * 5).await;
    }
}

fn takes_calls(replica: &ReplicaStatus) -> bool {
    let is_finishing = replica.state() == ReplicaState::Leaving && replica.calls_in_flight() > 0;
    replica.state() == ReplicaState::Ready || is_finishing
}
