//! Calls that succeed, and their deadlines.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::{FutureExt, future::join_all};
use serde::{Deserialize, Serialize};
use tensorduct::{
    ErrorKind, Message, Tensor,
    rpc::{CallError, Client, Context, Method, Router, gather},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Echo, Rig, Sleep,
    common::{Cluster, ms},
    method, not_run, unknown,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Nested {
    list: Vec<Tensor>,
    maybe: Option<Tensor>,
    named: BTreeMap<String, Either>,
    long: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Either {
    Number { values: u64 },
    Dense { values: Tensor },
    Empty,
}
method!(Nested, "nested", Nested);

#[tokio::test]
async fn tensors_travel_anywhere_in_a_type_and_are_not_copied() {
    let rig = Rig::new(&Cluster::loopback(), |router| {
        router.method(|_, nested: Nested| async { Ok(nested) })
    })
    .await;
    for long in [0, 3_000_000] {
        let request = Nested {
            list: (0..5).map(|len| vec![len as f32; len * 50_000].into()).collect(),
            maybe: Some(vec![true, false].into()),
            named: [
                ("a".into(), Either::Dense { values: vec![1i64].into() }),
                ("b".into(), Either::Empty),
            ]
            .into(),
            long: "x".repeat(long),
        };
        assert!(rig.client.call(request.clone()).await.unwrap() == request);
    }

    // The caller's own buffer is what waits for the network, so it is not released before.
    let (tensor, released) = Tensor::from(vec![1u8; 1 << 20]).track();
    let (mut call, mut released) = (Box::pin(rig.client.call(Echo(tensor))), Box::pin(released));
    assert!(call.as_mut().now_or_never().is_none() && released.as_mut().now_or_never().is_none());
    call.await.unwrap();
    released.await;
}

#[tokio::test]
async fn a_type_may_gain_and_lose_fields_between_versions() {
    #[derive(Serialize, Deserialize)]
    struct Old {
        a: u8,
        gone: Tensor,
    }
    #[derive(Serialize, Deserialize)]
    struct New {
        #[serde(default)]
        added: u64,
        a: u64,
    }
    method!(Old, "versioned", u64);
    method!(New, "versioned", u64);
    let rig = Rig::new(&Cluster::loopback(), |router| {
        router.method(|_, new: New| async move { Ok(new.a + new.added) })
    })
    .await;
    assert_eq!(rig.client.call(Old { a: 7, gone: vec![1u8].into() }).await.unwrap(), 7);
}

#[tokio::test]
async fn a_handler_sees_its_caller_and_returns_its_own_error_type() {
    #[derive(Serialize, Deserialize)]
    struct Who;
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Denied {
        Key(String),
    }
    impl Method for Who {
        const NAME: &str = "who";
        type Reply = ();
        type Error = Denied;
    }
    let who = |context: Context<_>, Who| async move {
        Err(Denied::Key(context.peer().identity().key_fingerprint().unwrap().to_owned()))
    };
    let rig = Rig::new(&Cluster::loopback(), |router| router.method(who)).await;
    let ping = rig.endpoint.ping(rig.server.local_addr()).await.unwrap();
    let expected = Denied::Key(ping.peer().identity().key_fingerprint().unwrap().to_owned());
    assert!(
        matches!(rig.client.call(Who).await, Err(CallError::Application(error)) if error == expected)
    );
}

#[tokio::test(start_paused = true)]
async fn a_deadline_or_a_dropped_call_drops_the_handler() {
    let rig = Rig::new(&Cluster::simulated(1, 0.0), |router| router).await;
    rig.client.call(Sleep(0)).await.unwrap();
    let start = Instant::now();
    unknown(
        rig.client.with_timeout(ms(100)).call(Sleep(5000)).await,
        ErrorKind::TimedOut,
        &["100ms", "sleep"],
    );
    assert_eq!(start.elapsed(), ms(100));
    assert!(timeout(ms(100), rig.client.call(Sleep(5000))).await.is_err());
    sleep(ms(20)).await;
    assert_eq!(rig.counts.get(), [3, 1, 3]);
}

#[tokio::test(start_paused = true)]
async fn the_server_keeps_a_deadline_by_itself_less_the_time_spent_connecting() {
    let cluster = Cluster::simulated(2, 0.0);
    let rig = Rig::new(&cluster, |router| router).await;
    cluster.set_dark(1, true);
    let partition = async {
        sleep(ms(2000)).await;
        cluster.set_dark(1, false);
        sleep(ms(2000)).await;
        cluster.set_dark(1, true);
    };
    let client = rig.client.with_timeout(ms(5000));
    let (result, ()) = tokio::join!(client.call(Sleep(60_000)), partition);
    unknown(result, ErrorKind::TimedOut, &[]);
    assert_eq!(rig.counts.get(), [1, 0, 0]);
    sleep(ms(15)).await;
    assert_eq!(rig.counts.get(), [1, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_one_way_call_returns_when_its_handler_starts_and_outlives_its_caller() {
    let Rig { client, counts, server: _server, .. } =
        Rig::new(&Cluster::simulated(3, 0.0), |router| router).await;
    client.notify(Sleep(1000)).await.unwrap();
    client.with_timeout(ms(500)).notify(Sleep(1000)).await.unwrap();
    drop(client);
    assert_eq!(counts.get(), [2, 0, 0]);
    sleep(ms(2000)).await;
    assert_eq!(counts.get(), [2, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn replies_are_gathered_in_request_order() {
    let cluster = Cluster::simulated(4, 0.01);
    let (first, second) =
        (Rig::new(&cluster, |router| router).await, Rig::new(&cluster, |router| router).await);
    let absent = Client::new(&cluster.endpoint(2), "10.0.0.9:1").unwrap().with_timeout(ms(500));
    let mut replies =
        gather([(&first.client, Sleep(900)), (&second.client, Sleep(1)), (&absent, Sleep(2))])
            .await;
    not_run(replies.pop().unwrap(), ErrorKind::TimedOut, &["10.0.0.9:1", "UDP"]);
    assert_eq!(replies.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [900, 1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn five_thousand_calls_at_once_all_finish() {
    let rig = Rig::new(&Cluster::loopback(), |router| router).await;
    let replies = gather((0..5000).map(|n| (&rig.client, Echo(vec![n].into())))).await;
    assert!(replies.into_iter().zip(0..).all(|(reply, n)| reply.unwrap() == Tensor::from(vec![n])));
}

#[tokio::test(start_paused = true)]
async fn calls_that_nest_under_a_small_limit_finish_or_are_told_of_overload() {
    /// Calls the other server, this many times in all.
    #[derive(Serialize, Deserialize)]
    struct Bounce(u8);
    impl Method for Bounce {
        const NAME: &str = "bounce";
        type Reply = ();
        type Error = tensorduct::Error;
    }
    let cluster = Cluster::simulated(5, 0.0);
    let (deadlines, mut servers) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
    for (host, other) in [(1, "10.0.0.2:1"), (2, "10.0.0.1:1")] {
        let (endpoint, deadlines) = (cluster.endpoint(host), deadlines.clone());
        let state = Client::new(&endpoint, other).unwrap();
        let router = Router::new(state).max_calls(4).method(move |context, Bounce(left)| {
            deadlines.lock().unwrap().push(context.deadline().unwrap());
            let next = context.state().with_context(&context);
            async move { if left > 0 { Ok(next.call(Bounce(left - 1)).await?) } else { Ok(()) } }
        });
        servers.push(router.serve(&endpoint, format!("10.0.0.{host}:1")).await.unwrap());
    }
    let client = Client::new(&cluster.endpoint(3), "10.0.0.1:1").unwrap().with_timeout(ms(10_000));
    let start = Instant::now();
    client.call(Bounce(2)).await.unwrap();
    assert!(
        deadlines
            .lock()
            .unwrap()
            .iter()
            .all(|&deadline| deadline < (start + ms(10_040)).into_std())
    );

    let results = join_all((0..50).map(|_| client.call(Bounce(2)))).await;
    let errors: Vec<tensorduct::Error> =
        results.into_iter().filter_map(|result| Some(result.err()?.into())).collect();
    assert!(!errors.is_empty() && errors.iter().all(|error| error.kind() == ErrorKind::Overloaded));
    assert!(start.elapsed() < ms(1000));
}

#[tokio::test]
async fn a_server_shares_its_port_with_pipes() {
    let rig = Rig::new(&Cluster::loopback(), |router| router).await;
    let mut listener = rig.endpoint.listen(rig.server.local_addr()).await.unwrap();
    rig.endpoint
        .connect(rig.server.local_addr())
        .await
        .unwrap()
        .send(Message::new())
        .await
        .unwrap();
    assert!(listener.accept().await.unwrap().recv().await.unwrap().is_some());
    assert_eq!(rig.client.call(Sleep(0)).await.unwrap(), 0);
}

#[tokio::test]
async fn one_type_serves_methods_that_are_named_at_run_time() {
    #[derive(Serialize, Deserialize)]
    struct Any(u32);
    method!(Any, "unused", u32);

    let cluster = Cluster::simulated(1, 0.0);
    let mut router = Router::new(());
    for factor in [2, 3] {
        let name = format!("times {factor}").leak();
        router = router.method_named(name, move |_, Any(value)| async move { Ok(value * factor) });
    }
    let server = router.serve(&cluster.endpoint(1), cluster.any_port(1)).await.unwrap();
    let client = Client::new(&cluster.endpoint(2), server.local_addr()).unwrap();
    assert_eq!(client.with_method_name("times 3").call(Any(5)).await.unwrap(), 15);
    let error = client.with_method_name("times 4").call(Any(5)).await.unwrap_err();
    assert!(error.to_string().contains("times 4: the server has no method"), "{error}");
    assert_eq!(client.call(Any(5)).await.unwrap_err().kind(), Some(ErrorKind::NotFound));
}

#[tokio::test(start_paused = true)]
async fn a_client_of_a_crowded_server_can_have_hundreds_of_calls_in_flight() {
    let cluster = Cluster::simulated(3, 0.0);
    let rig = Rig::new(&cluster, |router| router).await;
    let crowd: Vec<_> = (0..260).map(|_| cluster.endpoint(3)).collect();
    for pinged in join_all(crowd.iter().map(|it| it.ping(rig.server.local_addr()))).await {
        pinged.unwrap();
    }
    let began = Instant::now();
    for result in join_all((0..500).map(|_| rig.client.call(Sleep(1000)))).await {
        result.unwrap();
    }
    assert!(began.elapsed() < ms(2000), "{:?}", began.elapsed());
}
