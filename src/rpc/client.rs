//! Making calls.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures::future::{BoxFuture, join_all};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::{
    CallError, CallReceiver, CallSender, Context, Method, Payload, SERVICE, StreamingMethod, body,
    client_stream,
    envelope::{self, Call, Shape},
};
use crate::{
    Address, Endpoint, Error, ErrorKind, Message, Pipe, Result, ToAddress, retry::Retry,
    sync::bounded, wire::Marker,
};

/// How stale the time that is left may be when a call leaves.
const STALE: Duration = Duration::from_millis(1);

/// Calls the methods of one server.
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
}

#[derive(Debug)]
struct Target {
    endpoint: Endpoint,
    address: Address,
    marker: Marker,
}

impl Client {
    /// A client of the server at `address`. It connects at its first call.
    pub fn new(endpoint: &Endpoint, address: impl ToAddress) -> Result<Self> {
        Self::for_service(endpoint, address, SERVICE)
    }

    /// A client of a router that was served with [`serve_service`](super::Router::serve_service).
    pub fn for_service(
        endpoint: &Endpoint,
        address: impl ToAddress,
        service: &str,
    ) -> Result<Self> {
        let target = Target {
            endpoint: endpoint.clone(),
            address: address.to_address()?,
            marker: Marker::new(service)?,
        };
        Ok(Self {
            target: Arc::new(target),
            timeout: Duration::from_secs(30),
            deadline: None,
            nested: false,
            method_name: None,
        })
    }

    /// The server's address.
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
    /// filling, but fail with [`ErrorKind::Overloaded`].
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

    /// Calls a method and waits for its reply.
    ///
    /// A call that a closing server turned away is sent again until the deadline. One that may
    /// have run is sent again only if it is [`IDEMPOTENT`](Method::IDEMPOTENT).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the handler, which may have run in part or whole.
    pub async fn call<M: Method>(&self, request: M) -> Result<M::Reply, CallError<M::Error>> {
        let missing = || {
            CallError::Unknown(Error::protocol("the reply has no value"))
                .blame(self.address(), self.name_or(M::NAME))
        };
        self.exchange(Shape::Unary, request).await?.ok_or_else(missing)
    }

    /// Makes a one-way call. Success means that the handler has started. It then runs until it
    /// ends or its deadline passes, and its result is dropped.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the handler may or may not start.
    pub async fn notify<M: Method>(&self, request: M) -> Result<(), CallError<M::Error>> {
        self.exchange(Shape::OneWay, request).await.map(drop)
    }

    /// Starts a streaming call, whose deadline covers the whole of it. Success means that the
    /// request is queued; a refusal comes from the receiver.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the call does not start.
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
    /// If the future is dropped, the call does not start.
    pub async fn stream_without_deadline<M: StreamingMethod>(
        &self,
        request: M,
    ) -> Result<(CallSender<M>, CallReceiver<M>), CallError<M::Error>> {
        self.start_stream(request, false).await
    }

    async fn exchange<M: Method>(
        &self,
        shape: Shape,
        request: M,
    ) -> Result<Option<M::Reply>, CallError<M::Error>> {
        let (began, deadline) = self.begin();
        // Whether a request has left that the server is not known to have turned away.
        let mut exposed = false;
        let tries = async {
            let message = encode(shape, self.name_or(M::NAME), Some(deadline - began), request)?;
            let mut retry = Retry::new(Duration::from_millis(10), Duration::from_secs(1));
            loop {
                let mut pipe = self.send(message.clone(), began, Some(deadline)).await?;
                pipe.finish();
                let earlier = std::mem::replace(&mut exposed, true);
                let error = match pipe.recv().await {
                    Ok(Some(reply)) => {
                        exposed = earlier;
                        return envelope::open(reply);
                    }
                    Ok(None) => {
                        return Err(CallError::Unknown(Error::protocol(
                            "the server sent no reply",
                        )));
                    }
                    Err(error) => error,
                };
                let refused = pipe.was_turned_away();
                exposed = earlier || !refused;
                use ErrorKind::{Aborted, Closed, PeerLost};
                match (refused, error.kind()) {
                    (true, Closed) => {}
                    (true, _) => return Err(CallError::NotRun(error)),
                    (false, PeerLost | Closed | Aborted) if M::IDEMPOTENT => {}
                    (false, _) => return Err(CallError::Unknown(error)),
                }
                drop(pipe);
                tracing::debug!(%error, "trying again");
                retry.pause().await;
            }
        };
        let result = timeout_at(deadline, tries).instrument(self.span(self.name_or(M::NAME))).await;
        let result = result
            .unwrap_or_else(|_| Err(CallError::NotRun(self.expired(deadline - began, exposed))));
        result
            .map_err(|error| match error {
                CallError::NotRun(error) if exposed => CallError::Unknown(error),
                error => error,
            })
            .map_err(|error| error.blame(self.address(), self.name_or(M::NAME)))
    }

    async fn start_stream<M: StreamingMethod>(
        &self,
        request: M,
        limited: bool,
    ) -> Result<(CallSender<M>, CallReceiver<M>), CallError<M::Error>> {
        let ((began, deadline), span) = (self.begin(), self.span(self.name_or(M::NAME)));
        let limit = if limited { Some(deadline) } else { self.deadline };
        let start = async {
            let message = encode(
                Shape::Streaming,
                self.name_or(M::NAME),
                limit.map(|limit| limit - began),
                request,
            )?;
            self.send(message, began, limit).await
        };
        let pipe = timeout_at(deadline, start).instrument(span.clone()).await;
        let pipe =
            pipe.unwrap_or_else(|_| Err(CallError::NotRun(self.expired(deadline - began, false))));
        Ok(client_stream::split(
            pipe.map_err(|error| error.blame(self.address(), self.name_or(M::NAME)))?,
            limit,
            span,
            self.method_name.clone(),
        ))
    }

    /// Opens a pipe and queues a call's first message, which was encoded at `began`.
    async fn send<E>(
        &self,
        mut message: Message,
        began: Instant,
        deadline: Option<Instant>,
    ) -> Result<Pipe, CallError<E>> {
        let Target { endpoint, address, marker } = &*self.target;
        let mut pipe =
            endpoint.open(address, marker, !self.nested).await.map_err(CallError::NotRun)?;
        let now = Instant::now();
        if now > began + STALE {
            message = Call::restamp(message, deadline.map(|deadline| deadline - now));
        }
        pipe.send(message).await.map_err(CallError::NotRun)?;
        Ok(pipe)
    }

    fn name_or<'a>(&'a self, own: &'static str) -> &'a str {
        self.method_name.as_deref().unwrap_or(own)
    }

    fn begin(&self) -> (Instant, Instant) {
        let now = Instant::now();
        (now, self.deadline.map_or(now + self.timeout, |fixed| fixed.min(now + self.timeout)))
    }

    /// Why the server has not been reached, if that is known to be more than silence.
    pub(crate) fn setback(&self) -> Option<Error> {
        self.target.endpoint.connect_setback(self.address())
    }

    #[cfg(feature = "kv")]
    pub(crate) fn traffic(&self) -> crate::pipe::Traffic {
        self.target.endpoint.traffic(self.address())
    }

    fn expired(&self, allowed: Duration, sent: bool) -> Error {
        if sent {
            let text = format!("no reply came within the deadline of {allowed:?}");
            return Error::new(ErrorKind::TimedOut, text);
        }
        let cause = Error::unreachable(self.address(), self.setback());
        cause
            .with_kind(ErrorKind::TimedOut)
            .context(format!("the server did not take the call within the deadline of {allowed:?}"))
    }

    fn span(&self, method: &str) -> tracing::Span {
        tracing::info_span!("rpc.call", method, server = %self.address())
    }
}

fn encode<E>(
    shape: Shape,
    method: &str,
    remaining: Option<Duration>,
    request: impl Payload,
) -> Result<Message, CallError<E>> {
    let envelope = Call { shape, remaining, method }.encode();
    envelope.and_then(|envelope| body::encode(envelope, &request)).map_err(CallError::NotRun)
}

impl<M: Method> tower::Service<M> for Client {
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
