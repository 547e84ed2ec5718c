//! The replicas that calls may go to, and the choice among them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tower::retry::budget::TpsBudget;

use super::replica::{Fitness, Replica, Service, Turn};
use crate::{
    Endpoint, Error, Result, retry::is_lasting, rpc::client::call::Destination, sync::lock,
    wire::Marker,
};

/// Retries may add a fifth to the calls of the last 10 s, and 10 a second besides. These are the
/// defaults of Finagle, where tower's budget comes from.
const BUDGET_WINDOW: Duration = Duration::from_secs(10);
const RETRIES_EACH_SECOND: u32 = 10;
const RETRIES_FOR_EACH_CALL: f32 = 0.2;

pub(super) struct Pool {
    pub(super) endpoint: Endpoint,
    pub(super) marker: Marker,
    choice: Mutex<Choice>,
    pub(super) budget: TpsBudget,
    /// Tells calls that a replica has come, gone or changed.
    pub(super) changed: Notify,
    /// Tells monitors that some replica is late, so that the others are checked before calls move.
    pub(super) alarm: Notify,
    /// Cancelled when no client is left.
    pub(super) dropped: CancellationToken,
}

struct Choice {
    replicas: Vec<Arc<Replica>>,
    random: SmallRng,
}

impl Pool {
    pub(super) fn new(endpoint: &Endpoint, marker: Marker) -> Result<Self> {
        let random = SmallRng::seed_from_u64(endpoint.random_id("replicas")?);
        Ok(Self {
            endpoint: endpoint.clone(),
            marker,
            choice: Mutex::new(Choice { replicas: Vec::new(), random }),
            budget: TpsBudget::new(BUDGET_WINDOW, RETRIES_EACH_SECOND, RETRIES_FOR_EACH_CALL),
            changed: Notify::new(),
            alarm: Notify::new(),
            dropped: CancellationToken::new(),
        })
    }

    /// Runs `task` until no client is left, or the endpoint shuts down.
    pub(super) fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let pool = self.clone();
        let tasks = self.endpoint.service_tasks();
        tasks.clone().spawn(async move {
            tokio::select! {
                biased;
                _ = tasks.stopping() => {}
                () = pool.dropped.cancelled() => {}
                () = task => {}
            }
        });
    }

    pub(super) fn set(&self, replicas: Vec<Arc<Replica>>) {
        lock(&self.choice).replicas = replicas;
    }

    pub(super) fn destination<'a>(&'a self, turn: &'a Turn) -> Destination<'a> {
        Destination {
            endpoint: &self.endpoint,
            address: &turn.replica.address,
            marker: &self.marker,
        }
    }

    /// A turn at one of the fittest replicas that are not `excluded`, if the try `is_allowed`.
    ///
    /// It takes two at random, so that many clients do not all rush to one. Between those the odds
    /// follow the cost. Always taking the cheaper would send a lone caller to one replica for ever.
    pub(super) fn pick(
        &self,
        excluded: &[Arc<Replica>],
        is_allowed: impl FnOnce() -> bool,
    ) -> Option<Turn> {
        let Choice { replicas, random } = &mut *lock(&self.choice);
        let mut best = Fitness::LastResort;
        let mut fittest = SmallVec::<[&Arc<Replica>; 16]>::new();
        for replica in replicas.iter() {
            let fitness = replica.fitness();
            if fitness > best || excluded.iter().any(|other| Arc::ptr_eq(other, replica)) {
                continue;
            }
            if fitness < best {
                best = fitness;
                fittest.clear();
            }
            fittest.push(replica);
        }
        if fittest.is_empty() || !is_allowed() {
            return None;
        }
        let first = fittest.swap_remove(random.random_range(0..fittest.len()));
        if fittest.is_empty() {
            return Some(first.take_turn());
        }
        let second = fittest[random.random_range(0..fittest.len())];
        let [ours, theirs] = [first.load(), second.load()];
        // Cubed, so that an idle replica nearly always wins over one that is as fast and has work.
        let queues = ((ours.in_flight + 1) as f64 / (theirs.in_flight + 1) as f64).powi(3);
        let cost = ours.latency.ratio_to(theirs.latency) * queues;
        Some(if random.random_bool(1.0 / (1.0 + cost)) { first } else { second }.take_turn())
    }

    /// Why waiting for a replica is of no use: each has judged this client, and would do so again.
    pub(super) fn lasting_failure(&self) -> Option<Error> {
        let mut failure = None;
        for replica in &lock(&self.choice).replicas {
            match replica.condition().service {
                Service::Unconnected(Some(error)) if is_lasting(&error) => failure = Some(error),
                _ => return None,
            }
        }
        failure
    }
}
