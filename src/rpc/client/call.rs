//! One call with its types erased, and one try of it at one server.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    Address, Endpoint, Error, ErrorKind, Message, Peer, RecvHalf, SendHalf, TensorMut,
    rpc::{
        Headers,
        envelope::{self, Answer, AnswerKind},
        meter::{MethodMeter, Outcome},
    },
    sync::lock,
    wire::Marker,
};

/// How stale the time that is left may be when a call leaves.
const STALE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Call {
    pub(super) is_stream: bool,
    pub(super) is_idempotent: bool,
    /// A nested call does not wait for room on a full connection.
    pub(super) is_nested: bool,
    /// When `message` was encoded.
    pub(super) began: Instant,
    pub(super) deadline: Option<Instant>,
    /// The first message, without its headers.
    pub(super) message: Message,
    pub(super) headers: Headers,
    pub(super) meter: Arc<MethodMeter>,
}

/// What the tries of a call have come to. It outlasts them, since a deadline or a layer may end them.
#[derive(Debug, Default)]
pub(super) struct Progress {
    /// How many tries have left, and are not known to have been turned away.
    exposed: AtomicU32,
    last: Mutex<LastTry>,
    /// For the reply's tensors, unless a try has them or the reply has landed in them.
    buffers: Mutex<Vec<TensorMut>>,
}

/// Set in [`Progress::exposed`] once the caller has its answer.
const GIVEN_UP: u32 = 1 << 31;

/// A try that counts as exposed, but has not left if this is dropped.
struct Leaving<'a>(&'a Progress);

#[derive(Debug, Default)]
struct LastTry {
    server: Option<Peer>,
    /// Those of a reply that says that the call has failed.
    headers: Headers,
}

/// Where a try goes.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) address: &'a Address,
    pub(super) marker: &'a Marker,
}

/// Why a try has no reply.
#[derive(Debug)]
pub(super) enum Failure {
    /// It did not leave this process.
    NotSent(Error),
    /// The server did not take it, as it is closing.
    TurnedAway(Error),
    /// The server, or one of its layers, refused it before its handler started.
    Refused(Error),
    /// The connection or the server has gone, and the handler may have run.
    Lost(Error),
    /// Anything else. The handler may have run.
    Failed(Error),
}

/// The receiving side of a try. If it is dropped at the deadline, the server is told that this is why.
#[derive(Debug)]
pub(super) struct Replies {
    pub(super) half: RecvHalf,
    deadline: Option<Instant>,
}

impl Call {
    /// Makes one try of a call that has one answer.
    pub(super) async fn exchange(
        &self,
        to: Destination<'_>,
        progress: &Progress,
    ) -> Result<Answer, Failure> {
        let (_inputs, mut replies) = self.send(to, progress).await?;
        // Buffers are lost with a try that fails in mid-reply, which only an idempotent call outlives.
        let buffers = if self.is_idempotent { Vec::new() } else { progress.take_buffers() };
        let received = match buffers.is_empty() {
            true => replies.half.recv().await,
            false => Box::pin(progress.recv_into(&mut replies.half, buffers)).await,
        };
        replies.deadline = None;
        progress.read(received, &replies.half)
    }

    /// Starts a stream, and waits until the server has taken its request.
    pub(super) async fn send_until_taken(
        &self,
        to: Destination<'_>,
        progress: &Progress,
    ) -> Result<(SendHalf, Replies), Failure> {
        let (mut inputs, replies) = self.send(to, progress).await?;
        match inputs.flush().await {
            Err(error) if replies.half.was_turned_away() => Err(progress.refused(error)),
            // Any other error comes from the receiver.
            _ => Ok((inputs, replies)),
        }
    }

    /// Opens a pipe and queues the first message, which is also the last unless the call is a stream.
    pub(super) async fn send(
        &self,
        to: Destination<'_>,
        progress: &Progress,
    ) -> Result<(SendHalf, Replies), Failure> {
        let opened = to.endpoint.open(to.address, to.marker, !self.is_nested).await;
        let (mut inputs, half) = opened.map_err(Failure::NotSent)?.split();
        *lock(&progress.last) = LastTry { server: Some(half.peer().clone()), ..LastTry::default() };
        let mut message = self.message.clone();
        let now = Instant::now();
        if now > self.began + STALE {
            message =
                envelope::Call::restamp(message, self.deadline.map(|deadline| deadline - now));
        }
        if inputs.peer_reads_headers() {
            message = envelope::Call::add_headers(message, &self.headers);
        }
        let leaving = Leaving(progress);
        // A layer that queues calls can get here after the caller was told that the call did not run.
        if progress.exposed.fetch_add(1, Relaxed) & GIVEN_UP != 0 {
            return Err(Failure::NotSent(Error::new(ErrorKind::Aborted, "the call has ended")));
        }
        inputs.send_and_finish_if(message, !self.is_stream).await.map_err(Failure::NotSent)?;
        std::mem::forget(leaving);
        Ok((inputs, Replies { half, deadline: self.deadline }))
    }
}

impl Progress {
    pub(super) fn with_buffers(buffers: Vec<TensorMut>) -> Self {
        Self { buffers: Mutex::new(buffers), ..Self::default() }
    }

    pub(super) fn take_buffers(&self) -> Vec<TensorMut> {
        std::mem::take(&mut lock(&self.buffers))
    }

    /// Receives an answer into `buffers`. If it does not fit them, as a refusal does not, they are kept.
    async fn recv_into(
        &self,
        half: &mut RecvHalf,
        buffers: Vec<TensorMut>,
    ) -> crate::Result<Option<Message>> {
        half.post(buffers);
        let received = half.recv().await;
        let Some(unused) = half.unpost().pop() else { return received };
        *lock(&self.buffers) = unused;
        half.recv().await
    }

    pub(super) fn may_have_run(&self) -> bool {
        self.exposed.load(Relaxed) & !GIVEN_UP > 0
    }

    /// Makes sure that no try leaves from now on.
    pub(super) fn give_up(&self) {
        self.exposed.fetch_or(GIVEN_UP, Relaxed);
    }

    /// The server of the last try that had a connection.
    pub(super) fn server(&self) -> Option<Peer> {
        lock(&self.last).server.clone()
    }

    pub(super) fn failure_headers(&self) -> Headers {
        lock(&self.last).headers.clone()
    }

    /// Makes sense of what was `received` from `half`.
    pub(super) fn read(
        &self,
        received: crate::Result<Option<Message>>,
        half: &RecvHalf,
    ) -> Result<Answer, Failure> {
        use ErrorKind::{Aborted, Authentication, Closed, PeerLost, Refused};
        let blame = |error: Error| error.with_peer(half.peer());
        let answer = match received {
            Ok(Some(message)) => Answer::read(message),
            Ok(None) => Err(Error::protocol("the server ended the call without a result")),
            Err(error) if half.was_turned_away() => return Err(self.refused(error)),
            // The last two are of a connection that was ended for who its peer is.
            Err(error)
                if matches!(
                    error.kind(),
                    PeerLost | Closed | Aborted | Authentication | Refused
                ) =>
            {
                return Err(Failure::Lost(error));
            }
            Err(error) => Err(error),
        };
        let answer = answer.map_err(|error| Failure::Failed(blame(error)))?;
        let failure = match answer.kind {
            AnswerKind::NotRun(error) => {
                self.exposed.fetch_sub(1, Relaxed);
                Failure::Refused(blame(error))
            }
            AnswerKind::Failed(error) => Failure::Failed(blame(error)),
            _ => return Ok(answer),
        };
        lock(&self.last).headers = answer.headers;
        Err(failure)
    }

    /// A try whose request the server has not taken.
    fn refused(&self, error: Error) -> Failure {
        self.exposed.fetch_sub(1, Relaxed);
        match error.kind() {
            ErrorKind::Closed => Failure::TurnedAway(error),
            _ => Failure::Refused(error),
        }
    }
}

impl Failure {
    pub(super) fn into_error(self) -> Error {
        match self {
            Self::NotSent(error)
            | Self::TurnedAway(error)
            | Self::Refused(error)
            | Self::Lost(error)
            | Self::Failed(error) => error,
        }
    }
}

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.exposed.fetch_sub(1, Relaxed);
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.half.stop(&Error::new(ErrorKind::TimedOut, "the caller's deadline passed"));
        }
    }
}

/// How a call that has ended with `answer` is counted.
pub(super) fn outcome(answer: &crate::Result<Answer>) -> Outcome {
    match answer {
        Ok(Answer { kind: AnswerKind::ApplicationError, .. }) => Outcome::Error,
        Ok(_) => Outcome::Ok,
        Err(error) => Outcome::Failed(error.kind()),
    }
}
