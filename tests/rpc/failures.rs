//! Calls that fail, and what they say about having run.

use serde::{Deserialize, Serialize};
use tensorduct::{Config, DType, ErrorKind, Limits, Tensor, rpc::Client};
use tokio::time::{Instant, sleep};

use crate::{
    Echo, Rig, SafeSleep, Sleep,
    common::{Cluster, fails, ms},
    method, not_run, router, unknown,
};

#[tokio::test]
async fn an_unknown_method_a_bad_body_and_a_panic_each_fail_alone() {
    #[derive(Serialize, Deserialize)]
    struct Missing;
    #[derive(Serialize, Deserialize)]
    struct Mistyped(String);
    #[derive(Serialize, Deserialize)]
    struct WrongReply(u64);
    #[derive(Serialize, Deserialize)]
    struct Panic;
    method!(Missing, "missing", ());
    method!(Mistyped, "sleep", u64);
    method!(WrongReply, "sleep", String);
    method!(Panic, "panic", ());
    let rig = Rig::new(&Cluster::loopback(), |router| {
        router.method(|_, Panic| async { panic!("a secret") })
    })
    .await;

    not_run(
        rig.client.call(Missing).await,
        ErrorKind::NotFound,
        &["\"missing\"", "echo, panic, sleep"],
    );
    not_run(rig.client.call(Mistyped("soon".into())).await, ErrorKind::InvalidInput, &["decode"]);
    not_run(rig.client.notify(Mistyped("soon".into())).await, ErrorKind::InvalidInput, &["decode"]);
    unknown(rig.client.call(WrongReply(0)).await, ErrorKind::InvalidInput, &["decode"]);
    assert!(
        !unknown(rig.client.call(Panic).await, ErrorKind::Aborted, &["panicked"])
            .to_string()
            .contains("secret")
    );
    assert_eq!(rig.client.call(Sleep(0)).await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn limits_refuse_a_call_early_and_stop_its_upload() {
    let cluster = Cluster::simulated(1, 0.0);
    let rig = Rig::new(&cluster, |router| router.max_bytes(3_000_000).max_calls(2)).await;
    let zeros = |len| Echo(Tensor::zeros(DType::U8, &[len]).unwrap());
    for len in [1 << 30, 100_000_000] {
        not_run(rig.client.call(zeros(len)).await, ErrorKind::TooLarge, &["3000000"]);
    }
    sleep(ms(5000)).await;
    assert!(cluster.network().counts().offered < 2000);

    let (first, second) =
        tokio::join!(biased; rig.client.call(zeros(2_000_000)), rig.client.call(zeros(2_000_000)));
    first.unwrap();
    not_run(second, ErrorKind::Overloaded, &["3000000 bytes"]);
    let call = || rig.client.call(Sleep(100));
    let (first, second, third) = tokio::join!(biased; call(), call(), call());
    assert!(first.is_ok() && second.is_ok());
    not_run(third, ErrorKind::Overloaded, &["2 of 2 calls"]);
}

#[tokio::test]
async fn a_reply_over_the_callers_limit_is_an_error_and_not_a_hang() {
    let cluster = Cluster::loopback();
    let rig = Rig::new(&cluster, |router| router).await;
    let limited =
        cluster.endpoint_with(2, Config::default().limits(Limits::default().message_bytes(10)));
    let reply = Client::new(&limited, rig.server.local_addr())
        .unwrap()
        .call(Echo(vec![0u8; 11].into()))
        .await;
    unknown(reply, ErrorKind::TooLarge, &["reply", "11", "10"]);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_only_what_is_safe_runs_again() {
    let cluster = Cluster::simulated(2, 0.0);
    let Rig { counts, endpoint, server, client } = Rig::new(&cluster, |router| router).await;
    let (address, start) = (server.local_addr(), Instant::now());
    let restart = async {
        sleep(ms(500)).await;
        cluster.set_dark(1, true);
        drop(server);
        endpoint.shutdown().await;
        cluster.set_dark(1, false);
        router(&counts).serve(&cluster.endpoint(1), address).await.unwrap()
    };
    let (risky, safe, _server) =
        tokio::join!(client.call(Sleep(1000)), client.call(SafeSleep(1000)), restart);
    unknown(risky, ErrorKind::PeerLost, &["restarted", &address.to_string()]);
    assert_eq!((safe.unwrap(), counts.get()), (1000, [3, 1, 3]));
    assert!(start.elapsed() < ms(10_000));
    client.call(Sleep(0)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn shutdown_drains_and_new_calls_wait_for_the_next_server() {
    let cluster = Cluster::simulated(3, 0.0);
    let Rig { counts, endpoint, server, client } = Rig::new(&cluster, |router| router).await;
    let address = server.local_addr();
    let replace = async {
        sleep(ms(500)).await;
        server.shutdown().await.unwrap();
        assert_eq!(counts.get(), [1, 1, 1]);
        endpoint.shutdown().await;
        router(&counts).serve(&cluster.endpoint(1), address).await.unwrap()
    };
    let late = async {
        sleep(ms(600)).await;
        client.call(Sleep(1)).await
    };
    let (early, late, server) = tokio::join!(client.call(Sleep(2000)), late, replace);
    assert_eq!((early.unwrap(), late.unwrap()), (2000, 1));

    let cut = async {
        sleep(ms(100)).await;
        server.shutdown_within(ms(100)).await
    };
    let (call, cut) = tokio::join!(client.call(Sleep(9000)), cut);
    fails(cut, ErrorKind::TimedOut, &["1 calls"]);
    unknown(call, ErrorKind::Aborted, &[]);
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_does_not_wait_for_a_connection_that_its_callers_fill() {
    #[derive(Serialize, Deserialize)]
    struct Outer;
    method!(Outer, "outer", bool);
    let cluster = Cluster::simulated(4, 0.0);
    let endpoint = cluster.endpoint_with(1, Config::default().max_pipes(1));
    let client = Client::new(&cluster.endpoint(2), "10.0.0.1:1").unwrap();
    let router = tensorduct::rpc::Router::new(client.clone()).method(|context, Outer| async move {
        let nested = context.state().with_context(&context).call(Outer).await;
        Ok(nested.is_err_and(|error| error.kind() == Some(ErrorKind::Overloaded)))
    });
    let _server = router.serve(&endpoint, "10.0.0.1:1").await.unwrap();
    assert!(client.call(Outer).await.unwrap());
}
