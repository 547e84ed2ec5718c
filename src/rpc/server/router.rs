//! Building a server from handlers, layers and limits.

use std::{fmt, sync::Arc};

use rustc_hash::FxHashMap;
use tower::{BoxError, Layer, Service, ServiceExt, util::BoxCloneSyncService};

use super::{
    Context, Handlers, Inputs, Outputs, Request, Response, Server,
    admission::Admission,
    dispatch::{Dispatcher, MeteredRoute},
    layer::Route,
    replies::{RecentSize, Replies},
};
use crate::{
    Endpoint, Error, ErrorKind, Health, Message, Result, ToAddress,
    budget::Budget,
    rpc::{
        Method, Payload, SERVICE, StreamingMethod, body, envelope,
        meter::{MethodMeter, Side, UNKNOWN_METHOD},
    },
    telemetry::catalog::{
        RPC_REPLIES_LIMIT, RPC_REPLIES_USED, RPC_REQUESTS_LIMIT, RPC_REQUESTS_USED,
    },
};

/// The methods of a server, their shared state, and its limits. The [module](crate::rpc) has an example.
#[must_use]
pub struct Router<S> {
    state: Arc<S>,
    routes: Vec<Route>,
    handlers: Handlers,
    max_calls: u64,
    max_bytes: u64,
    health: Health,
    /// The budgets for requests and for replies, if calls are to wait for both.
    queues: Option<[Arc<Budget>; 2]>,
}

impl<S: Send + Sync + 'static> Router<S> {
    /// A router with no methods, whose handlers share `state`.
    pub fn new(state: S) -> Self {
        Self::sharing(Arc::new(state))
    }

    pub(crate) fn sharing(state: Arc<S>) -> Self {
        Self {
            state,
            routes: Vec::new(),
            handlers: Handlers(None),
            max_calls: 4096,
            max_bytes: 4 << 30,
            health: Health::Ready,
            queues: None,
        }
    }

    /// Handles the method `M`, both for [`call`](crate::rpc::Client::call) and for
    /// [`notify`](crate::rpc::Client::notify).
    ///
    /// Each call is a task of its own. It is dropped at its deadline, or when its caller drops
    /// the call or dies.
    pub fn method<M, F>(self, handler: impl Fn(Context<S>, M) -> F + Send + Sync + 'static) -> Self
    where
        M: Method,
        F: Future<Output = Result<M::Reply, M::Error>> + Send + 'static,
    {
        self.method_named(M::NAME, handler)
    }

    /// As [`method`](Self::method), under `name` in place of `M::NAME`. One type can so serve several
    /// methods, such as those of another language. [`String::leak`] makes a name at run time.
    pub fn method_named<M, F>(
        self,
        name: &'static str,
        handler: impl Fn(Context<S>, M) -> F + Send + Sync + 'static,
    ) -> Self
    where
        M: Method,
        F: Future<Output = Result<M::Reply, M::Error>> + Send + 'static,
    {
        self.route(
            name,
            false,
            move |context, request, _| handler(context, request),
            |reply| envelope::value(&reply),
        )
    }

    /// Handles the streaming method `M`. The stream ends when the handler returns.
    pub fn streaming<M, F>(
        self,
        handler: impl Fn(Context<S>, M, Inputs<M::Input>, Outputs<M::Output>) -> F
        + Send
        + Sync
        + 'static,
    ) -> Self
    where
        M: StreamingMethod,
        F: Future<Output = Result<(), M::Error>> + Send + 'static,
    {
        self.streaming_named(M::NAME, handler)
    }

    /// As [`streaming`](Self::streaming), under `name` in place of `M::NAME`.
    pub fn streaming_named<M, F>(
        self,
        name: &'static str,
        handler: impl Fn(Context<S>, M, Inputs<M::Input>, Outputs<M::Output>) -> F
        + Send
        + Sync
        + 'static,
    ) -> Self
    where
        M: StreamingMethod,
        F: Future<Output = Result<(), M::Error>> + Send + 'static,
    {
        let run = move |context, method, request: &mut Request| {
            let (half, bytes) = request.inputs.take().expect("a streaming call has inputs");
            handler(context, method, Inputs::new(half, bytes), Outputs::new(request.line.clone()))
        };
        self.route(name, true, run, |()| Ok(envelope::done()))
    }

    /// Wraps every method, and the layers added so far, in a tower layer.
    ///
    /// A layer's error reaches the caller, who is told whether the handler had started. Return an
    /// [`Error`] to choose its kind.
    ///
    /// ```
    /// # use tensorduct::rpc::Router;
    /// let router = Router::new(()).layer(tower::limit::ConcurrencyLimitLayer::new(8));
    /// ```
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<Handlers>,
        L::Service: Service<Request, Response = Response> + Clone + Send + Sync + 'static,
        <L::Service as Service<Request>>::Error: Into<BoxError>,
        <L::Service as Service<Request>>::Future: Send + 'static,
    {
        let layered = layer.layer(self.handlers).map_err(Into::into);
        self.handlers = Handlers(Some(BoxCloneSyncService::new(layered)));
        self
    }

    /// Sets how many calls may be in flight; more are refused with [`ErrorKind::Overloaded`].
    /// The default, 4,096, is more than one client can have open, so one alone is only slowed.
    pub fn max_calls(mut self, count: usize) -> Self {
        self.max_calls = count as u64;
        self
    }

    /// Sets how many bytes of requests and stream inputs may be in flight, and as many again of
    /// replies. The default is 4 GiB.
    ///
    /// A request that would pass it is refused at its descriptor. For replies, calls wait their
    /// turn: each is expected to have a reply as large as its method's last, unless its handler
    /// calls [`Context::reserve_reply`]. A reply that is larger than the limit is built alone.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// Sets the health that the server starts with, for one that listens before it is ready. See
    /// [`Server::set_health`].
    pub fn health(mut self, health: Health) -> Self {
        self.health = health;
        self
    }

    /// Has large requests wait for `requests`. Handlers must reserve their replies from `replies`,
    /// and make no nested calls.
    #[cfg(feature = "kv")]
    pub(crate) fn queue_within(mut self, requests: Arc<Budget>, replies: Arc<Budget>) -> Self {
        self.queues = Some([requests, replies]);
        self
    }

    /// Starts to serve on `address`, which other services of `endpoint` may share. Handlers run
    /// on the current runtime.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn serve(self, endpoint: &Endpoint, address: impl ToAddress) -> Result<Server> {
        self.serve_service(endpoint, address, SERVICE).await
    }

    /// As [`serve`](Self::serve), under a name of its own, so that routers can share a port.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn serve_service(
        self,
        endpoint: &Endpoint,
        address: impl ToAddress,
        service: &str,
    ) -> Result<Server> {
        let mut routes = FxHashMap::default();
        for route in self.routes {
            envelope::check_name(route.name)?;
            let meter = MethodMeter::new(Side::Server, service, route.name);
            let name = route.name;
            if routes.insert(name, MeteredRoute { route: Arc::new(route), meter }).is_some() {
                let text = format!("two methods are named {name:?}");
                return Err(Error::new(ErrorKind::AlreadyExists, text));
            }
        }
        let (request_queue, replies) = match self.queues {
            Some([requests, replies]) => (Some(requests), replies),
            None => {
                (None, Budget::reported(self.max_bytes, [&RPC_REPLIES_LIMIT, &RPC_REPLIES_USED]))
            }
        };
        let dispatcher = Dispatcher {
            routes,
            unknown_method: MethodMeter::new(Side::Server, service, UNKNOWN_METHOD),
            handlers: self.handlers,
            admission: Admission {
                calls: Budget::new(self.max_calls),
                requests: Budget::reported(
                    self.max_bytes,
                    [&RPC_REQUESTS_LIMIT, &RPC_REQUESTS_USED],
                ),
                replies: Replies::new(replies),
                request_queue,
            },
            patience: endpoint.config().liveness_timeout,
        };
        let listener = endpoint.listen_as(address, service, self.health).await?;
        Ok(Server::start(listener, dispatcher, endpoint))
    }

    fn route<M: Payload, T: 'static, E: Payload, F>(
        mut self,
        name: &'static str,
        streaming: bool,
        handler: impl Fn(Context<S>, M, &mut Request) -> F + Send + Sync + 'static,
        encode: fn(T) -> Result<Message>,
    ) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let (handler, state) = (Arc::new(handler), self.state.clone());
        let run = move |mut request: Request| -> futures::future::BoxFuture<'static, _> {
            let (handler, state) = (handler.clone(), state.clone());
            Box::pin(async move {
                let message = request.message.take().expect("a request runs once");
                let method = body::decode(message, request.body)?;
                let context = Context {
                    state,
                    peer: request.peer.clone(),
                    deadline: request.deadline,
                    headers: std::mem::take(&mut request.headers),
                    call: request.line.state.clone(),
                    reply_room: request.reply_room.clone(),
                };
                request.line.start().await?;
                let (message, ok) = match handler(context, method, &mut request).await {
                    Ok(reply) => (encode(reply)?, true),
                    Err(error) => (envelope::application_error(&error)?, false),
                };
                Ok(Response { message, ok, headers: request.line.state.reply_headers() })
            })
        };
        self.routes.push(Route {
            name,
            streaming,
            reply_size: RecentSize::new(),
            run: Box::new(run),
        });
        self
    }
}

impl<S> fmt::Debug for Router<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").field("methods", &self.routes).finish_non_exhaustive()
    }
}
