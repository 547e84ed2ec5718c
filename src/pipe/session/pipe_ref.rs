//! The way from a public handle to its pipe's state.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tokio::task::coop;

use super::{peer::Peer, shared::Session, watch::Watch};
use crate::{
    Error, Message, Result,
    pipe::proto::{AssemblyPlan, ConnectionState, Incoming, Next, Outgoing, PipeState, Taken},
    wire::{Hello, Marker, Reason},
};

/// Refers to a pipe on behalf of one counted handle, which keeps the pipe's state alive until it
/// calls [`drop_sender`](Self::drop_sender) or [`drop_receiver`](Self::drop_receiver).
pub(in crate::pipe) struct PipeRef {
    session: Arc<Session>,
    id: u64,
}

/// A pipe whose two handles are counted, but not yet made. Dropping it drops both.
#[derive(Debug)]
pub(in crate::pipe) struct NewPipe(Option<PipeRef>);

impl PipeRef {
    /// Changes the pipe's state under the session's lock.
    pub(in crate::pipe) fn change<T>(
        &self,
        change: impl FnOnce(&mut PipeState, &mut ConnectionState) -> T,
    ) -> T {
        let result = self.session.with(|state| state.table.change(self.id, change));
        result.expect("a pipe's state outlives its handles")
    }

    /// As [`change`](Self::change), for a step of `send` or `recv`. It names the peer in an error,
    /// and makes a loop that is always ready yield now and then, so that the driver gets its turn.
    pub(in crate::pipe) fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut PipeState, &mut ConnectionState, &Context<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        let result = ready!(self.change(|pipe, connection| step(pipe, connection, cx)));
        budget.made_progress();
        Poll::Ready(result.map_err(|error| self.name_peer(error)))
    }

    /// Looks at the next message without granting or taking it. `look` runs under the lock.
    pub(in crate::pipe) fn poll_head<T>(
        &self,
        cx: &Context<'_>,
        look: impl FnOnce(&mut Incoming) -> T,
    ) -> Poll<Result<Option<T>>> {
        let head = self.change(|pipe, connection| {
            pipe.poll_head(cx, connection).map_ok(|head| head.map(look))
        });
        head.map_err(|error| self.name_peer(error))
    }

    /// Takes the next message. `ask_first` says whether later large ones must wait to be accepted.
    pub(in crate::pipe) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        ask_first: bool,
    ) -> Poll<Result<Option<Message>>> {
        loop {
            let next = ready!(self.poll(cx, |pipe, connection, cx| {
                pipe.set_ask_first(ask_first);
                pipe.poll_next(cx, connection)
            }))?;
            match next {
                Next::Message(taken) => return Poll::Ready(taken.into_message().map(Some)),
                Next::NeedsMemory(number, plan) => self.allocate(number, plan)?,
                Next::NeedsCopy(number, work) => self.copy(number, *work)?,
                Next::LacksMemory(number, error) => {
                    return Poll::Ready(Err(self.refuse(number, error)));
                }
                Next::End => return Poll::Ready(Ok(None)),
            }
        }
    }

    /// Gives memory to the message that asks and grants it, or else refuses it.
    fn allocate(&self, number: u64, plan: AssemblyPlan) -> Result<()> {
        let assembly = plan.carry_out(Waker::noop()).map_err(|error| self.refuse(number, error))?;
        let assembly = Arc::new(assembly);
        self.change(|pipe, _| pipe.install(number, &assembly));
        Ok(())
    }

    /// Starts to copy a message that has landed elsewhere to its buffers, or else refuses it.
    fn copy(&self, number: u64, (landed, plan): (Taken, AssemblyPlan)) -> Result<()> {
        let waker = self.session.copy_waker(self.id);
        let assembly = plan.carry_out(&waker).and_then(|mut assembly| {
            assembly.fill_from(&landed.into_message()?, &waker)?;
            Ok(Arc::new(assembly))
        });
        let assembly = assembly.map_err(|error| self.refuse(number, error))?;
        self.session.with(|state| {
            state.table.change(self.id, |pipe, _| pipe.install(number, &assembly));
            // A second copy of a stripe may have come meanwhile.
            state.table.retry_waiting_stripes();
        });
        Ok(())
    }

    /// Refuses the next message because of `error`, and returns the error for the reader.
    fn refuse(&self, number: u64, error: Error) -> Error {
        self.change(|pipe, connection| pipe.refuse(Reason::from(&error), connection));
        self.name_peer(error.context(format!("message {number} was refused")))
    }

    /// Makes a message ready to be committed, unless it is over the peer's limits.
    pub(in crate::pipe) fn prepare(&self, message: Message) -> Result<Outgoing> {
        message.descriptor().check(&self.session.limits).map_err(|error| self.name_peer(error))?;
        if !self.session.peer_has(Hello::CARRIED_DTYPES)
            && let Some((_, tensor)) = message.tensors().find(|it| it.1.dtype().is_only_carried())
        {
            let dtype = tensor.dtype();
            let text = format!("its release has no dtype {dtype}; upgrade it, or send bytes as u8");
            return Err(self.name_peer(Error::invalid(text)));
        }
        Ok(Outgoing::new(message, || self.session.copy_waker(self.id)))
    }

    pub(in crate::pipe) fn abort(&self, reason: Reason) {
        self.change(|pipe, connection| pipe.abort(reason, connection));
    }

    /// The last use of the sending handle.
    pub(in crate::pipe) fn drop_sender(&self) {
        self.session.with(|state| state.table.drop_handle(self.id, |pipe, _| pipe.drop_sender()));
    }

    /// The last use of the receiving handle.
    pub(in crate::pipe) fn drop_receiver(&self) {
        self.session.with(|state| state.table.drop_handle(self.id, PipeState::drop_receiver));
    }

    pub(in crate::pipe) fn peer(&self) -> &Peer {
        &self.session.peer
    }

    pub(in crate::pipe) fn session(&self) -> &Session {
        &self.session
    }

    pub(in crate::pipe) fn name_peer(&self, error: Error) -> Error {
        error.with_peer(self.peer())
    }

    /// The session's path summed over all lanes, and how many those are.
    pub(in crate::pipe) fn totals(&self) -> super::Totals {
        self.session.with(|state| state.totals())
    }

    pub(in crate::pipe) fn watch(&self) -> Watch {
        Watch::new(self.session.clone(), self.id)
    }
}

impl fmt::Debug for PipeRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pipe {} with {}", self.id, self.session.peer)
    }
}

impl NewPipe {
    /// Opens a pipe once the server has room for one. Unless `patient`, no room is an error.
    /// `None` if the session is ending.
    pub(in crate::pipe) async fn open(
        session: Arc<Session>,
        marker: &Marker,
        patient: bool,
    ) -> Result<Option<Self>> {
        let id = session.open(marker, patient).await?;
        Ok(id.map(|id| Self::counted(session, id)))
    }

    /// The session's table has counted the handles of pipe `id`.
    pub(in crate::pipe) fn counted(session: Arc<Session>, id: u64) -> Self {
        Self(Some(PipeRef { session, id }))
    }

    pub(in crate::pipe) fn get(&self) -> &PipeRef {
        self.0.as_ref().expect("the reference is taken only by value")
    }

    /// The references for the sending handle and for the receiving one.
    pub(in crate::pipe) fn into_handles(mut self) -> (PipeRef, PipeRef) {
        let pipe = self.0.take().expect("the reference is taken only here");
        (PipeRef { session: pipe.session.clone(), id: pipe.id }, pipe)
    }
}

impl Drop for NewPipe {
    fn drop(&mut self) {
        if let Some(pipe) = &self.0 {
            pipe.drop_sender();
            pipe.drop_receiver();
        }
    }
}
