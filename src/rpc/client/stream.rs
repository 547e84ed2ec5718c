//! The caller's two ends of a streaming call.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, ready},
};

use futures::{Stream, StreamExt, future::BoxFuture};
use tokio::{
    sync::oneshot,
    time::{Instant, Sleep, sleep_until, timeout_at},
};

use super::{
    call::{Failure, Progress, Replies, outcome},
    replicas::Turn,
    target::Started,
};
use crate::{
    Error, ErrorKind, Result, SendHalf,
    rpc::{
        CallError, Headers, StreamingMethod,
        envelope::{self, Answer, AnswerKind},
        meter::{CallMeter, Outcome},
    },
};

/// Sends a streaming call's inputs. [`StreamingMethod`] has an example.
///
/// If it is dropped unfinished, a handler that reads its inputs gets an error, not a clean end.
pub struct CallSender<M> {
    half: SendHalf,
    deadline: Option<Instant>,
    method: PhantomData<fn(M)>,
}

/// Receives a streaming call's outputs and its result, also as a [`Stream`], which ends after an
/// error. Dropping it cancels the call.
pub struct CallReceiver<M> {
    /// `None` once the call has ended.
    running: Option<Box<Running>>,
    headers: Headers,
    method: PhantomData<fn(M)>,
}

struct Running {
    replies: Replies,
    timer: Option<Pin<Box<Sleep>>>,
    origin: Origin,
    _turn: Option<Turn>,
}

/// What a stream keeps from its start.
pub(super) struct Origin {
    /// Stands in for the name that the request's type has.
    pub(super) name: Option<Arc<str>>,
    pub(super) span: tracing::Span,
    pub(super) progress: Arc<Progress>,
    pub(super) counted: CallMeter,
    pub(super) layers: Option<Layers>,
}

/// The client's layers, which wait for the stream's last answer.
pub(super) struct Layers {
    /// It is never locked. The mutex only lets the receiver be `Sync`.
    result: Mutex<BoxFuture<'static, Result<Answer>>>,
    /// `None` once they have it.
    last_answer: Option<oneshot::Sender<Result<Answer>>>,
}

pub(super) fn split<M>(
    started: Started,
    deadline: Option<Instant>,
    origin: Origin,
) -> (CallSender<M>, CallReceiver<M>) {
    let Started { inputs, replies, turn } = started;
    let timer = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
    let running = Some(Box::new(Running { replies, timer, origin, _turn: turn }));
    (
        CallSender { half: inputs, deadline, method: PhantomData },
        CallReceiver { running, headers: Headers::new(), method: PhantomData },
    )
}

impl<M: StreamingMethod> CallSender<M> {
    /// Queues `input`, waiting while the handler is too far behind. If the call has ended this
    /// fails, and the receiver says why.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the input is sent.
    pub async fn send(&mut self, input: M::Input) -> Result<()> {
        let send = self.half.send(envelope::value(&input)?);
        drop(input);
        match self.deadline {
            Some(deadline) => timeout_at(deadline, send).await.unwrap_or_else(|_| Err(expired())),
            None => send.await,
        }
    }

    /// Tells the handler that no more inputs follow.
    pub fn finish(mut self) {
        self.half.finish();
    }
}

impl<M: StreamingMethod> CallReceiver<M> {
    /// Waits for the next output. `None` means that the handler has returned `Ok`, or that its
    /// error was returned before.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<M::Output>, CallError<M::Error>> {
        self.next().await.transpose()
    }

    /// The reply's headers, as of the last output that was received, or of the end.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }
}

impl<M: StreamingMethod> Stream for CallReceiver<M> {
    type Item = Result<M::Output, CallError<M::Error>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(running) = &mut this.running else { return Poll::Ready(None) };
        let answer = ready!(running.poll_answer(cx, &mut this.headers));
        let mut ending = outcome(&answer);
        let may_have_run = running.origin.progress.may_have_run();
        let result = answer.map_err(|error| CallError::failed(error, may_have_run));
        let result = result.and_then(Answer::decode);
        if let Ok(Some(output)) = result {
            return Poll::Ready(Some(Ok(output)));
        }

        let Running { replies, origin, .. } = *this.running.take().expect("it was just polled");
        if let Some(kind) = result.as_ref().err().and_then(CallError::kind) {
            ending = Outcome::Failed(kind);
        }
        origin.counted.end(ending);
        let name = origin.name.as_deref().unwrap_or(M::NAME);
        let blame = |error: Error| error.with_peer(replies.half.peer()).context(name);
        Poll::Ready(result.map_err(|error| error.map(blame)).transpose())
    }
}

impl Running {
    /// The next output, or else the result once the layers have had their say.
    fn poll_answer(&mut self, cx: &mut Context<'_>, headers: &mut Headers) -> Poll<Result<Answer>> {
        let Origin { span, progress, layers, .. } = &mut self.origin;
        let _entered = span.enter();
        loop {
            if let Some(layers) = layers {
                let result = layers.result.get_mut().unwrap_or_else(PoisonError::into_inner);
                if let Poll::Ready(result) = result.as_mut().poll(cx) {
                    return Poll::Ready(result.inspect(|last| headers.clone_from(&last.headers)));
                }
                if layers.last_answer.is_none() {
                    return poll_expiry(&mut self.timer, cx).map(Err);
                }
            }
            let half = &mut self.replies.half;
            let mut answer = match half.poll_recv(cx) {
                Poll::Ready(received) => progress.read(received, half).map_err(Failure::into_error),
                Poll::Pending => Err(ready!(poll_expiry(&mut self.timer, cx))),
            };
            // The server sends all of its headers whenever one has changed.
            let sent = answer
                .as_ref()
                .map_or_else(|_| progress.failure_headers(), |it| it.headers.clone());
            if !sent.is_empty() {
                *headers = sent;
            }
            let is_output = matches!(answer, Ok(Answer { kind: AnswerKind::Value, .. }));
            let Some(inner) = layers.as_mut().and_then(|it| it.last_answer.take_if(|_| !is_output))
            else {
                return Poll::Ready(answer);
            };
            if let Ok(last) = &mut answer {
                last.headers.clone_from(headers);
            }
            let _ = inner.send(answer);
        }
    }
}

impl Layers {
    pub(super) fn new(
        result: BoxFuture<'static, Result<Answer>>,
        last_answer: oneshot::Sender<Result<Answer>>,
    ) -> Self {
        Self { result: Mutex::new(result), last_answer: Some(last_answer) }
    }
}

fn poll_expiry(timer: &mut Option<Pin<Box<Sleep>>>, cx: &mut Context<'_>) -> Poll<Error> {
    timer.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(cx).map(|()| expired()))
}

fn expired() -> Error {
    Error::new(ErrorKind::TimedOut, "the stream's deadline passed")
}

impl<M> fmt::Debug for CallSender<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallSender").field(&self.half).finish()
    }
}

impl<M> fmt::Debug for CallReceiver<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let half = self.running.as_ref().map(|running| &running.replies.half);
        f.debug_tuple("CallReceiver").field(&half).finish()
    }
}
