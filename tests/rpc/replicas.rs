//! A client of several replicas, on the simulated network. Replica `n` is on host `n + 1`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::join_all;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde::{Deserialize, Serialize};
use tensorduct::{
    ClusterKey, Config, Credentials, Endpoint, Error, ErrorKind, Health,
    rpc::{Client, ReplicaState, Replicas, Router, Server, StreamingMethod},
    sim::Link,
};
use tokio::time::{Instant, sleep};

use crate::{
    common::{Cluster, ms},
    method, not_run, unknown,
};

const PORT: u16 = 7000;

/// Takes its replica's time, and returns that replica's number. The id tells calls apart.
#[derive(Serialize, Deserialize)]
struct Once(u64);
method!(Once, "work", usize);

#[derive(Serialize, Deserialize)]
struct Safe(u64);
method!(Safe, "work", usize, true);

#[derive(Serialize, Deserialize)]
struct Who;

impl StreamingMethod for Who {
    const NAME: &str = "who";
    type Input = ();
    type Output = usize;
    type Error = Error;
}

struct Fleet {
    cluster: Cluster,
    running: Vec<Option<(Endpoint, Server)>>,
    /// The id of each call whose handler has started.
    started: Arc<Mutex<Vec<u64>>>,
    max_calls: usize,
    caller: Endpoint,
    replicas: Replicas,
    client: Client,
}

impl Fleet {
    /// A replica for each of these times, in ms. The round trip is 2 ms.
    async fn new(seed: u64, times: &[u64]) -> Self {
        let mut fleet = Self::unstarted(seed, times.len());
        for (number, &time) in times.iter().enumerate() {
            fleet.start(number, time).await;
        }
        sleep(ms(2000)).await;
        fleet
    }

    fn unstarted(seed: u64, count: usize) -> Self {
        let cluster = Cluster::over(seed, Link::new(1000.0, ms(2)));
        let caller = cluster.endpoint(100);
        let replicas = Replicas::new(&caller, (0..count).map(address)).unwrap();
        let client = Client::for_replicas(&replicas);
        let running = (0..count).map(|_| None).collect();
        Self {
            cluster,
            running,
            started: Arc::default(),
            max_calls: 4096,
            caller,
            replicas,
            client,
        }
    }

    async fn start(&mut self, number: usize, time: u64) {
        let endpoint = self.cluster.endpoint(number as u8 + 1);
        let server = self.serve(&endpoint, number, time).await;
        self.running[number] = Some((endpoint, server));
    }

    async fn serve(&self, endpoint: &Endpoint, number: usize, time: u64) -> Server {
        let router = Router::new(self.started.clone())
            .max_calls(self.max_calls)
            .method(move |context, Once(id)| async move {
                context.state().lock().unwrap().push(id);
                sleep(ms(time)).await;
                Ok(number)
            })
            .streaming(move |_, Who, _, outputs| async move { outputs.send(number).await });
        router.serve(endpoint, address(number)).await.unwrap()
    }

    async fn stop(&mut self, number: usize) {
        let (endpoint, server) = self.running[number].take().unwrap();
        server.shutdown().await.unwrap();
        endpoint.shutdown().await;
    }

    fn kill(&mut self, number: usize) {
        self.cluster.network().kill(address(number).ip());
        self.running[number] = None;
    }

    fn set_health(&self, number: usize, health: Health) {
        self.running[number].as_ref().unwrap().1.set_health(health);
    }

    fn states(&self) -> Vec<ReplicaState> {
        self.replicas.status().iter().map(|replica| replica.state()).collect()
    }

    /// How many of 300 calls each replica takes, from `callers` that each make one at a time.
    async fn shares(&self, callers: usize) -> [usize; 3] {
        let caller = async |_| {
            let mut takers = Vec::new();
            for _ in 0..300 / callers {
                takers.push(self.client.call(Once(0)).await.unwrap());
            }
            takers
        };
        let takers = join_all((0..callers).map(caller)).await.concat();
        [0, 1, 2].map(|number| takers.iter().filter(|&&taker| taker == number).count())
    }

    fn assert_none_ran_twice(&self) {
        let mut ids = self.started.lock().unwrap().clone();
        ids.sort_unstable();
        assert_eq!(ids.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}

fn address(number: usize) -> SocketAddr {
    ([10, 0, 0, number as u8 + 1], PORT).into()
}

/// Has `callers` make calls, each with an id of its own, for `time`. Returns how long the slowest took.
async fn load(callers: u64, time: Duration, call: impl AsyncFn(u64)) -> Duration {
    let end = Instant::now() + time;
    let caller = async |caller: u64| {
        let (mut slowest, mut id) = (Duration::ZERO, caller << 32);
        while Instant::now() < end {
            let began = Instant::now();
            id += 1;
            call(id).await;
            slowest = slowest.max(began.elapsed());
        }
        slowest
    };
    join_all((0..callers).map(caller)).await.into_iter().max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn calls_spread_evenly_and_a_slow_replica_gets_few_but_some() {
    for callers in [1, 3, 30] {
        let even = Fleet::new(1, &[10; 3]).await.shares(callers).await;
        assert!(even.iter().all(|share| (70..130).contains(share)), "{callers}: {even:?}");
        let fleet = Fleet::new(1, &[10, 10, 118]).await;
        fleet.shares(callers).await;
        let uneven = fleet.shares(callers).await;
        assert!((1..45).contains(&uneven[2]), "{callers}: {uneven:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn idempotent_calls_leave_a_frozen_and_a_killed_replica_and_both_are_taken_back() {
    for (seed, callers) in [(1, 1), (2, 1), (3, 1), (4, 8), (5, 400)] {
        let mut fleet = Fleet::new(seed, &[50; 3]).await;
        let client = fleet.client.clone();
        let calls = load(callers, ms(3000), async |id| {
            client.call(Safe(id)).await.unwrap();
        });
        let faults = async {
            sleep(ms(100 * seed)).await;
            fleet.cluster.set_dark(1, true);
            fleet.kill(1);
        };
        let (slowest, ()) = tokio::join!(calls, faults);
        assert!(slowest < ms(1500), "{seed}: {slowest:?}");
        assert_eq!(
            fleet.states(),
            [ReplicaState::Silent, ReplicaState::Silent, ReplicaState::Ready]
        );

        fleet.cluster.set_dark(1, false);
        fleet.start(1, 50).await;
        sleep(ms(1000)).await;
        assert!(fleet.shares(3).await.iter().all(|&share| share > 50));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_is_not_a_dead_replica() {
    let fleet = Fleet::new(1, &[25_000; 3]).await;
    fleet.client.call(Safe(1)).await.unwrap();
    assert_eq!(*fleet.started.lock().unwrap(), [1]);
    assert_eq!(fleet.states(), [ReplicaState::Ready; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_not_idempotent_waits_for_its_silent_replica_and_is_never_sent_again() {
    let mut fleet = Fleet::new(1, &[500; 2]).await;
    fleet.set_health(1, Health::Leaving);
    sleep(ms(10)).await;
    let outage = async {
        sleep(ms(100)).await;
        fleet.cluster.set_dark(1, true);
        sleep(ms(5000)).await;
        fleet.cluster.set_dark(1, false);
    };
    assert_eq!(tokio::join!(fleet.client.call(Once(1)), outage).0.unwrap(), 0);

    sleep(ms(1000)).await;
    let client = fleet.client.clone();
    let death = async {
        sleep(ms(100)).await;
        fleet.kill(0);
    };
    unknown(tokio::join!(client.call(Once(2)), death).0, ErrorKind::PeerLost, &["10.0.0.1"]);
    assert_eq!(*fleet.started.lock().unwrap(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_rolling_restart_fails_no_call_or_stream_and_holds_none_up() {
    let mut fleet = Fleet::new(1, &[5; 3]).await;
    let client = fleet.client.clone();
    let calls = load(16, ms(2000), async |id| {
        if id % 4 == 0 {
            client.stream(Who).await.unwrap().1.recv().await.unwrap().unwrap();
        } else {
            client.call(Once(id)).await.unwrap();
        }
    });
    let restarts = async {
        for number in [0, 1, 2, 0, 1, 2] {
            fleet.stop(number).await;
            sleep(ms(50)).await;
            fleet.start(number, 5).await;
        }
    };
    let (slowest, ()) = tokio::join!(calls, restarts);
    assert!(slowest < ms(100), "{slowest:?}");
    fleet.assert_none_ran_twice();
}

#[tokio::test(start_paused = true)]
async fn under_random_faults_no_idempotent_call_fails_and_no_other_runs_twice() {
    for seed in 0..12 {
        let mut fleet = Fleet::new(seed, &[20; 3]).await;
        fleet.cluster.network().set_link(Link { loss: 0.02, ..Link::new(1000.0, ms(10)) });
        let client = fleet.client.clone();
        let calls = load(4, ms(10_000), async |id| match seed % 2 {
            0 => drop(client.call(Safe(id)).await.unwrap()),
            _ => drop(client.call(Once(id)).await),
        });
        let faults = async {
            let mut random = SmallRng::seed_from_u64(seed);
            for _ in 0..10 {
                let number = random.random_range(0..3);
                match random.random_range(0..3) {
                    0 => fleet.stop(number).await,
                    1 => fleet.kill(number),
                    _ => fleet.cluster.set_dark(number as u8 + 1, true),
                }
                sleep(ms(random.random_range(0..2000))).await;
                fleet.cluster.set_dark(number as u8 + 1, false);
                if fleet.running[number].is_none() {
                    fleet.start(number, 20).await;
                }
            }
        };
        tokio::join!(calls, faults);
        if seed % 2 == 1 {
            fleet.assert_none_ran_twice();
        }
        sleep(ms(5000)).await;
        assert_eq!(fleet.states(), [ReplicaState::Ready; 3], "{seed}");
        assert!(fleet.replicas.status().iter().all(|replica| replica.calls_in_flight() == 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_call_moves_but_overload_is_not_multiplied() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = tensorduct::metrics::set_default_local_recorder(&recorder);
    let mut fleet = Fleet::unstarted(1, 3);
    fleet.max_calls = 1;
    for number in 0..3 {
        fleet.start(number, 1000).await;
    }
    sleep(ms(2000)).await;
    for _ in 0..10 {
        let results = join_all((0..3).map(|id| fleet.client.call(Once(id)))).await;
        assert!(results.iter().all(Result::is_ok), "{results:?}");
    }

    let mut results = join_all((0..1000).map(|id| fleet.client.call(Once(id)))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 3);
    not_run(results.pop().unwrap(), ErrorKind::Overloaded, &["overloaded"]);
    let text = recorder.handle().render();
    let line = text.lines().find(|line| line.starts_with("tensorduct_rpc_client_retries_total"));
    let retries: u32 = line.unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert!((200..350).contains(&retries), "{retries}");
}

#[tokio::test(start_paused = true)]
async fn health_reaches_clients_and_pings_and_a_leaving_replica_is_the_last_resort() {
    let fleet = Fleet::new(1, &[1; 3]).await;
    fleet.set_health(0, Health::NotReady);
    fleet.set_health(1, Health::Leaving);
    sleep(ms(5)).await;
    assert_eq!(fleet.shares(3).await, [0, 0, 300]);
    for (number, health) in
        [Health::NotReady, Health::Leaving, Health::Ready].into_iter().enumerate()
    {
        assert_eq!(fleet.caller.ping(address(number)).await.unwrap().health(), health);
    }
    Client::new(&fleet.caller, address(0)).unwrap().call(Once(0)).await.unwrap();

    fleet.set_health(2, Health::NotReady);
    sleep(ms(5)).await;
    assert_eq!(fleet.shares(3).await, [0, 300, 0]);

    fleet.set_health(1, Health::NotReady);
    sleep(ms(5)).await;
    not_run(fleet.client.call(Once(0)).await, ErrorKind::TimedOut, &["10.0.0.3:7000 is not ready"]);
    let recovery = async {
        sleep(ms(3000)).await;
        fleet.set_health(0, Health::Ready);
    };
    assert_eq!(tokio::join!(fleet.client.call(Once(0)), recovery).0.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_router_that_is_served_again_on_its_endpoint_is_taken_back() {
    let mut fleet = Fleet::new(1, &[1]).await;
    let (endpoint, server) = fleet.running[0].take().unwrap();
    server.shutdown().await.unwrap();
    assert_eq!(fleet.states(), [ReplicaState::Leaving]);
    let _server = fleet.serve(&endpoint, 0, 1).await;
    assert_eq!(fleet.client.with_timeout(ms(100)).call(Once(0)).await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_name_stands_for_all_its_addresses_as_they_change() {
    let fleet = Fleet::new(1, &[1; 3]).await;
    let set_name = |numbers: &[usize]| {
        let ips: Vec<IpAddr> = numbers.iter().map(|&number| address(number).ip()).collect();
        fleet.cluster.network().set_name("scorer.test", &ips);
    };
    fleet.replicas.set([format!("scorer.test:{PORT}")]).unwrap();
    not_run(fleet.client.call(Once(0)).await, ErrorKind::TimedOut, &["cannot resolve"]);

    for (listed, used) in [
        (&[0, 1][..], [true, true, false]),
        (&[2, 1], [false, true, true]),
        (&[], [false, true, true]),
    ] {
        set_name(listed);
        sleep(ms(6000)).await;
        assert_eq!(fleet.shares(3).await.map(|share| share > 0), used);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_removed_finishes_its_calls_and_gets_no_more() {
    let fleet = Fleet::new(1, &[1000, 1, 1]).await;
    fleet.replicas.set([address(0)]).unwrap();
    let change = async {
        sleep(ms(100)).await;
        fleet.replicas.set([address(1), address(1)]).unwrap();
        fleet.replicas.set(["10.0.0.3:7000", "no port:"]).unwrap_err();
    };
    assert_eq!(tokio::join!(fleet.client.call(Safe(1)), change).0.unwrap(), 0);
    assert_eq!((fleet.shares(3).await, fleet.states().len()), ([0, 300, 0], 1));

    fleet.replicas.set([""; 0]).unwrap();
    not_run(fleet.client.call(Once(0)).await, ErrorKind::TimedOut, &["empty"]);
}

#[tokio::test(start_paused = true)]
async fn a_call_fails_at_once_if_every_replica_refuses_the_key_or_its_endpoint_shuts_down() {
    let fleet = Fleet::new(1, &[1; 2]).await;
    let mut strangers = fleet.cluster.clone();
    strangers.credentials = Cluster::loopback().credentials;
    let replicas = Replicas::new(&strangers.endpoint(99), (0..2).map(address)).unwrap();
    let began = Instant::now();
    let refused = Client::for_replicas(&replicas).call(Once(0)).await;
    not_run(refused, ErrorKind::Authentication, &["cluster key"]);

    fleet.replicas.set([address(9)]).unwrap();
    let (stopped, ()) = tokio::join!(fleet.client.call(Once(0)), fleet.caller.shutdown());
    not_run(stopped, ErrorKind::Closed, &["shut down"]);
    assert!(began.elapsed() < ms(1000));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_allows_one_pipe_is_used_without_a_watch_on_its_health() {
    let fleet = Fleet::unstarted(1, 1);
    let endpoint = fleet.cluster.endpoint_with(1, Config::default().max_pipes(1));
    let _server = fleet.serve(&endpoint, 0, 1).await;
    assert_eq!(fleet.shares(3).await, [300, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_client_closes_its_connections() {
    let Fleet { cluster, running: _running, caller, replicas, client, .. } =
        Fleet::new(1, &[1; 3]).await;
    drop((caller, replicas, client));
    sleep(ms(1000)).await;
    assert_eq!(cluster.network().sockets(), [0, 1, 2].map(address));
}

#[tokio::test(start_paused = true)]
async fn idempotent_calls_move_when_the_caller_disconnects_their_replicas() {
    let fleet = Fleet::new(1, &[500; 2]).await;
    let disconnect = async {
        sleep(ms(100)).await;
        fleet.caller.disconnect(|_| true)
    };
    let (reply, disconnected) = tokio::join!(fleet.client.call(Safe(1)), disconnect);
    assert!(reply.unwrap() < 2 && disconnected == 2);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_no_longer_trusts_the_caller_is_not_ready() {
    let fleet = Fleet::new(1, &[1; 2]).await;
    let stranger = Credentials::from_key(ClusterKey::generate().unwrap());
    fleet.running[0].as_ref().unwrap().0.set_credentials(stranger).unwrap();
    sleep(ms(100)).await;
    assert_eq!(fleet.states(), [ReplicaState::Unreachable, ReplicaState::Ready]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_tries_its_replica_again_however_often_the_list_is_set() {
    let fleet = Fleet::new(1, &[500]).await;
    let disturb = async {
        sleep(ms(100)).await;
        fleet.caller.disconnect(|_| true);
        // More often than the shortest pause of a call.
        for _ in 0..400 {
            fleet.replicas.set([address(0)]).unwrap();
            sleep(ms(5)).await;
        }
    };
    let client = fleet.client.with_timeout(ms(1500));
    assert_eq!(tokio::join!(client.call(Safe(1)), disturb).0.unwrap(), 0);
    assert_eq!(*fleet.started.lock().unwrap(), [1, 1]);
}
