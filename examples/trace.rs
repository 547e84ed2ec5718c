//! A W3C trace id that crosses two hops: from a caller, through a gateway, to a backend.
//!
//! The `traceparent` header is `00-TRACE-SPAN-FLAGS`. Every hop keeps the trace's id, and puts the id
//! of its own span in place of its caller's. One layer at each end does that for all methods.

use serde::{Deserialize, Serialize};
use tensorduct::rpc::{Client, ClientRequest, Context, Handlers, Method, Request, Router};
use tensorduct::{ClusterKey, Credentials, Endpoint, Error, Result};
use tower::{ServiceExt, filter::FilterLayer, layer::layer_fn, service_fn};

tokio::task_local! {
    /// The span that this task works for. With OpenTelemetry, it is that crate's context.
    static SPAN: Span;
}

#[derive(Clone, Copy)]
struct Span {
    trace: u128,
    id: u64,
}

impl Span {
    /// A span in the trace that `traceparent` names. With no valid one, a new trace begins.
    fn child_of(traceparent: Option<&str>) -> Self {
        let digits =
            traceparent.and_then(|text| text.split('-').nth(1)).filter(|it| it.len() == 32);
        let trace = digits.and_then(|digits| u128::from_str_radix(digits, 16).ok());
        Self {
            trace: trace.filter(|&trace| trace != 0).unwrap_or_else(rand::random),
            id: rand::random(),
        }
    }

    fn traceparent(self) -> String {
        format!("00-{:032x}-{:016x}-01", self.trace, self.id)
    }
}

/// Runs each handler inside a span of its caller's trace.
fn traced_router<S: Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    router.layer(layer_fn(|handlers: Handlers| {
        service_fn(move |request: Request| {
            let span = Span::child_of(request.headers().get("traceparent"));
            SPAN.scope(span, handlers.clone().oneshot(request))
        })
    }))
}

/// Names the current span in each call.
fn traced_client(client: &Client) -> Client {
    client.layer(FilterLayer::new(|mut request: ClientRequest| {
        if let Ok(traceparent) = SPAN.try_with(|span| span.traceparent()) {
            request.headers_mut().insert("traceparent", &traceparent)?;
        }
        Ok::<_, Error>(request)
    }))
}

/// Returns the `traceparent` that each hop got.
#[derive(Serialize, Deserialize)]
struct Hops;

impl Method for Hops {
    const NAME: &str = "hops";
    type Reply = Vec<String>;
    type Error = Error;
}

/// The state is the next hop, if there is one.
async fn hops(context: Context<Option<Client>>, _: Hops) -> Result<Vec<String>> {
    let mut seen = vec![context.headers().get("traceparent").unwrap_or("none").to_owned()];
    if let Some(next) = &**context.state() {
        seen.extend(next.with_context(&context).call(Hops).await?);
    }
    Ok(seen)
}

async fn cross_two_hops(root: Span) -> Result<Vec<String>> {
    let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
    let serve =
        |next| traced_router(Router::new(next).method(hops)).serve(&endpoint, "127.0.0.1:0");
    let backend = serve(None).await?;
    let gateway =
        serve(Some(traced_client(&Client::new(&endpoint, backend.local_addr())?))).await?;

    let client = traced_client(&Client::new(&endpoint, gateway.local_addr())?);
    let seen = SPAN.scope(root, client.call(Hops)).await?;
    endpoint.shutdown().await;
    Ok(seen)
}

#[tokio::main]
async fn main() -> Result<()> {
    let seen = cross_two_hops(Span::child_of(None)).await?;
    println!("the gateway got {}\nthe backend got {}", seen[0], seen[1]);
    Ok(())
}

#[tokio::test]
async fn both_hops_get_the_trace_and_each_its_own_parent() {
    let root = Span::child_of(None);
    let seen = cross_two_hops(root).await.unwrap();
    assert_eq!(seen[0], root.traceparent());
    assert!(seen[1][..36] == seen[0][..36] && seen[1] != seen[0], "{seen:?}");
}
