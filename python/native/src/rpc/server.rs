//! Serving calls. A handler here only queues its call, for a Python thread or task to take.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use async_channel::{Receiver, Sender};
use pyo3::{prelude::*, types::PyDict};
use tensorduct::{
    Error, Health,
    rpc::{self, Context, Handlers, Router, Server},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tower::{BoxError, ServiceExt, layer::layer_fn, service_fn};

use super::{
    Call, Request, Value,
    call::{Queued, Streams},
};
use crate::{
    arguments::{Seconds, Settings},
    closable::Closable,
    endpoint::Endpoint,
    error::invalid,
    future::Future,
    handle::Handle,
    lock,
};

tokio::task_local! {
    /// The call's share of those that Python runs at once.
    static SLOT: Arc<OwnedSemaphorePermit>;
}

struct PythonHealth(Health);

impl<'py> FromPyObject<'_, 'py> for PythonHealth {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let text = object.to_string();
        let all = [Health::Ready, Health::NotReady, Health::Leaving];
        let found = all.into_iter().find(|health| health.to_string() == text);
        let wrong =
            || invalid(format!(r#"health is "ready", "not ready" or "leaving", not {text:?}"#));
        Ok(Self(found.ok_or_else(wrong)?))
    }
}

#[pyclass(frozen, weakref)]
pub struct RpcServer {
    server: Handle<Closable<Server>>,
    calls: Handle<Receiver<Queued>>,
    stopped: Handle<CancellationToken>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl RpcServer {
    /// Each of `methods` is a name, and whether it streams. Python has at most `slots` calls at once.
    #[staticmethod]
    fn serve(
        endpoint: &Endpoint,
        address: String,
        service: Option<String>,
        methods: Vec<(String, bool)>,
        slots: i32,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Future> {
        if slots < 1 {
            return Err(invalid(format!("workers must be 1 or more, not {slots}")).into());
        }
        // The slots bound it.
        let (queue, calls) = async_channel::unbounded();
        let stopped = CancellationToken::new();
        let builder = router(methods, slots as usize, &queue, &stopped);
        let router = Settings { keywords, builder }
            .set("max_calls", Router::max_calls)?
            .set("max_bytes", Router::max_bytes)?
            .set("health", |router, PythonHealth(health)| router.health(health))?
            .builder;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let server = match service {
                Some(service) => router.serve_service(&endpoint, address, &service).await?,
                None => router.serve(&endpoint, address).await?,
            };
            Ok(Self {
                address: server.local_addr().to_string(),
                server: Handle::new(Closable::new("server", server), network.clone()),
                calls: Handle::new(calls, network.clone()),
                stopped: Handle::new(stopped, network),
            })
        })
    }

    fn set_health(&self, health: PythonHealth) -> PyResult<Future> {
        self.server.run(|server| {
            server.alone(move |server| async move {
                server.set_health(health.0);
                Ok::<_, Error>(())
            })
        })
    }

    /// It is done once the server has stopped.
    fn stopped(&self) -> PyResult<Future> {
        self.stopped.run(|stopped| async move {
            stopped.cancelled().await;
            Ok(())
        })
    }

    /// Its result is the next call, or `None` once the server has stopped.
    fn next_call(&self) -> PyResult<Future> {
        let network = self.calls.network()?;
        self.calls.run(|calls| async move {
            Ok(calls.recv().await.ok().map(|queued| Call::new(queued, network)))
        })
    }

    fn close(&self, grace: Option<Seconds>) -> PyResult<Future> {
        self.server.run(|server| async move {
            match (server.take().await, grace) {
                (Some(server), Some(Seconds(grace))) => Ok(server.shutdown_within(grace).await?),
                (Some(server), None) => Ok(server.shutdown().await?),
                (None, _) => Ok(()),
            }
        })
    }
}

/// `stopped` is cancelled once the router is dropped.
fn router(
    methods: Vec<(String, bool)>,
    slots: usize,
    queue: &Sender<Queued>,
    stopped: &CancellationToken,
) -> Router<()> {
    let mut router = Router::new(());
    for (method, (name, streams)) in methods.into_iter().enumerate() {
        let queue = queue.clone();
        router = if streams {
            router.streaming_named(
                lasting(name),
                move |context, request: Request, inputs, outputs| {
                    let streams = Streams::new(inputs, outputs);
                    let answer = hand_over(&queue, method, context, request.0, Some(streams));
                    async { answer.await.map(drop) }
                },
            )
        } else {
            router.method_named(lasting(name), move |context, request: Request| {
                hand_over(&queue, method, context, request.0, None)
            })
        };
    }
    // A call waits for its slot before it counts as started. So one that has started always runs,
    // and one whose caller gives up meanwhile never does.
    let slots = Arc::new(Semaphore::new(slots));
    let running = Arc::new(stopped.clone().drop_guard());
    router.layer(layer_fn(move |handlers: Handlers| {
        let slots = slots.clone();
        let running = running.clone();
        service_fn(move |request: rpc::Request| {
            let _kept_by_the_service = &running;
            let (slots, handlers) = (slots.clone(), handlers.clone());
            let work: futures::future::BoxFuture<'static, Result<rpc::Response, BoxError>> =
                Box::pin(async move {
                    let slot = Arc::new(slots.acquire_owned().await?);
                    SLOT.scope(slot, handlers.oneshot(request)).await
                });
            work
        })
    }))
}

fn hand_over(
    queue: &Sender<Queued>,
    method: usize,
    context: Context<()>,
    request: Value,
    streams: Option<Streams>,
) -> impl std::future::Future<Output = Result<Value, Value>> + use<> {
    let (queued, answer) = Queued::new(method, context, request, streams, SLOT.get());
    // If Python has stopped taking calls, this one is dropped, and its answer says so.
    let _ = queue.try_send(queued);
    answer
}

/// The library wants names that last. Each is kept once, however many servers have it.
fn lasting(name: String) -> &'static str {
    // It is locked only with the GIL, so never while the process forks.
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    let name = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}
