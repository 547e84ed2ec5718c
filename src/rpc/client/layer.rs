//! Calls as a client's tower layers see them, with their types erased.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use super::{
    call::{Call, Progress},
    target::{Started, Target},
};
use crate::{
    Error, ErrorKind, Result,
    rpc::{
        Headers,
        envelope::{Answer, AnswerKind},
        error::from_layer,
    },
};

/// A call on its way through a client's layers.
#[derive(Debug)]
pub struct ClientRequest {
    pub(super) target: Arc<Target>,
    pub(super) method: Arc<str>,
    pub(super) call: Call,
    pub(super) progress: Arc<Progress>,
    pub(super) stream: Option<StreamEnds>,
}

/// What takes a stream out to its caller once it has started, and its last answer back in.
pub(super) type StreamEnds = (oneshot::Sender<Started>, oneshot::Receiver<Result<Answer>>);

/// A handler's result on its way back through a client's layers. A stream's comes at its end.
#[derive(Debug)]
pub struct ClientResponse(Answer);

/// The service that a client's layer wraps: its server or replicas, inside any layers added before.
#[derive(Debug, Clone)]
pub struct ClientService(
    pub(super) Option<BoxCloneSyncService<ClientRequest, ClientResponse, BoxError>>,
);

impl ClientRequest {
    /// The method's name.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// When the call will be dropped. Only a streaming call can have no deadline.
    pub fn deadline(&self) -> Option<Instant> {
        self.call.deadline.map(tokio::time::Instant::into_std)
    }

    /// The size of the request's tensors.
    pub fn byte_len(&self) -> u64 {
        self.call.message.descriptor().byte_len()
    }

    /// The client's headers, as the layers outside this one have left them.
    pub fn headers(&self) -> &Headers {
        &self.call.headers
    }

    /// The same, to change what the server gets.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.call.headers
    }

    async fn send(self) -> Result<Answer> {
        let Self { target, call, progress, stream, .. } = self;
        let Some((started, last_answer)) = stream else {
            return target.exchange(&call, &progress).await;
        };
        let _ = started.send(target.start_stream(&call, &progress).await?);
        drop(call);
        let cancelled = |_| Err(Error::new(ErrorKind::Aborted, "the call was cancelled"));
        last_answer.await.unwrap_or_else(cancelled)
    }
}

impl ClientResponse {
    /// False if the handler returned its own error.
    pub fn is_ok(&self) -> bool {
        !matches!(self.0.kind, AnswerKind::ApplicationError)
    }

    /// The server's headers, as the layers inside this one have left them.
    pub fn headers(&self) -> &Headers {
        &self.0.headers
    }

    /// The same, to change what the outer layers and the caller see.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.0.headers
    }
}

impl ClientService {
    pub(super) fn run(&self, request: ClientRequest) -> BoxFuture<'static, Result<Answer>> {
        let layered: BoxFuture<'static, _> = Box::pin(self.clone().oneshot(request));
        Box::pin(async { layered.await.map(|response| response.0).map_err(from_layer) })
    }
}

impl Service<ClientRequest> for ClientService {
    type Response = ClientResponse;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<ClientResponse, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |layered| layered.poll_ready(cx))
    }

    fn call(&mut self, request: ClientRequest) -> Self::Future {
        match &mut self.0 {
            Some(layered) => layered.call(request),
            None => Box::pin(async { Ok(ClientResponse(request.send().await?)) }),
        }
    }
}
