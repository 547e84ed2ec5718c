//! The life of one call at the server.

use std::{
    any::Any, future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, timeout, timeout_at};
use tower::ServiceExt;
use tracing::{Instrument, Span, field::Empty};

use super::{
    Handlers, Request, Response,
    admission::{Admission, admit},
    layer::Route,
    line::Line,
    replies::{ReplyRoom, SMALL_BYTES},
};
use crate::{
    Error, ErrorKind, Pipe, RecvHalf, Result,
    budget::Share,
    pipe::Watch,
    rpc::{
        Headers,
        envelope::{self, Call, Shape},
        error::from_layer,
        meter::{CallMeter, MethodMeter, Outcome},
    },
    sync::bounded,
    text::list,
    wire::Reason,
};

pub(super) struct Dispatcher {
    pub(super) routes: FxHashMap<&'static str, MeteredRoute>,
    /// Counts every call that no route has, whatever name its caller gave.
    pub(super) unknown_method: Arc<MethodMeter>,
    pub(super) handlers: Handlers,
    pub(super) admission: Admission,
    /// How long a new pipe may stay silent.
    pub(super) patience: Duration,
}

pub(super) struct MeteredRoute {
    pub(super) route: Arc<Route>,
    pub(super) meter: Arc<MethodMeter>,
}

/// A call that was admitted on its descriptor alone.
struct Ticket {
    route: Arc<Route>,
    shape: Shape,
    deadline: Option<Instant>,
    headers: Headers,
    body: usize,
    /// The memory that its request takes.
    size: u64,
    reply_room: Arc<ReplyRoom>,
}

/// Ends a call that has no answer, wherever its handler has moved its streams.
struct Cut<'a> {
    watch: &'a Watch,
    line: &'a Line,
    why: Option<(ErrorKind, &'static str)>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.reply_room.close();
    }
}

impl Drop for Cut<'_> {
    fn drop(&mut self) {
        // A one-way call that has started has had its answer.
        let answered = self.line.give_up() && self.line.one_way;
        if let Some((kind, text)) = self.why.filter(|_| !answered) {
            self.watch.abort(Reason::new(kind, text));
        }
    }
}

impl Dispatcher {
    pub(super) async fn serve(self: Arc<Self>, pipe: Pipe) {
        let watch = pipe.watch();
        let (send, mut recv) = pipe.split();
        let span = tracing::info_span!("rpc.serve", method = Empty, peer = %send.peer());
        let mut method = &self.unknown_method;
        let (ticket, shares) = match self.admit(&mut recv, &span, &mut method).await {
            Ok(admitted) => admitted,
            Err(error) => {
                tracing::debug!(parent: &span, error = error.message(), "refused a call");
                method.count(outcome_of(&error, &watch));
                // The request was not taken, which tells the caller that it did not run.
                return send.abort_with(Reason::from(&error));
            }
        };
        let mut meter = Some(method.start(Instant::now()));
        let line = Line::new(send, ticket.shape == Shape::OneWay);
        let mut cut = Cut {
            watch: &watch,
            line: &line,
            why: Some((ErrorKind::Aborted, "the call was cancelled")),
        };
        let work = async {
            tokio::select! {
                biased;
                () = self.answer(&ticket, shares, recv, &line, &watch, &mut meter) => true,
                () = watch.abandoned(), if ticket.shape != Shape::OneWay => false,
            }
        };
        let answered = {
            // Pinned, so that what wraps it does not copy it.
            let work = pin!(work.instrument(span));
            match ticket.deadline {
                Some(deadline) => timeout_at(deadline, work).await,
                None => Ok(work.await),
            }
        };
        let outcome = match answered {
            Ok(true) => return cut.why = None,
            Ok(false) => outcome_of_leaving(&watch),
            Err(_) => {
                cut.why = Some((ErrorKind::TimedOut, "the deadline passed"));
                Outcome::Failed(ErrorKind::TimedOut)
            }
        };
        end(&mut meter, outcome);
    }

    /// Sets `meter` to the method's, once that is known.
    async fn admit<'a>(
        &'a self,
        recv: &mut RecvHalf,
        span: &Span,
        meter: &mut &'a Arc<MethodMeter>,
    ) -> Result<(Ticket, [Share; 2])> {
        let mut head = poll_fn(|cx| {
            recv.poll_head(cx, |head| {
                (head.descriptor().metadata().clone(), head.descriptor().memory())
            })
        });
        let silent =
            |_| Error::new(ErrorKind::TimedOut, format!("no call came within {:?}", self.patience));
        // As a rule the call has come with its pipe, and needs no timer.
        let head = match (&mut head).now_or_never() {
            Some(head) => head?,
            None => timeout(self.patience, head).await.map_err(silent)??,
        };
        let (metadata, size) = head.ok_or_else(|| Error::protocol("the pipe holds no call"))?;
        let call = Call::decode(&metadata)?;
        if !span.is_disabled() {
            span.record("method", &*crate::error::printable(call.method));
        }
        let Some(MeteredRoute { route, meter: found }) = self.routes.get(call.method) else {
            let mut known: Vec<_> = self.routes.keys().collect();
            known.sort_unstable();
            let text =
                format!("the server has no method {:?}; it has {}", call.method, list(known));
            return Err(Error::new(ErrorKind::NotFound, text));
        };
        *meter = found;
        let (headers, body) = call.headers(&metadata)?;
        if route.streaming != (call.shape == Shape::Streaming) {
            let is = if route.streaming { "is" } else { "is not" };
            return Err(Error::invalid(format!("at the server this {is} a streaming method")));
        }
        if call.remaining == Some(Duration::ZERO) {
            return Err(Error::new(ErrorKind::TimedOut, "the deadline had passed"));
        }
        let ticket = Ticket {
            route: route.clone(),
            shape: call.shape,
            deadline: call.remaining.map(|remaining| Instant::now() + bounded(remaining)),
            headers,
            body,
            size,
            reply_room: Arc::new(self.admission.replies.new_room()),
        };
        let Admission { calls, requests, .. } = &self.admission;
        Ok((ticket, [admit(calls, 1, "calls")?, admit(requests, size, "bytes")?]))
    }

    async fn answer(
        &self,
        ticket: &Ticket,
        shares: [Share; 2],
        mut recv: RecvHalf,
        line: &Line,
        watch: &Watch,
        meter: &mut Option<CallMeter>,
    ) {
        let run = async {
            let _turn = match &self.admission.request_queue {
                Some(queue) if ticket.size > SMALL_BYTES => Some(queue.take(ticket.size).await),
                _ => None,
            };
            let message =
                recv.recv().await?.ok_or_else(|| Error::protocol("the pipe holds no call"))?;
            let request = Request {
                route: ticket.route.clone(),
                peer: recv.peer().clone(),
                deadline: ticket.deadline.map(Instant::into_std),
                headers: ticket.headers.clone(),
                message: Some(message),
                body: ticket.body,
                inputs: ticket.route.streaming.then(|| (recv, self.admission.requests.clone())),
                reply_room: ticket.reply_room.clone(),
                line: line.clone(),
            };
            let handlers_reserve = self.admission.request_queue.is_some();
            if ticket.shape != Shape::Unary || handlers_reserve {
                return self.run(request).await;
            }
            let recent = &ticket.route.reply_size;
            self.admission
                .replies
                .run_with_room(&ticket.reply_room, recent, self.run(request))
                .await
        };
        let result = AssertUnwindSafe(run)
            .catch_unwind()
            .await
            .unwrap_or_else(|panic| Err(panicked(&*panic)));
        let started = line.give_up();
        if let Err(error) = &result {
            tracing::debug!(%error, started, "the call failed");
        }
        let outcome = match &result {
            Ok(reply) if reply.is_ok() => Outcome::Ok,
            Ok(_) => Outcome::Error,
            Err(error) if ticket.shape == Shape::OneWay => Outcome::Failed(error.kind()),
            Err(error) => outcome_of(error, watch),
        };
        if started && ticket.shape == Shape::OneWay {
            if outcome != Outcome::Ok {
                tracing::warn!("a one-way call failed");
            }
            return end(meter, outcome);
        }

        let (reply, headers) = match result {
            Ok(reply) => (reply.message, reply.headers),
            Err(error) => (envelope::failure(&error, started), line.state.reply_headers()),
        };
        if outcome == Outcome::Ok {
            ticket.route.reply_size.note(reply.descriptor().byte_len());
        }
        let (reply, unsent) = self.admission.replies.count(reply);
        ticket.reply_room.close();
        // Before the caller can know that the call is over, and make its next.
        drop(shares);
        if let Err(error) = line.end(reply, headers).await {
            end(meter, outcome_of(&error, watch));
            // A reply can be over the caller's limits. Any other error ends this one too.
            let failure = envelope::failure(&error.context("cannot send the reply"), started);
            let _ = line.end(failure, Headers::new()).await;
            return;
        }
        end(meter, outcome);
        if let Some(unsent) = unsent {
            Box::pin(self.admission.replies.see_off(unsent, watch)).await;
        }
    }

    fn run(&self, request: Request) -> BoxFuture<'static, Result<Response>> {
        if self.handlers.0.is_none() {
            return request.run();
        }
        Box::pin(self.handlers.clone().oneshot(request).map_err(from_layer))
    }
}

fn end(meter: &mut Option<CallMeter>, outcome: Outcome) {
    if let Some(meter) = meter.take() {
        meter.end(outcome);
    }
}

/// A call whose caller has left counts as the caller counts it, whatever else went wrong.
fn outcome_of(error: &Error, watch: &Watch) -> Outcome {
    if watch.is_abandoned() { outcome_of_leaving(watch) } else { Outcome::Failed(error.kind()) }
}

/// A caller's deadline passes a little before the server's does, and it says that this is why it left.
fn outcome_of_leaving(watch: &Watch) -> Outcome {
    match watch.peers_refusal() {
        Some(ErrorKind::TimedOut) => Outcome::Failed(ErrorKind::TimedOut),
        _ => Outcome::Cancelled,
    }
}

/// The panic's text stays in the server's log, since it may hold what a caller should not see.
fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    tracing::error!(panic = text, "a handler panicked");
    Error::new(ErrorKind::Aborted, "the handler panicked")
}
