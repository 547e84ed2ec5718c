//! A client's way to one server: its queue of pushes, and the task that sees them through.
//!
//! Steps are numbered and kept until they are answered. After a broken connection they go again,
//! and the server skips those that it has applied.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep, timeout_at},
};

use super::ack::{Outcome, Ticket};
use crate::{
    Error, ErrorKind, Result,
    kv::protocol::{Addressed, Answer, ClientId, Push, Session, Step},
    pipe::ServiceTasks,
    rpc::{self, CallError, CallReceiver, CallSender, Method},
    sync::{Watched, bounded, lock},
};

/// A step that breaks this many streams will break the next too.
const MAX_BREAKS: u32 = 8;

/// An eighth of the pipes that a server allows by default.
const MAX_FOLLOWERS: usize = 128;

type Stream = (CallSender<Session>, CallReceiver<Session>);

#[derive(Debug)]
pub(super) struct Link {
    pub(super) id: u32,
    pub(super) rpc: rpc::Client,
    client: ClientId,
    rank: Option<u32>,
    incarnation: u64,
    queue: Mutex<Queue>,
    /// Tells the task of a new step, or of the end.
    work: Notify,
    /// For calls that wait at the server for a step, so that they leave the session a pipe.
    followers: Semaphore,
    /// The number of the last step whose outcome its ticket has been told.
    reported: Watched<u64>,
    /// The last step that was given up on, and why. The server may never see it.
    abandoned: Watched<Option<(u64, Error)>>,
}

#[derive(Debug, Default)]
struct Queue {
    /// The number of the last step that has an outcome, and the steps after it.
    settled: u64,
    steps: VecDeque<Pending>,
    connected: bool,
    closing: bool,
    /// Why no step will ever be applied again.
    dead: Option<Error>,
}

#[derive(Debug)]
struct Pending {
    push: Option<Push>,
    ticket: Option<Arc<Ticket>>,
    sent: bool,
}

/// Steps that have left the queue, each with its outcome.
///
/// Reporting them wakes the application's tasks and drops its tensors, which may run any code of
/// its own. So it is left until no lock is held.
#[must_use]
#[derive(Default)]
pub(super) struct Settled {
    steps: Vec<(Pending, Outcome)>,
    /// The number of the last, if they were numbered.
    last: Option<u64>,
    /// Why they were given up on, if they were.
    abandoned: Option<Error>,
}

impl Link {
    /// Opens a session, trying until `deadline`. Returns the link and the work of its task.
    pub(super) async fn connect(
        id: u32,
        rpc: rpc::Client,
        (client, rank): (ClientId, Option<u32>),
        deadline: Instant,
        patience: Duration,
        tasks: ServiceTasks,
    ) -> Result<(Arc<Self>, impl Future<Output = ()>)> {
        let queue = Mutex::new(Queue { connected: true, ..Queue::default() });
        let mut link = Self {
            id,
            rpc,
            client,
            rank,
            incarnation: 0,
            queue,
            work: Notify::new(),
            followers: Semaphore::new(MAX_FOLLOWERS),
            reported: Watched::default(),
            abandoned: Watched::default(),
        };
        let opened = tokio::select! {
            biased;
            error = tasks.stopping() => Err(error),
            opened = link.open(None, deadline) => opened,
        };
        let (stream, incarnation, _) = opened.map_err(|error| link.blame(error))?;
        link.incarnation = incarnation;
        let link = Arc::new(link);
        Ok((link.clone(), link.run(stream, patience, tasks)))
    }

    /// Queues a step. Without a push, it only proves that the session is up. If the link is dead,
    /// the step is returned, for the caller to [`report`](Self::report).
    pub(super) fn enqueue(&self, push: Option<Push>, ticket: Option<Arc<Ticket>>) -> Settled {
        let step = Pending { push, ticket, sent: false };
        let mut queue = lock(&self.queue);
        if let Some(error) = queue.dead.clone() {
            let steps = vec![(step, Outcome::NotApplied(self.blame(error)))];
            return Settled { steps, ..Settled::default() };
        }
        queue.steps.push_back(step);
        drop(queue);
        self.work.notify_one();
        Settled::default()
    }

    /// Tells the tickets of `settled` steps, and then those who wait for them. No lock may be held.
    pub(super) fn report(&self, settled: Settled) {
        for (step, outcome) in settled.steps {
            // The tensors go first, so that whoever awaits the ticket finds them released.
            drop(step.push);
            if let Some(ticket) = step.ticket {
                ticket.settle(self.id, outcome);
            }
        }
        // Only the link's task settles numbered steps, so the numbers are reported in order.
        let Some(last) = settled.last else { return };
        self.reported.set(last);
        if let Some(error) = settled.abandoned {
            self.abandoned.set(Some((last, error)));
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        lock(&self.queue).connected
    }

    /// Resolves once every step that is queued now has an outcome.
    pub(super) fn flush(&self) -> impl Future<Output = u64> {
        let last = lock(&self.queue).last_number();
        self.reported.wait_for(move |&reported| reported >= last)
    }

    /// Lets the task leave once the queue is empty.
    pub(super) fn close(&self) {
        lock(&self.queue).closing = true;
        self.work.notify_one();
    }

    /// `request`, to be handled after the steps that are queued now.
    pub(super) fn address<T>(&self, request: T) -> Addressed<T> {
        Addressed {
            incarnation: self.incarnation,
            client: self.client,
            after: self.unsettled(),
            request,
        }
    }

    /// Makes a call that is handled after the steps that are queued now.
    pub(super) async fn call<T>(
        &self,
        request: T,
        timeout: Duration,
    ) -> Result<<Addressed<T> as Method>::Reply>
    where
        Addressed<T>: Method<Error = Error>,
    {
        let call = self.address(request);
        let after = call.after;
        let stranded =
            self.abandoned.wait_for(|last| last.as_ref().is_some_and(|(step, _)| *step >= after));
        let send = async {
            if after == 0 {
                return self.send(call, timeout).await;
            }
            let began = Instant::now();
            // Past its deadline a call goes without a turn, and fails at once.
            let _turn = timeout_at(began + bounded(timeout), self.followers.acquire()).await;
            self.send(call, timeout.saturating_sub(began.elapsed())).await
        };
        tokio::select! {
            biased;
            reply = send => reply,
            Some((_, error)) = stranded, if after > 0 => Err(error),
        }
    }

    pub(super) async fn send<M: Method<Error = Error>>(
        &self,
        call: M,
        timeout: Duration,
    ) -> Result<M::Reply> {
        if let Some(error) = lock(&self.queue).dead.clone() {
            return Err(self.blame(error));
        }
        self.rpc.with_timeout(timeout).call(call).await.map_err(|error| self.blame(error.into()))
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        // A barrier's error is about a member, and keeps that rank.
        let rank = error.rank().or(Some(self.id));
        error.with_peer(self.rpc.address()).with_rank("server", self.id).about_rank(rank)
    }

    /// The number of the last step, or 0 if all are settled.
    fn unsettled(&self) -> u64 {
        let queue = lock(&self.queue);
        if queue.steps.is_empty() { 0 } else { queue.last_number() }
    }

    fn settled(&self) -> u64 {
        lock(&self.queue).settled
    }

    /// The link's task. It ends when the link is closed or dead, or its endpoint shuts down.
    async fn run(self: Arc<Self>, stream: Stream, patience: Duration, tasks: ServiceTasks) {
        let _on_exit = FailRemainingSteps(&self);
        tokio::select! {
            biased;
            error = tasks.stopping() => lock(&self.queue).dead = Some(error),
            () = self.keep_session(stream, patience) => {}
        }
    }

    /// Sees steps through on `stream`, and on a new one whenever it breaks.
    async fn keep_session(&self, stream: Stream, patience: Duration) {
        let mut stream = Some(stream);
        // How many streams in a row have broken with this many steps settled.
        let mut stuck = (0, 0);
        loop {
            let failure = match stream.take() {
                Some(stream) => match self.drive(stream).await {
                    Ok(()) => return,
                    Err(CallError::Application(error)) if error.kind() != ErrorKind::Overloaded => {
                        Err(error)
                    }
                    Err(error) => {
                        tracing::debug!(server = self.id, %error, "reconnecting");
                        let settled = self.settled();
                        stuck = (
                            if stuck.1 == settled && self.is_idle() == Some(false) {
                                stuck.0 + 1
                            } else {
                                0
                            },
                            settled,
                        );
                        if stuck.0 == MAX_BREAKS {
                            self.give_up(&error.into(), |_| true);
                        }
                        sleep(Duration::from_millis(10 << stuck.0.min(MAX_BREAKS))).await;
                        Ok(())
                    }
                },
                // Trying failed, so the next try waits for something to send.
                None => {
                    while self.is_idle() == Some(true) {
                        self.work.notified().await;
                    }
                    Ok(())
                }
            };
            lock(&self.queue).connected = false;
            if let Err(error) = failure {
                lock(&self.queue).dead = Some(error);
                return;
            }
            if self.is_idle().is_none() {
                return;
            }
            let opened = self.open(Some(self.incarnation), Instant::now() + patience).await;
            let any_sent = lock(&self.queue).steps.iter().any(|step| step.sent);
            match opened {
                Ok((opened, _, remembered)) if remembered || !any_sent => {
                    stream = Some(opened);
                    lock(&self.queue).connected = true;
                }
                Ok(_) => {
                    // The new stream is dropped, so that the next one starts after these steps.
                    let error =
                        Error::new(ErrorKind::PeerLost, "the server had forgotten this client");
                    self.give_up(&error, |step| step.sent);
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable) =>
                {
                    self.give_up(&error, |_| true);
                }
                Err(error) => {
                    lock(&self.queue).dead = Some(error);
                    return;
                }
            }
        }
    }

    /// Whether the queue is empty; `None` if it is also closing.
    fn is_idle(&self) -> Option<bool> {
        let queue = lock(&self.queue);
        Some(queue.steps.is_empty()).filter(|&empty| !(empty && queue.closing))
    }

    /// A stream, the server's incarnation, and whether it remembers this client.
    async fn open(
        &self,
        incarnation: Option<u64>,
        deadline: Instant,
    ) -> Result<(Stream, u64, bool)> {
        let session =
            Session { client: self.client, rank: self.rank, incarnation, settled: self.settled() };
        let mut last = None;
        loop {
            let greet = async {
                let (sender, mut receiver) = self
                    .rpc
                    .with_timeout(Duration::MAX)
                    .stream_without_deadline(session.clone())
                    .await?;
                match receiver.recv().await? {
                    Some(Answer::Welcome { incarnation, remembered }) => {
                        Ok(((sender, receiver), incarnation, remembered))
                    }
                    _ => Err(CallError::Application(Error::protocol("the server sent no welcome"))),
                }
            };
            use ErrorKind::{Authentication, InvalidInput, Protocol, Refused};
            match timeout_at(deadline, greet).await {
                Ok(Ok(opened)) => return Ok(opened),
                Ok(Err(CallError::Application(error))) => return Err(error),
                Ok(Err(error))
                    if matches!(
                        error.kind(),
                        Some(Authentication | Refused | Protocol | InvalidInput)
                    ) =>
                {
                    return Err(error.into());
                }
                Ok(Err(error)) => last = Some(Error::from(error)),
                Err(_) => {}
            }
            if Instant::now() >= deadline {
                let cause = Error::unreachable(self.rpc.address(), self.rpc.setback().or(last));
                return Err(cause.context("cannot reach the KV server"));
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Sends steps and takes answers, until the link closes or the stream breaks.
    async fn drive(&self, (mut sender, mut receiver): Stream) -> Result<(), CallError<Error>> {
        let sending = async {
            let mut number = self.settled() + 1;
            loop {
                let Some(step) = self.step(number) else {
                    if self.is_idle().is_none() {
                        break sender.finish();
                    }
                    self.work.notified().await;
                    continue;
                };
                match sender.send(step).await {
                    Ok(()) => number += 1,
                    Err(error)
                        if error.kind() == ErrorKind::TooLarge && self.withdraw(number, &error) => {
                    }
                    // The receiver says why.
                    Err(_) => break,
                }
            }
            std::future::pending().await
        };
        let receiving = async {
            while let Some(answer) = receiver.recv().await? {
                self.settle(answer).map_err(CallError::Application)?;
            }
            Ok(())
        };
        tokio::select! { biased; result = receiving => result, never = sending => never }
    }

    fn step(&self, number: u64) -> Option<Step> {
        let mut queue = lock(&self.queue);
        let settled = queue.settled;
        let pending = queue.steps.get_mut(number.checked_sub(settled + 1)? as usize)?;
        pending.sent = true;
        Some(Step { number, settled, push: pending.push.clone() })
    }

    /// Fails a push that the server's limits refuse. Its step still goes, to leave no gap.
    fn withdraw(&self, number: u64, error: &Error) -> bool {
        let mut queue = lock(&self.queue);
        let index = number.saturating_sub(queue.settled + 1) as usize;
        let Some(step) = queue.steps.get_mut(index).filter(|step| step.push.is_some()) else {
            return false;
        };
        let withdrawn = Pending { push: step.push.take(), ticket: step.ticket.take(), sent: false };
        drop(queue);
        let steps = vec![(withdrawn, Outcome::NotApplied(self.blame(error.clone())))];
        self.report(Settled { steps, ..Settled::default() });
        true
    }

    fn settle(&self, answer: Answer) -> Result<()> {
        let mut queue = lock(&self.queue);
        let next = queue.settled + 1;
        let error = match answer {
            Answer::Done { number, error }
                if number == next && queue.steps.front().is_some_and(|step| step.sent) =>
            {
                error
            }
            other => {
                return Err(Error::protocol(format!("{other:?} is not the answer to step {next}")));
            }
        };
        let step = queue.pop().expect("there is a first step");
        let closing = queue.closing;
        drop(queue);
        let outcome =
            error.map_or(Outcome::Applied, |error| Outcome::NotApplied(self.blame(error)));
        self.report(Settled { steps: vec![(step, outcome)], last: Some(next), abandoned: None });
        if closing {
            self.work.notify_one();
        }
        Ok(())
    }

    /// Fails steps from the front for as long as they are `doomed`.
    fn give_up(&self, error: &Error, doomed: impl Fn(&Pending) -> bool) {
        let error = self.blame(error.clone());
        let mut settled = Settled::default();
        let mut queue = lock(&self.queue);
        while queue.steps.front().is_some_and(&doomed)
            && let Some(step) = queue.pop()
        {
            let outcome = if step.sent { Outcome::Unknown } else { Outcome::NotApplied };
            settled.steps.push((step, outcome(error.clone())));
            settled.last = Some(queue.settled);
        }
        drop(queue);
        self.report(Settled { abandoned: Some(error), ..settled });
    }
}

impl Queue {
    /// The number of the last step that was queued.
    fn last_number(&self) -> u64 {
        self.settled + self.steps.len() as u64
    }

    /// Removes the first step, and counts it as settled.
    fn pop(&mut self) -> Option<Pending> {
        let step = self.steps.pop_front()?;
        self.settled += 1;
        Some(step)
    }
}

/// However the task ends, no push is left waiting for it.
struct FailRemainingSteps<'a>(&'a Link);

impl Drop for FailRemainingSteps<'_> {
    fn drop(&mut self) {
        let closed = || Error::new(ErrorKind::Closed, "this KV client has been closed");
        let error = lock(&self.0.queue).dead.get_or_insert_with(closed).clone();
        self.0.give_up(&error, |_| true);
    }
}
