//! Headers, and the layers of a client.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tensorduct::{
    Error, ErrorKind,
    rpc::{
        ClientRequest, ClientResponse, ClientService, Headers, Request, Response, StreamingMethod,
    },
};
use tower::{
    BoxError, ServiceExt, buffer::BufferLayer, filter::FilterLayer, layer::layer_fn,
    limit::ConcurrencyLimitLayer, service_fn, timeout::TimeoutLayer, util::MapResponseLayer,
};

use crate::{
    Rig, Sleep,
    common::{Cluster, ms},
    method, not_run, unknown,
};

/// Returns the value of this header, or fails if there is none.
#[derive(Serialize, Deserialize)]
struct Show(String);
method!(Show, "show", String);

/// Sends the value of the header `id` this many times, and sets `sent` before the second.
#[derive(Serialize, Deserialize)]
struct Repeat(u8);

impl StreamingMethod for Repeat {
    const NAME: &str = "repeat";
    type Input = ();
    type Output = String;
    type Error = Error;
}

async fn rig() -> Rig {
    let check = |mut request: Request| {
        request.set_reply_header("realm", "ours")?;
        if request.headers_mut().remove("token").is_some_and(|token| token != "good") {
            return Err(Error::new(ErrorKind::PermissionDenied, "no entry"));
        }
        request.headers_mut().insert("user", "ada")?;
        Ok(request)
    };
    let stamp = |mut response: Response| {
        response.headers_mut().insert("stamp", "layer").unwrap();
        response
    };
    Rig::new(&Cluster::simulated(1, 0.01), |router| {
        router
            .method(|context, Show(name)| async move {
                context.set_reply_header("asked", &name).unwrap();
                context.headers().get(&name).map(str::to_owned).ok_or(name)
            })
            .streaming(|context, Repeat(count), _, outputs| async move {
                for sent in 0..count {
                    if sent == 1 {
                        context.set_reply_header("sent", "1")?;
                    }
                    outputs.send(context.headers().get("id").unwrap().to_owned()).await?;
                }
                Ok(())
            })
            .layer(FilterLayer::new(check))
            .layer(MapResponseLayer::new(stamp))
    })
    .await
}

fn names(headers: &Headers) -> Vec<&str> {
    headers.iter().map(|(name, _)| name).collect()
}

#[tokio::test(start_paused = true)]
async fn a_servers_layers_read_and_set_headers_and_every_kind_of_answer_carries_them() {
    let rig = rig().await;
    let client = rig.client.with_header("Token", "good").unwrap();
    let (user, headers) = client.call_with_reply_headers(Show("user".into())).await;
    assert_eq!((&*user.unwrap(), names(&headers)), ("ada", vec!["realm", "asked", "stamp"]));

    let (token, headers) = client.call_with_reply_headers(Show("token".into())).await;
    assert_eq!((token.unwrap_err().kind(), headers.get("asked")), (None, Some("token")));

    let client = client.with_header("token", "bad").unwrap();
    let (refused, headers) = client.call_with_reply_headers(Sleep(0)).await;
    not_run(refused, ErrorKind::PermissionDenied, &["no entry"]);
    assert_eq!((names(&headers), rig.counts.get()), (vec!["realm"], [0; 3]));
}

#[tokio::test(start_paused = true)]
async fn the_largest_headers_cross_beside_a_long_body() {
    let rig = rig().await;
    let value = "é".repeat((Headers::MAX_BYTES - 8) / 2);
    let client = rig.client.with_header("a", &value).unwrap();
    assert_eq!(client.call(Show("a".into())).await.unwrap(), value);
    let long = "b".repeat(5000);
    assert_eq!(client.call(Show(long.clone())).await.unwrap_err().to_string(), long);
}

#[tokio::test(start_paused = true)]
async fn a_clients_layer_is_around_calls_of_every_shape_until_they_end() {
    let rig = rig().await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let client = rig.client.layer(layer_fn(move |servers: ClientService| {
        let noted = noted.clone();
        service_fn(move |mut request: ClientRequest| {
            let (servers, noted) = (servers.clone(), noted.clone());
            request.headers_mut().insert("id", "7").unwrap();
            let method = request.method().to_owned();
            let work: futures::future::BoxFuture<'static, Result<ClientResponse, BoxError>> =
                Box::pin(servers.oneshot(request));
            async move {
                let mut response = work.await?;
                noted.lock().unwrap().push(format!("{method} {:?}", response.headers()));
                response.headers_mut().remove("realm");
                Ok::<_, BoxError>(response)
            }
        })
    }));
    assert_eq!(client.call(Show("id".into())).await.unwrap(), "7");
    client.notify(Sleep(0)).await.unwrap();

    let (_inputs, mut outputs) = client.stream(Repeat(3)).await.unwrap();
    for expected in [&["realm"][..], &["realm", "sent"], &["realm", "sent"]] {
        assert_eq!(outputs.recv().await.unwrap().unwrap(), "7");
        assert_eq!(names(outputs.headers()), expected);
    }
    assert_eq!(seen.lock().unwrap().len(), 2);
    assert_eq!(outputs.recv().await.unwrap(), None);
    assert_eq!(names(outputs.headers()), ["sent", "stamp"]);
    let expected = [
        r#"show {"realm", "asked", "stamp"}"#,
        r#"sleep {"realm"}"#,
        r#"repeat {"realm", "sent", "stamp"}"#,
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_clients_layer_that_fails_a_call_says_whether_it_may_have_run() {
    let rig = rig().await;
    let hasty = rig.client.layer(TimeoutLayer::new(ms(1000)));
    unknown(hasty.call(Sleep(5000)).await, ErrorKind::Refused, &["timed out"]);

    let queued = rig.client.layer(ConcurrencyLimitLayer::new(1)).layer(BufferLayer::new(4));
    let brief = queued.with_timeout(ms(100));
    let (first, second) = tokio::join!(biased; queued.call(Sleep(5000)), brief.call(Sleep(0)));
    first.unwrap();
    not_run(second, ErrorKind::TimedOut, &[]);
    tokio::time::sleep(ms(1000)).await;
    assert_eq!(rig.counts.get()[0], 2);
}
