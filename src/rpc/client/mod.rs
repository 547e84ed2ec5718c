//! Making calls.

mod call;
mod layer;
mod replicas;
mod stream;
mod target;

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use call::{Call, Progress, outcome};
use futures::future::{BoxFuture, join_all};
pub use layer::{ClientRequest, ClientResponse, ClientService};
pub use replicas::{ReplicaState, ReplicaStatus, Replicas};
pub use stream::{CallReceiver, CallSender};
use stream::{Layers, Origin};
use target::{Started, Target};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tower::{BoxError, Layer, Service, ServiceExt, util::BoxCloneSyncService};
use tracing::Instrument;

use super::{
    CallError, Context, Headers, Method, Payload, SERVICE, StreamingMethod, body,
    envelope::{self, AnswerKind, Shape},
    meter::{MethodMeter, Outcome},
};
use crate::{Address, Endpoint, Error, Result, TensorMut, ToAddress, sync::bounded, wire::Marker};

/// Calls the methods of one server, or of any of its [`Replicas`].
///
/// It is cheap to clone, makes any number of calls at once, and connects and reconnects by
/// itself. It is also a tower `Service` for every [`Method`]. The [module](super) has an example.
#[derive(Debug, Clone)]
pub struct Client {
    target: Arc<Target>,
    timeout: Duration,
    deadline: Option<Instant>,
    nested: bool,
    /// Stands in for the name that each request's type has.
    method_name: Option<Arc<str>>,
    headers: Headers,
    layers: Option<Arc<ClientService>>,
}

impl Client {
    /// A client of the one server at `address`. It connects at its first call. If a name stands for
    /// several servers, use [`for_replicas`](Self::for_replicas).
    pub fn new(endpoint: &Endpoint, address: impl ToAddress) -> Result<Self> {
        Self::for_service(endpoint, address, SERVICE)
    }

    /// A client of a router that was served with [`serve_service`](super::Router::serve_service).
    pub fn for_service(
        endpoint: &Endpoint,
        address: impl ToAddress,
        service: &str,
    ) -> Result<Self> {
        Ok(Self::of(Target::one(endpoint, address.to_address()?, Marker::new(service)?)))
    }

    /// A client that spreads its calls over `replicas`. [`Replicas`] has an example.
    pub fn for_replicas(replicas: &Replicas) -> Self {
        Self::of(Target::any_of(replicas))
    }

    /// The server's address. For replicas it is the first address that they were made with, or
    /// `0.0.0.0:0` if there was none.
    pub fn address(&self) -> &Address {
        &self.target.address
    }

    /// A client that gives each call `timeout`, connecting included. The default is 30 s.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: bounded(timeout), ..self.clone() }
    }

    /// A client for a handler's nested calls, which end no later than the call being handled.
    ///
    /// They do not wait for room on a full connection, which the calls that wait for them may be
    /// filling, but fail with [`Overloaded`](crate::ErrorKind::Overloaded).
    #[must_use]
    pub fn with_context<S>(&self, context: &Context<S>) -> Self {
        let deadline = self.deadline.into_iter().chain(context.deadline().map(Instant::from)).min();
        Self { deadline, nested: true, ..self.clone() }
    }

    /// A client whose calls go to the method `name`, whatever the `NAME` of their type. It is for
    /// names that are known only at run time, as is [`Router::method_named`](super::Router::method_named).
    #[must_use]
    pub fn with_method_name(&self, name: &str) -> Self {
        Self { method_name: Some(name.into()), ..self.clone() }
    }

    /// A client whose calls have this header too. It fails as [`Headers::insert`] does. A server of
    /// the first release gets the calls without their headers.
    pub fn with_header(&self, name: &str, value: &str) -> Result<Self> {
        let mut client = self.clone();
        client.headers.insert(name, value)?;
        Ok(client)
    }

    /// A client whose calls of every shape go through a tower layer, and then the layers added so far.
    ///
    /// A layer sees each call once, however often it is tried. A stream is inside the layer until it
    /// ends. A layer's error reaches the caller, who is told whether the handler may have run.
    ///
    /// ```
    /// # fn wrap(client: tensorduct::rpc::Client) {
    /// let client = client.layer(tower::limit::ConcurrencyLimitLayer::new(8));
    /// # }
    /// ```
    #[must_use]
    pub fn layer<L>(&self, layer: L) -> Self
    where
        L: Layer<ClientService>,
        L::Service:
            Service<ClientRequest, Response = ClientResponse> + Clone + Send + Sync + 'static,
        <L::Service as Service<ClientRequest>>::Error: Into<BoxError>,
        <L::Service as Service<ClientRequest>>::Future: Send + 'static,
    {
        let inner = self.layers.as_deref().cloned().unwrap_or(ClientService(None));
        let layered = BoxCloneSyncService::new(layer.layer(inner).map_err(Into::into));
        Self { layers: Some(Arc::new(ClientService(Some(layered)))), ..self.clone() }
    }

    /// Calls a method and waits for its reply.
    ///
    /// A call that a closing server turned away is sent again until the deadline. One that may
    /// have run is sent again only if it is [`IDEMPOTENT`](Method::IDEMPOTENT).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the handler, which may have run in part or whole.
    pub async fn call<M: Method>(&self, request: M) -> Result<M::Reply, CallError<M::Error>> {
        self.call_with(request, Vec::new()).await.0
    }

    /// As [`call`](Self::call), and also returns the headers of the reply. An error may have some too.
    ///
    /// # Cancel safety
    ///
    /// As for [`call`](Self::call).
    pub async fn call_with_reply_headers<M: Method>(
        &self,
        request: M,
    ) -> (Result<M::Reply, CallError<M::Error>>, Headers) {
        self.call_with(request, Vec::new()).await
    }

    /// As [`call`](Self::call), where the reply's tensors are `buffers`, which may be on a GPU. There is
    /// one for each, of its dtype and shape, in the order of the reply's fields. If they do not fit,
    /// the call fails although it has run.
    ///
    /// # Cancel safety
    ///
    /// As for [`call`](Self::call). The buffers are dropped with the future, or with an error.
    pub async fn call_into<M: Method>(
        &self,
        request: M,
        buffers: Vec<TensorMut>,
    ) -> Result<M::Reply, CallError<M::Error>> {
        self.call_with(request, buffers).await.0
    }

    async fn call_with<M: Method>(
        &self,
        request: M,
        buffers: Vec<TensorMut>,
    ) -> (Result<M::Reply, CallError<M::Error>>, Headers) {
        let (result, headers) = self.exchange(Shape::Unary, request, buffers).await;
        let missing = || {
            CallError::Unknown(
                Error::protocol("the reply has no value").context(self.name_or(M::NAME)),
            )
        };
        (result.and_then(|reply| reply.ok_or_else(missing)), headers)
    }

    /// Makes a one-way call. Success means that the handler has started. It then runs until it
    /// ends or its deadline passes, and its result is dropped.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the handler may or may not start.
    pub async fn notify<M: Method>(&self, request: M) -> Result<(), CallError<M::Error>> {
        self.exchange(Shape::OneWay, request, Vec::new()).await.0.map(drop)
    }

    /// Starts a streaming call, whose deadline covers the whole of it. Success means that the
    /// request is queued, or that one of the replicas has taken it. A later refusal comes from the
    /// receiver.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the call does not start, or a replica's handler is cancelled.
    pub async fn stream<M: StreamingMethod>(
        &self,
        request: M,
    ) -> Result<(CallSender<M>, CallReceiver<M>), CallError<M::Error>> {
        self.start_stream(request, true).await
    }

    /// As [`stream`](Self::stream), but only starting has a deadline. The call still fails if the
    /// server dies.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the call does not start, or a replica's handler is cancelled.
    pub async fn stream_without_deadline<M: StreamingMethod>(
        &self,
        request: M,
    ) -> Result<(CallSender<M>, CallReceiver<M>), CallError<M::Error>> {
        self.start_stream(request, false).await
    }

    fn of(target: Target) -> Self {
        Self {
            target: Arc::new(target),
            timeout: Duration::from_secs(30),
            deadline: None,
            nested: false,
            method_name: None,
            headers: Headers::new(),
            layers: None,
        }
    }

    async fn exchange<M: Method>(
        &self,
        shape: Shape,
        request: M,
        buffers: Vec<TensorMut>,
    ) -> (Result<Option<M::Reply>, CallError<M::Error>>, Headers) {
        let Self { target, .. } = self;
        let method = self.name_or(M::NAME);
        let (began, deadline) = self.begin();
        let meter = target.meter(method);
        let counted = meter.start(began);
        let progress = Arc::new(Progress::with_buffers(buffers));
        let tries = async {
            let mut call = self.encode(shape, method, began, Some(deadline), meter, request)?;
            call.is_idempotent = M::IDEMPOTENT;
            let mut answer = match &self.layers {
                None => target.exchange(&call, &progress).await?,
                Some(layers) => layers.run(self.request(method, call, &progress)).await?,
            };
            let buffers = progress.take_buffers();
            if !buffers.is_empty() && matches!(answer.kind, AnswerKind::Value) {
                answer.message =
                    Box::pin(body::copy_into(answer.message, answer.body, buffers)).await?;
            }
            Ok(answer)
        };
        let answer = timeout_at(deadline, tries).instrument(self.span(method)).await;
        progress.give_up();
        let answer = answer.unwrap_or_else(|_| Err(target.expired(deadline - began, &progress)));
        let mut ending = outcome(&answer);
        let (result, headers) = match answer {
            Ok(mut answer) => {
                let headers = std::mem::take(&mut answer.headers);
                (answer.decode(), headers)
            }
            Err(error) => {
                (Err(CallError::failed(error, progress.may_have_run())), progress.failure_headers())
            }
        };
        // The reply may not have been of its type.
        if let Some(kind) = result.as_ref().err().and_then(CallError::kind) {
            ending = Outcome::Failed(kind);
        }
        counted.end(ending);
        (result.map_err(|error| error.map(|error| target.blame(error, method, &progress))), headers)
    }

    async fn start_stream<M: StreamingMethod>(
        &self,
        request: M,
        limited: bool,
    ) -> Result<(CallSender<M>, CallReceiver<M>), CallError<M::Error>> {
        let Self { target, .. } = self;
        let method = self.name_or(M::NAME);
        let (began, deadline) = self.begin();
        let limit = if limited { Some(deadline) } else { self.deadline };
        let span = self.span(method);
        let meter = target.meter(method);
        let counted = meter.start(began);
        let progress = Arc::<Progress>::default();
        let start = async {
            let call = self.encode(Shape::Streaming, method, began, limit, meter, request)?;
            match &self.layers {
                None => Ok((target.start_stream(&call, &progress).await?, None)),
                Some(layers) => start_inside(layers, self.request(method, call, &progress)).await,
            }
        };
        let started = timeout_at(deadline, start).instrument(span.clone()).await;
        progress.give_up();
        match started.unwrap_or_else(|_| Err(target.expired(deadline - began, &progress))) {
            Ok((started, layers)) => {
                let origin =
                    Origin { name: self.method_name.clone(), span, progress, counted, layers };
                Ok(stream::split(started, limit, origin))
            }
            Err(error) => {
                counted.end(Outcome::Failed(error.kind()));
                let error = target.blame(error, method, &progress);
                Err(CallError::failed(error, progress.may_have_run()))
            }
        }
    }

    fn encode(
        &self,
        shape: Shape,
        method: &str,
        began: Instant,
        deadline: Option<Instant>,
        meter: Arc<MethodMeter>,
        request: impl Payload,
    ) -> Result<Call> {
        let remaining = deadline.map(|deadline| deadline - began);
        let envelope = envelope::Call { shape, remaining, method, has_headers: false }.encode()?;
        Ok(Call {
            is_stream: shape == Shape::Streaming,
            is_idempotent: false,
            is_nested: self.nested,
            began,
            deadline,
            message: body::encode(envelope, &request)?,
            headers: self.headers.clone(),
            meter,
        })
    }

    fn request(&self, method: &str, call: Call, progress: &Arc<Progress>) -> ClientRequest {
        let target = self.target.clone();
        ClientRequest {
            target,
            method: method.into(),
            call,
            progress: progress.clone(),
            stream: None,
        }
    }

    fn name_or<'a>(&'a self, own: &'static str) -> &'a str {
        self.method_name.as_deref().unwrap_or(own)
    }

    fn begin(&self) -> (Instant, Instant) {
        let now = Instant::now();
        (now, self.deadline.map_or(now + self.timeout, |fixed| fixed.min(now + self.timeout)))
    }

    /// Why the server has not been reached, if that is known to be more than silence.
    #[cfg(feature = "kv")]
    pub(crate) fn setback(&self) -> Option<Error> {
        self.target.setback()
    }

    #[cfg(feature = "kv")]
    pub(crate) fn traffic(&self) -> crate::pipe::Traffic {
        self.target.endpoint.traffic(self.address())
    }

    fn span(&self, method: &str) -> tracing::Span {
        tracing::info_span!("rpc.call", method, server = %self.address())
    }
}

/// Runs `layers` until the stream inside them has started.
async fn start_inside(
    layers: &ClientService,
    mut request: ClientRequest,
) -> Result<(Started, Option<Layers>)> {
    let (started, starting) = oneshot::channel();
    let (last_answer, ending) = oneshot::channel();
    request.stream = Some((started, ending));
    let mut running = layers.run(request);
    tokio::select! {
        biased;
        ended = &mut running => Err(ended.err().unwrap_or_else(|| {
            Error::invalid("a layer has answered a stream with the response of another call")
        })),
        Ok(started) = starting => Ok((started, Some(Layers::new(running, last_answer)))),
    }
}

impl<M: Method> Service<M> for Client {
    type Response = M::Reply;
    type Error = CallError<M::Error>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: M) -> Self::Future {
        let client = self.clone();
        Box::pin(async move { Client::call(&client, request).await })
    }
}

/// Makes several calls at once, and returns each one's result in the order of the requests.
///
/// ```
/// # use tensorduct::rpc::{Client, Method, gather};
/// # async fn ask<M: Method + Clone>(servers: &[Client], request: M) {
/// let replies = gather(servers.iter().map(|server| (server, request.clone()))).await;
/// # }
/// ```
///
/// # Cancel safety
///
/// Dropping the future cancels every call that is not done.
pub async fn gather<'a, M: Method>(
    calls: impl IntoIterator<Item = (&'a Client, M)>,
) -> Vec<Result<M::Reply, CallError<M::Error>>> {
    join_all(calls.into_iter().map(|(client, request)| client.call(request))).await
}
