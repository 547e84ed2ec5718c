//! tower and tracing.

use std::sync::{Arc, Mutex};

use tensorduct::{
    Error, ErrorKind,
    rpc::{Handlers, Request},
};
use tokio::time::Instant;
use tower::{
    BoxError, ServiceBuilder, ServiceExt, layer::layer_fn, service_fn, timeout::TimeoutLayer,
};
use tracing::{Subscriber, span};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
};

use crate::{
    Echo, Rig, Sleep,
    common::{Cluster, ms},
    not_run, unknown,
};

#[tokio::test(start_paused = true)]
async fn stock_layers_work_on_the_client() {
    let rig = Rig::new(&Cluster::simulated(1, 0.0), |router| router).await;
    let service =
        ServiceBuilder::new().timeout(ms(1500)).concurrency_limit(1).service(rig.client.clone());
    let start = Instant::now();
    let (first, second) =
        tokio::join!(service.clone().oneshot(Sleep(1000)), service.clone().oneshot(Sleep(1000)));
    assert!(first.is_ok() && second.is_ok() && start.elapsed() > ms(2000));
    assert!(service.oneshot(Sleep(2000)).await.unwrap_err().is::<tower::timeout::error::Elapsed>());
}

#[tokio::test(start_paused = true)]
async fn layers_work_on_the_server_and_their_errors_say_whether_the_handler_ran() {
    let no_echo = layer_fn(|inner: Handlers| {
        service_fn(move |request: Request| {
            let inner = inner.clone();
            async move {
                if request.method() == "echo" {
                    return Err(BoxError::from(Error::new(ErrorKind::PermissionDenied, "not you")));
                }
                inner.oneshot(request).await
            }
        })
    });
    let shed = ServiceBuilder::new().load_shed().concurrency_limit(1);
    let build = |router: tensorduct::rpc::Router<_>| {
        router.layer(TimeoutLayer::new(ms(500))).layer(shed).layer(no_echo)
    };
    let rig = Rig::new(&Cluster::simulated(2, 0.0), build).await;

    assert_eq!(rig.client.call(Sleep(400)).await.unwrap(), 400);
    let (slow, shed) = tokio::join!(biased; rig.client.call(Sleep(600)), rig.client.call(Sleep(1)));
    unknown(slow, ErrorKind::Refused, &["timed out"]);
    not_run(shed, ErrorKind::Refused, &["overloaded"]);
    not_run(
        rig.client.call(Echo(vec![1u8].into())).await,
        ErrorKind::PermissionDenied,
        &["not you"],
    );
    assert_eq!(rig.counts.get(), [2, 1, 2]);
}

struct Names(Arc<Mutex<Vec<&'static str>>>);

impl<S: Subscriber> Layer<S> for Names {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: Context<'_, S>) {
        if span.metadata().target().starts_with("tensorduct") {
            self.0.lock().unwrap().push(span.metadata().name());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_has_one_span_at_each_end() {
    let names = Arc::default();
    // With one dispatcher, tracing would ask only the thread that first reaches a span whether it
    // is wanted, and that may be another test's.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard = tracing::subscriber::set_default(
        tracing_subscriber::registry().with(Names(Arc::clone(&names))),
    );
    let rig = Rig::new(&Cluster::simulated(3, 0.0), |router| router).await;
    rig.client.call(Sleep(0)).await.unwrap();
    assert_eq!(*names.lock().unwrap(), ["rpc.call", "rpc.serve"]);
}
