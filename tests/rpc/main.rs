//! Typed calls over real sockets and over the simulated network.
#![cfg(all(feature = "rpc", feature = "sim"))]

#[path = "../common/mod.rs"]
pub mod common;

mod calls;
mod failures;
mod headers;
mod layers;
mod metrics;
mod replicas;
mod replies;
mod shutdown;
mod streams;

use std::{
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use common::{Cluster, fails, ms};
use serde::{Deserialize, Serialize};
use tensorduct::{
    Endpoint, Error, ErrorKind, Tensor,
    rpc::{CallError, Client, Context, Method, Router, Server},
};

/// Declares a method whose error is a `String`.
macro_rules! method {
    ($type:ty, $name:literal, $reply:ty $(, $idempotent:literal)?) => {
        impl tensorduct::rpc::Method for $type {
            const NAME: &str = $name;
            $(const IDEMPOTENT: bool = $idempotent;)?
            type Reply = $reply;
            type Error = String;
        }
    };
}
use method;

#[derive(Serialize, Deserialize)]
struct Echo(Tensor);
method!(Echo, "echo", Tensor);

/// Sleeps for this many milliseconds, and returns them.
#[derive(Clone, Serialize, Deserialize)]
struct Sleep(u64);
method!(Sleep, "sleep", u64);

/// The same, declared safe to repeat.
#[derive(Serialize, Deserialize)]
struct SafeSleep(u64);
method!(SafeSleep, "sleep", u64, true);

/// How many sleeps have started, have finished, and are gone one way or the other.
#[derive(Default)]
struct Counts([AtomicU32; 3]);

struct Running(Arc<Counts>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.0[2].fetch_add(1, SeqCst);
    }
}

impl Counts {
    fn get(&self) -> [u32; 3] {
        self.0.each_ref().map(|count| count.load(SeqCst))
    }
}

type State = Arc<Counts>;

async fn sleep(context: Context<State>, Sleep(millis): Sleep) -> Result<u64, String> {
    let running = Running(Arc::clone(context.state()));
    running.0.0[0].fetch_add(1, SeqCst);
    tokio::time::sleep(ms(millis)).await;
    running.0.0[1].fetch_add(1, SeqCst);
    Ok(millis)
}

fn router(counts: &State) -> Router<State> {
    Router::new(counts.clone()).method(sleep).method(|_, Echo(tensor)| async { Ok(tensor) })
}

/// A server on host 1, and its client on host 2.
struct Rig {
    counts: State,
    endpoint: Endpoint,
    server: Server,
    client: Client,
}

impl Rig {
    async fn new(cluster: &Cluster, build: impl FnOnce(Router<State>) -> Router<State>) -> Self {
        let (counts, endpoint) = (State::default(), cluster.endpoint(1));
        let server = build(router(&counts)).serve(&endpoint, cluster.any_port(1)).await.unwrap();
        let client = Client::new(&cluster.endpoint(2), server.local_addr()).unwrap();
        Self { counts, endpoint, server, client }
    }
}

#[track_caller]
fn not_run<T, E: Debug>(result: Result<T, CallError<E>>, kind: ErrorKind, words: &[&str]) -> Error {
    match result.map(drop) {
        Err(CallError::NotRun(error)) => fails::<()>(Err(error), kind, words),
        other => panic!("{other:?} is not a refusal"),
    }
}

#[track_caller]
fn unknown<T, E: Debug>(result: Result<T, CallError<E>>, kind: ErrorKind, words: &[&str]) -> Error {
    match result.map(drop) {
        Err(CallError::Unknown(error)) => fails::<()>(Err(error), kind, words),
        other => panic!("{other:?} is not an unknown outcome"),
    }
}

#[tokio::test]
async fn two_methods_with_one_name_are_refused() {
    let router = router(&State::default()).method(|_, SafeSleep(_)| async { Ok(0) });
    let served = router.serve(&Cluster::loopback().endpoint(1), "127.0.0.1:0").await;
    fails(served, ErrorKind::AlreadyExists, &[Sleep::NAME]);
}
