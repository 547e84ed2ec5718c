//! The task that sees a link's steps through, on one stream after another.
//!
//! After a broken connection the unanswered steps go again, and the server skips those that it has
//! applied.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    ack::Outcome,
    link::{Ends, Link, blame},
    steps::{Settled, Steps, Work},
};
use crate::{
    Error, ErrorKind, Result,
    kv::protocol::{Answer, ClientId, Session},
    pipe::ServiceTasks,
    retry::{Retry, is_lasting},
    rpc::{self, CallError, CallReceiver, CallSender},
    sync::lock,
};

/// A step that breaks this many streams will break the next too.
const MAX_BREAKS: u32 = 8;

/// The pauses after streams that break with no step settled.
const AFTER_BREAKS: Retry = Retry::new(Duration::from_millis(10), Duration::from_millis(2500));

type Stream = (CallSender<Session>, CallReceiver<Session>);

/// ```text
///  Streaming ─ it breaks ─▶ Reconnecting ─ no server in time: all is given up ─▶ Resting
///      ▲                      │      ▲                                             │
///      └───── a welcome ──────┘      └───────────── a new step ────────────────────┘
/// ```
///
/// Any of them leads to `Ended` when the client has closed, or the server will never take a step.
enum Phase {
    Streaming(Stream),
    Reconnecting,
    Resting,
    Ended(Error),
}

/// Dropping it fails the steps that are left, so that no push waits for a task that has gone.
pub(super) struct SessionTask {
    link: Arc<Link>,
    /// How long it tries to reconnect.
    patience: Duration,
    /// How many streams in a row have broken with steps to send and none settled.
    breaks: u32,
    retry: Retry,
}

struct Welcome {
    stream: Stream,
    incarnation: u64,
    revision: u32,
    remembered: bool,
}

impl SessionTask {
    /// Opens a session with `server`, trying until `deadline`. Returns the link and its task's work.
    pub(super) async fn connect(
        rpc: rpc::Client,
        server: u32,
        (client, rank): (ClientId, Option<u32>),
        deadline: Instant,
        patience: Duration,
        tasks: ServiceTasks,
    ) -> Result<(Arc<Link>, impl Future<Output = ()>)> {
        let request = Session { client, rank, incarnation: None, settled: 0 };
        let opened = tokio::select! {
            biased;
            error = tasks.stopping() => Err(error),
            opened = open(&rpc, request, deadline) => opened,
        };
        let Welcome { stream, incarnation, revision, .. } =
            opened.map_err(|error| blame(&rpc, server, error))?;
        let link = Arc::new(Link::new(rpc, Ends { client, rank, server, incarnation, revision }));
        let task = Self { link: link.clone(), patience, breaks: 0, retry: AFTER_BREAKS };
        Ok((link, task.run(stream, tasks)))
    }

    async fn run(mut self, stream: Stream, tasks: ServiceTasks) {
        let phases = async {
            let mut phase = Phase::Streaming(stream);
            loop {
                self.link.connected.store(matches!(phase, Phase::Streaming(_)), Relaxed);
                phase = match phase {
                    Phase::Streaming(stream) => self.stream(stream).await,
                    Phase::Reconnecting => self.reconnect().await,
                    Phase::Resting => self.rest().await,
                    Phase::Ended(error) => return error,
                };
            }
        };
        let error =
            tokio::select! { biased; error = tasks.stopping() => error, error = phases => error };
        self.fail_with(error, Steps::kill);
    }

    async fn stream(&mut self, stream: Stream) -> Phase {
        let settled_before = lock(&self.link.steps).settled();
        let error = match self.exchange(stream).await {
            Ok(()) => return Phase::Ended(closed()),
            Err(CallError::Application(error)) if error.kind() != ErrorKind::Overloaded => {
                return Phase::Ended(error);
            }
            Err(error) => Error::from(error),
        };
        tracing::debug!(server = self.link.ends.server, %error, "reconnecting");
        self.link.connected.store(false, Relaxed);
        let is_stuck =
            self.work() == Work::Steps && lock(&self.link.steps).settled() == settled_before;
        if is_stuck {
            self.breaks += 1;
        }
        if self.breaks == MAX_BREAKS {
            self.fail_with(error, Steps::give_up_all);
        }
        if !is_stuck || self.breaks == MAX_BREAKS {
            self.breaks = 0;
            self.retry = AFTER_BREAKS;
        }
        self.retry.pause().await;
        Phase::Reconnecting
    }

    async fn reconnect(&self) -> Phase {
        if self.work() == Work::Over {
            return Phase::Ended(closed());
        }
        let Ends { client, rank, incarnation, .. } = self.link.ends;
        let settled = lock(&self.link.steps).settled();
        let request = Session { client, rank, incarnation: Some(incarnation), settled };
        match open(&self.link.rpc, request, Instant::now() + self.patience).await {
            Ok(welcome) if welcome.remembered || !lock(&self.link.steps).any_sent() => {
                Phase::Streaming(welcome.stream)
            }
            // The new stream is dropped, so that the next one starts after these steps.
            Ok(_) => {
                let error = Error::new(ErrorKind::PeerLost, "the server had forgotten this client");
                self.fail_with(error, Steps::give_up_sent);
                Phase::Resting
            }
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable) => {
                self.fail_with(error, Steps::give_up_all);
                Phase::Resting
            }
            Err(error) => Phase::Ended(error),
        }
    }

    async fn rest(&self) -> Phase {
        while self.work() == Work::Nothing {
            self.link.work.notified().await;
        }
        Phase::Reconnecting
    }

    /// Sends steps and takes answers, until the link closes or the stream breaks.
    async fn exchange(&self, (sender, mut receiver): Stream) -> Result<(), CallError<Error>> {
        let sending = async {
            self.send_steps(sender).await;
            // The receiver says how the stream ends.
            std::future::pending().await
        };
        let receiving = async {
            while let Some(answer) = receiver.recv().await? {
                self.take_answer(answer).map_err(CallError::Application)?;
            }
            Ok(())
        };
        tokio::select! { biased; result = receiving => result, never = sending => never }
    }

    async fn send_steps(&self, mut sender: CallSender<Session>) {
        let link = &self.link;
        let mut number = lock(&link.steps).settled() + 1;
        loop {
            let step = lock(&link.steps).send(number);
            let Some(step) = step else {
                if self.work() == Work::Over {
                    return sender.finish();
                }
                link.work.notified().await;
                continue;
            };
            match sender.send(step).await {
                Ok(()) => number += 1,
                // The push is over the server's limits. Its step goes again without it.
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    let withdrawn = lock(&link.steps).withdraw(number, link.blame(error));
                    let Some(withdrawn) = withdrawn else { return };
                    link.report(withdrawn);
                }
                Err(_) => return,
            }
        }
    }

    fn take_answer(&self, answer: Answer) -> Result<()> {
        let link = &self.link;
        let Answer::Done { number, error } = answer else {
            return Err(Error::protocol("the server sent a second welcome"));
        };
        let outcome =
            error.map_or(Outcome::Applied, |error| Outcome::NotApplied(link.blame(error)));
        let settled = lock(&link.steps).answer(number, outcome);
        link.report(settled.ok_or_else(|| {
            Error::protocol(format!("the server answered step {number} out of turn"))
        })?);
        if self.work() == Work::Over {
            link.work.notify_one();
        }
        Ok(())
    }

    fn work(&self) -> Work {
        lock(&self.link.steps).work()
    }

    /// Fails the steps that `fail` picks, and tells whoever waits for them.
    fn fail_with(&self, error: Error, fail: fn(&mut Steps, Error) -> Settled) {
        let settled = fail(&mut lock(&self.link.steps), self.link.blame(error));
        self.link.report(settled);
    }
}

impl Drop for SessionTask {
    fn drop(&mut self) {
        self.fail_with(closed(), Steps::kill);
    }
}

/// Opens a session's stream, trying until `deadline`.
async fn open(rpc: &rpc::Client, request: Session, deadline: Instant) -> Result<Welcome> {
    let mut retry = Retry::SOON;
    let mut last_error = None;
    while let Ok(greeted) = timeout_at(deadline, greet(rpc, request.clone())).await {
        let error = match greeted {
            Ok(welcome) => return Ok(welcome),
            Err(CallError::Application(error)) => return Err(error),
            Err(error) => Error::from(error),
        };
        if is_lasting(&error) {
            return Err(error);
        }
        last_error = Some(error.clone());
        if retry.after(error, deadline).await.is_err() {
            break;
        }
    }
    let cause = Error::unreachable(rpc.address(), rpc.setback().or(last_error));
    Err(cause.context("cannot reach the KV server"))
}

async fn greet(rpc: &rpc::Client, request: Session) -> Result<Welcome, CallError<Error>> {
    let (sender, mut receiver) =
        rpc.with_timeout(Duration::MAX).stream_without_deadline(request).await?;
    match receiver.recv().await? {
        Some(Answer::Welcome { incarnation, remembered, revision }) => {
            Ok(Welcome { stream: (sender, receiver), incarnation, revision, remembered })
        }
        _ => Err(CallError::Application(Error::protocol("the server sent no welcome"))),
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "this KV client has been closed")
}
