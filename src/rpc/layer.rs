//! Calls as tower layers see them, with their types erased.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use tokio::sync::Mutex;
use tower::{BoxError, Service, util::BoxCloneSyncService};

use super::{
    envelope,
    replies::{RecentSize, ReplyRoom},
};
use crate::{Error, ErrorKind, Message, Peer, RecvHalf, Result, SendHalf, budget::Budget};

/// A call on its way through a server's layers.
#[derive(Debug)]
pub struct Request {
    pub(super) route: Arc<Route>,
    pub(super) peer: Peer,
    pub(super) deadline: Option<Instant>,
    pub(super) message: Message,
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

/// The way back to a caller, and whether its handler has started.
#[derive(Debug, Clone)]
pub(super) struct Line {
    pub(super) send: Arc<Mutex<SendHalf>>,
    stage: Arc<AtomicU8>,
    pub(super) one_way: bool,
}

const WAITING: u8 = 0;
const STARTED: u8 = 1;
const GIVEN_UP: u8 = 2;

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

    /// The size of the request's tensors.
    pub fn byte_len(&self) -> u64 {
        self.message.descriptor().byte_len()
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

impl Line {
    pub(super) fn new(send: SendHalf, one_way: bool) -> Self {
        Self { send: Arc::new(Mutex::new(send)), stage: Arc::new(AtomicU8::new(WAITING)), one_way }
    }

    /// Called just before the handler. A layer that queues calls can get here after the caller
    /// was told that the call did not run, and then it must not.
    pub(super) async fn start(&self) -> Result<()> {
        if self.stage.compare_exchange(WAITING, STARTED, SeqCst, SeqCst).is_err() {
            return Err(Error::new(ErrorKind::Aborted, "the call has ended"));
        }
        if self.one_way {
            // The caller may have gone, which does not cancel a one-way call.
            let _ = self.end(envelope::done()).await;
        }
        Ok(())
    }

    /// Makes sure that the handler does not start from now on, and says whether it had.
    pub(super) fn give_up(&self) -> bool {
        self.stage.compare_exchange(WAITING, GIVEN_UP, SeqCst, SeqCst) == Err(STARTED)
    }

    /// Sends the call's last message.
    pub(super) async fn end(&self, message: Message) -> Result<()> {
        let mut send = self.send.lock().await;
        send.send(message).await?;
        send.finish();
        Ok(())
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
