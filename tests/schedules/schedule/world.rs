//! What the programs of a schedule share: the network, the dice, and the way to run on a host.

use std::{
    cell::{Cell, RefCell},
    fmt::Debug,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::{
    ClusterKey, Config, Congestion, Credentials, DType, Endpoint, Error, ErrorKind, Tensor,
    sim::{Link, Network},
};
use tokio::time::{sleep, timeout};

/// Hosts are numbered from 1 to this.
pub(super) const HOSTS: u8 = 4;

/// The port of every server.
pub(super) const PORT: u16 = 1;

/// How many times a program may be stopped and started again.
const RESTARTS: u32 = 2;

pub(super) struct World {
    pub(super) network: Network,
    pub(super) harsh: bool,
    credentials: Credentials,
    rng: RefCell<SmallRng>,
    /// Each tensor that is made here holds a clone.
    tensors: Arc<()>,
    successes: Cell<u64>,
    failures: Cell<u64>,
}

/// The memory of a tensor whose life is counted.
struct Counted {
    bytes: Vec<u8>,
    _count: Arc<()>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let world = Self {
            network: Network::new(seed, Link::new(1.0, Duration::ZERO)),
            harsh: seed % 2 == 1,
            credentials: Credentials::from_key(ClusterKey::generate().unwrap()),
            rng: RefCell::new(SmallRng::seed_from_u64(!seed)),
            tensors: Arc::default(),
            successes: Cell::new(0),
            failures: Cell::new(0),
        };
        world.change_link();
        world
    }

    pub(super) fn below(&self, limit: usize) -> usize {
        self.rng.borrow_mut().random_range(0..limit)
    }

    pub(super) fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From a millisecond to `most` milliseconds, with each order of magnitude as likely.
    pub(super) fn time_up_to(&self, most: u32) -> Duration {
        let exponent: f64 = self.rng.borrow_mut().random();
        Duration::from_millis(f64::from(most).powf(exponent) as u64)
    }

    /// Sometimes waits a while, as a program does between operations.
    pub(super) async fn dawdle(&self) {
        if self.one_in(3) {
            sleep(self.time_up_to(3000)).await;
        }
    }

    /// Runs `operation`, or sometimes drops it partway, and then gives `None`.
    pub(super) async fn maybe_cancel<T>(&self, operation: impl Future<Output = T>) -> Option<T> {
        if self.one_in(4) {
            return timeout(self.time_up_to(1000), operation).await.ok();
        }
        Some(operation.await)
    }

    pub(super) fn change_link(&self) {
        self.network.set_link(Link {
            loss: self.pick(&[0.0, 0.0, 0.005, 0.03]),
            reorder: self.pick(&[0.0, 0.05]),
            ..Link::new(self.pick(&[2.0, 10.0, 50.0, 200.0]), self.time_up_to(300))
        });
    }

    /// A tensor of `len` bytes that are all `value`.
    pub(super) fn tensor(&self, value: u8, len: usize) -> Tensor {
        let owner = Counted { bytes: vec![value; len], _count: self.tensors.clone() };
        Tensor::from_owner(DType::U8, &[len], owner).unwrap()
    }

    pub(super) fn tensors_alive(&self) -> usize {
        Arc::strong_count(&self.tensors) - 1
    }

    /// Counts an outcome. Only a harsh schedule excuses a failure, and none excuses blaming a peer
    /// for breaking the protocol.
    #[track_caller]
    pub(super) fn judge<T, E: Into<Error> + Debug>(&self, result: Result<T, E>) -> Option<T> {
        match result.map_err(Into::into) {
            Ok(value) => {
                self.successes.set(self.successes.get() + 1);
                Some(value)
            }
            Err(error) => {
                let at = self.network.elapsed();
                assert!(self.harsh && error.kind() != ErrorKind::Protocol, "at {at:?}: {error:?}");
                self.failures.set(self.failures.get() + 1);
                None
            }
        }
    }

    pub(super) fn outcomes(&self) -> (u64, u64) {
        (self.successes.get(), self.failures.get())
    }

    /// Runs `program` on `host` to its end. A harsh schedule may stop it and start it again.
    pub(super) async fn run_on(&self, host: u8, program: impl AsyncFn(Endpoint)) {
        for restarts in 0.. {
            let endpoint = self.endpoint(host);
            let mut running = Box::pin(program(endpoint.clone()));
            let doomed = self.harsh && restarts < RESTARTS && self.one_in(3);
            let lifetime = if doomed { self.time_up_to(20_000) } else { Duration::MAX };
            if timeout(lifetime, &mut running).await.is_ok() {
                if !self.harsh {
                    // An outage may be holding up its last receipts, which a peer's `close` needs.
                    sleep(Duration::from_secs(30)).await;
                }
                return endpoint.shutdown().await;
            }
            match self.below(3) {
                0 => self.network.kill(ip(host)),
                1 => {
                    // The program goes on for a moment, and meets the errors of the shutdown.
                    let last_steps = timeout(self.time_up_to(10_000), &mut running);
                    let _ = tokio::join!(biased; endpoint.shutdown(), last_steps);
                }
                _ => {}
            }
            drop((running, endpoint));
            sleep(self.time_up_to(30_000)).await;
        }
    }

    /// Starts a server. It tries again while the last one on its host still has the port.
    pub(super) async fn bind<T>(&self, start: impl AsyncFn() -> Result<T, Error>) -> Option<T> {
        for _ in 0..20 {
            if let Some(server) = self.judge(start().await) {
                return Some(server);
            }
            sleep(Duration::from_secs(1)).await;
        }
        None
    }

    fn endpoint(&self, host: u8) -> Endpoint {
        let mut config = Config::default()
            .simulate(self.network.host(ip(host)))
            .congestion(self.pick(&[Congestion::Model, Congestion::Model, Congestion::Cubic]))
            .lanes(self.pick(&[1, 1, 3]));
        if !self.harsh {
            // Outages one after another may use up the default.
            config = config.connect_timeout(Duration::from_secs(600));
        }
        match self.below(4) {
            0 => config = config.memory_budget(self.pick(&[0, 300_000])),
            1 => config = config.endpoint_memory_budget(2 << 20),
            _ => {}
        }
        if self.harsh && self.one_in(3) {
            config = config.idle_timeout(self.time_up_to(500) * 10);
        }
        Endpoint::with_config(self.credentials.clone(), config).unwrap()
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) fn ip(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, host)
}

/// Where the server on `host` listens.
pub(super) fn address(host: u8) -> SocketAddr {
    (ip(host), PORT).into()
}
