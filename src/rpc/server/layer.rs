//! Calls as tower layers see them, with their types erased.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use tower::{BoxError, Service, util::BoxCloneSyncService};

use super::{
    line::Line,
    replies::{RecentSize, ReplyRoom},
};
use crate::{Message, Peer, RecvHalf, Result, budget::Budget, rpc::Headers};

/// A call on its way through a server's layers.
#[derive(Debug)]
pub struct Request {
    pub(super) route: Arc<Route>,
    pub(super) peer: Peer,
    pub(super) deadline: Option<Instant>,
    pub(super) headers: Headers,
    /// `None` once its route has decoded it, which no layer sees.
    pub(super) message: Option<Message>,
    /// Where the body starts in the message's metadata.
    pub(super) body: usize,
    /// For a streaming call, its inputs and what counts their bytes.
    pub(super) inputs: Option<(RecvHalf, Arc<Budget>)>,
    pub(super) reply_room: Arc<ReplyRoom>,
    pub(super) line: Line,
}

/// A handler's result on its way back through a server's layers.
#[derive(Debug)]
pub struct Response {
    pub(super) message: Message,
    pub(super) ok: bool,
    pub(super) headers: Headers,
}

/// The service that a layer wraps: a router's handlers, inside any layers added before.
#[derive(Debug, Clone)]
pub struct Handlers(pub(super) Option<BoxCloneSyncService<Request, Response, BoxError>>);

/// One method of a router.
pub(super) struct Route {
    pub(super) name: &'static str,
    pub(super) streaming: bool,
    pub(super) reply_size: RecentSize,
    pub(super) run: Box<dyn Fn(Request) -> BoxFuture<'static, Result<Response>> + Send + Sync>,
}

impl Request {
    /// The method's name.
    pub fn method(&self) -> &'static str {
        self.route.name
    }

    /// The caller, with its authenticated identity.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// When the call will be dropped. Only a streaming call can have no deadline.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The caller's headers, as the layers outside this one have left them.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }

    /// The same, to change what the inner layers and the handler see.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.headers
    }

    /// As [`Context::set_reply_header`](super::Context::set_reply_header). The caller gets it even
    /// if a layer then fails the call.
    pub fn set_reply_header(&self, name: &str, value: &str) -> Result<()> {
        self.line.state.set_reply_header(name, value)
    }

    /// The size of the request's tensors.
    pub fn byte_len(&self) -> u64 {
        self.message.as_ref().map_or(0, |message| message.descriptor().byte_len())
    }

    pub(super) fn run(self) -> BoxFuture<'static, Result<Response>> {
        (self.route.clone().run)(self)
    }
}

impl Response {
    /// False if the handler returned its own error.
    pub fn is_ok(&self) -> bool {
        self.ok
    }

    /// The headers that the handler and the inner layers have set.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }

    /// The same, to change what the caller gets. A one-way caller has had its answer already.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.headers
    }
}

impl Service<Request> for Handlers {
    type Response = Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |layered| layered.poll_ready(cx))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        match &mut self.0 {
            Some(layered) => layered.call(request),
            None => Box::pin(async { Ok(request.run().await?) }),
        }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
