//! Which runtime an endpoint uses, and what happens when that will not do.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

use tensorduct::{Config, Endpoint, ErrorKind};
use tokio::runtime::{Builder, Runtime};

use crate::{
    Pair,
    common::{Cluster, fails, ms},
    expect, numbered,
};

/// An executor that has nothing of tokio's.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

fn on(runtime: &Runtime) -> Config {
    Config::default().runtime(runtime.handle().clone())
}

#[test]
fn with_a_named_runtime_or_threads_of_its_own_an_endpoint_works_from_any_executor() {
    let runtime = Runtime::new().unwrap();
    block_on(async {
        let threads = Config::default().io_threads(1).connect_timeout(ms(2000));
        let mut pair = Pair::with(&Cluster::loopback(), on(&runtime), threads).await;
        let (mut near, mut far) = pair.pipe().await;
        near.send(numbered(0, 3_000_000)).await.unwrap();
        expect(&mut far, &numbered(0, 3_000_000)).await;
        near.close().await.unwrap();

        let named = pair.client.listen("localhost:0").await.unwrap();
        pair.server.ping(named.local_addr()).await.unwrap();
        pair.client.shutdown().await;
        pair.server.shutdown().await;
    });
}

#[test]
fn when_its_runtime_ends_every_use_of_an_endpoint_says_so() {
    let (cluster, runtime) = (Cluster::loopback(), Runtime::new().unwrap());
    let config = on(&runtime);
    let mut pair = block_on(Pair::with(&cluster, config.clone(), config.clone()));
    let (mut near, _far) = block_on(pair.pipe());
    drop(runtime);

    let ended = ["runtime of this endpoint has ended"];
    block_on(async {
        assert!(near.recv().await.is_err());
        fails(pair.listener.accept().await, ErrorKind::Closed, &ended);
        fails(pair.client.connect(pair.listener.local_addr()).await, ErrorKind::Closed, &ended);
        fails(pair.server.listen("127.0.0.1:0").await, ErrorKind::Closed, &ended);
        pair.server.shutdown().await;
    });
    fails(Endpoint::with_config(cluster.credentials, config), ErrorKind::Closed, &ended);
}

#[test]
fn a_runtime_without_timers_or_io_is_refused_at_creation() {
    let lacking = [
        (Builder::new_current_thread().enable_io().build().unwrap(), "no timers"),
        (Builder::new_current_thread().enable_time().build().unwrap(), "no I/O"),
    ];
    for (runtime, words) in lacking {
        let made = runtime.block_on(async { Endpoint::new(Cluster::loopback().credentials) });
        fails(made, ErrorKind::InvalidInput, &[words, "enable_all"]);
    }
}

#[test]
fn settings_that_conflict_or_overflow_are_named() {
    let runtime = Runtime::new().unwrap();
    let cases = [
        (on(&runtime).io_threads(2), "io_threads must be 0"),
        (on(&runtime).idle_timeout(ms(0)), "idle_timeout"),
        (on(&runtime).max_pipes(1 << 40), "1099511627776"),
    ];
    for (config, words) in cases {
        let made = Endpoint::with_config(Cluster::loopback().credentials, config);
        fails(made, ErrorKind::InvalidInput, &[words]);
    }
}
