//! From the addresses that were given to the replicas that they stand for.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    monitor,
    pool::Pool,
    replica::{Fitness, Replica, ReplicaState, ReplicaStatus, Service},
};
use crate::{Address, Error, sync::lock};

/// How often a name is looked up: as a rule, and while one of its replicas is not ready, as when
/// that is being replaced by one at another address.
const LOOK_UP_EVERY: Duration = Duration::from_secs(5);
const LOOK_UP_SOON: Duration = Duration::from_secs(1);

pub(super) struct List {
    pool: Arc<Pool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    given: Vec<Address>,
    /// Those of the given addresses that are names.
    names: HashMap<Address, Name>,
    /// Dropping a guard tells the monitor that its replica has been removed.
    replicas: HashMap<Address, (Arc<Replica>, DropGuard)>,
}

struct Name {
    /// They stand while lookups fail, since the replicas are likelier to be up than the resolver.
    addresses: Vec<Address>,
    error: Option<Error>,
    _looking_up: DropGuard,
}

impl List {
    pub(super) fn new(pool: Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool, state: Mutex::default() })
    }

    pub(super) fn set(self: &Arc<Self>, given: Vec<Address>) {
        self.change(|state| {
            let mut before = std::mem::take(&mut state.names);
            for name in given.iter().filter(|address| address.socket_addr().is_none()) {
                let entry = || before.remove(name).unwrap_or_else(|| self.start_looking_up(name));
                state.names.entry(name.clone()).or_insert_with(entry);
            }
            state.given = given;
        });
    }

    pub(super) fn status(&self) -> Vec<ReplicaStatus> {
        let state = lock(&self.state);
        let unresolved = state.given.iter().filter_map(|address| {
            let name = state.names.get(address).filter(|name| name.addresses.is_empty())?;
            Some(ReplicaStatus {
                address: address.clone(),
                state: ReplicaState::Unreachable,
                calls_in_flight: 0,
                error: name.error.clone(),
            })
        });
        let replicas = state.wanted().into_iter().map(|address| &state.replicas[&address].0);
        replicas.map(|replica| self.status_of(replica)).chain(unresolved).collect()
    }

    fn status_of(&self, replica: &Replica) -> ReplicaStatus {
        let address = replica.address.clone();
        let condition = replica.condition();
        let state = condition.state();
        let error = match condition.service {
            Service::Unconnected(last) => {
                self.pool.endpoint.connect_setback(&address).or(last).or_else(|| {
                    Some(Error::unreachable(&address, None).context("still connecting"))
                })
            }
            Service::Absent(error) => Some(error),
            Service::Offered(_) | Service::Withdrawn => None,
        };
        ReplicaStatus { address, state, calls_in_flight: replica.load().in_flight, error }
    }

    /// Makes `change`, and then brings the replicas in line with it.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let mut before = std::mem::take(&mut state.replicas);
        let mut in_order = Vec::new();
        for address in state.wanted() {
            let entry = before.remove(&address).unwrap_or_else(|| self.start_monitoring(&address));
            in_order.push(entry.0.clone());
            state.replicas.insert(address, entry);
        }
        self.pool.set(in_order);
        drop(state);
        self.pool.changed.notify_waiters();
    }

    fn start_monitoring(&self, address: &Address) -> (Arc<Replica>, DropGuard) {
        let replica = Replica::new(address.clone());
        let removed = CancellationToken::new();
        self.pool.spawn(monitor::run(self.pool.clone(), replica.clone(), removed.clone()));
        (replica, removed.drop_guard())
    }

    fn start_looking_up(self: &Arc<Self>, name: &Address) -> Name {
        let removed = CancellationToken::new();
        let task = removed.clone().run_until_cancelled_owned(self.clone().look_up(name.clone()));
        self.pool.spawn(async { task.await.unwrap_or_default() });
        Name { addresses: Vec::new(), error: None, _looking_up: removed.drop_guard() }
    }

    async fn look_up(self: Arc<Self>, name: Address) {
        loop {
            let found = self.pool.endpoint.config().network.resolve(&name).await;
            if let Err(error) = &found {
                tracing::debug!(%error, "cannot look up the replicas");
            }
            self.change(|state| match (state.names.get_mut(&name), found) {
                (Some(known), Ok(mut found)) => {
                    // Resolvers shuffle their answers.
                    found.sort_unstable();
                    known.addresses = found.into_iter().map(|to| name.resolved_to(to)).collect();
                }
                (Some(known), Err(error)) => known.error = Some(error),
                (None, _) => {}
            });
            let due = Instant::now() + LOOK_UP_EVERY;
            loop {
                sleep(LOOK_UP_SOON).await;
                if Instant::now() >= due || !lock(&self.state).are_all_good(&name) {
                    break;
                }
            }
        }
    }
}

impl State {
    /// The address of each replica that there is to be, once.
    fn wanted(&self) -> Vec<Address> {
        let all = self.given.iter().flat_map(|address| match self.names.get(address) {
            Some(name) => name.addresses.as_slice(),
            None => std::slice::from_ref(address),
        });
        let mut seen = HashSet::new();
        all.filter(|&address| seen.insert(address)).cloned().collect()
    }

    fn are_all_good(&self, name: &Address) -> bool {
        let addresses = self.names.get(name).map_or(&[][..], |name| &name.addresses);
        let is_good = |address| self.replicas[address].0.fitness() == Fitness::Good;
        !addresses.is_empty() && addresses.iter().all(is_good)
    }
}
