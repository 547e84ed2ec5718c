//! Whether a service wants new work, and telling the clients that ask.

use std::{
    fmt,
    future::{pending, poll_fn},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use crate::{
    Error, ErrorKind, Message, Result,
    pipe::session::{NewPipe, PipeRef},
    sync::Watched,
    wire::Reason,
};

/// With a service's name after it, the service that tells of that one's health.
pub(in crate::pipe) const HEALTH_PREFIX: &str = "tensorduct.health/";

/// What a service says of itself. It is advice to clients and probes: a service that is not ready
/// still takes whatever comes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Health {
    /// It wants work.
    #[default]
    Ready,
    /// It cannot do its work now, as while it loads a model. Clients of replicas send it nothing.
    NotReady,
    /// It will stop soon. Clients of replicas use it only if no other is ready.
    Leaving,
}

/// One service's health, and the clients that watch it.
#[derive(Debug)]
pub(crate) struct HealthBoard {
    /// `None` once the service is withdrawn, which is for good.
    health: Watched<Option<Health>>,
    watchers: Watched<usize>,
}

/// Counts a client as watching until it is dropped.
struct Watcher(Arc<HealthBoard>);

impl Health {
    /// A state that only a later version knows counts as not ready.
    pub(in crate::pipe) fn from_message(message: &Message) -> Self {
        match message.metadata().first() {
            Some(0) => Self::Ready,
            Some(2) => Self::Leaving,
            _ => Self::NotReady,
        }
    }

    pub(super) fn code(self) -> u8 {
        match self {
            Self::Ready => 0,
            Self::NotReady => 1,
            Self::Leaving => 2,
        }
    }

    fn poll_send(self, pipe: &PipeRef, cx: &Context<'_>) -> Poll<Result<()>> {
        let mut slot = Some(pipe.prepare(Message::new().with_metadata(vec![self.code()]))?);
        pipe.change(|pipe, connection| {
            ready!(pipe.poll_ready(cx, connection))?;
            Poll::Ready(pipe.commit(&mut slot, connection))
        })
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ready => "ready",
            Self::NotReady => "not ready",
            Self::Leaving => "leaving",
        })
    }
}

impl HealthBoard {
    pub(super) fn new(health: Health) -> Arc<Self> {
        let board = Self { health: Watched::default(), watchers: Watched::default() };
        board.health.set(Some(health));
        Arc::new(board)
    }

    pub(crate) fn get(&self) -> Health {
        self.health.get().unwrap_or(Health::Leaving)
    }

    #[cfg(feature = "rpc")]
    pub(crate) fn set(&self, health: Health) {
        self.health.change(|known| *known = known.map(|_| health));
    }

    pub(super) fn withdraw(&self) {
        self.health.set(None);
    }

    /// Resolves once no client watches. After a withdrawal, each stops when it has no call here.
    #[cfg(feature = "rpc")]
    pub(crate) async fn unwatched(&self) {
        self.watchers.wait_for(|&count| count == 0).await;
    }

    /// Sends the health, and each change of it, until the client ends its side of the pipe.
    pub(super) fn tell(self: &Arc<Self>, pipe: NewPipe) -> impl Future<Output = ()> + use<> {
        self.watchers.change(|count| *count += 1);
        let watcher = Watcher(self.clone());
        async move {
            let pipe = pipe.get();
            let telling = async {
                let mut told = None;
                while let Some(health) =
                    watcher.0.health.wait_for(|now| now.is_none() || *now != told).await
                {
                    poll_fn(|cx| health.poll_send(pipe, cx)).await?;
                    told = Some(health);
                }
                pipe.change(|pipe, _| pipe.finish());
                pending::<Result<()>>().await
            };
            tokio::select! {
                biased;
                _ = poll_fn(|cx| pipe.poll_head(cx, |_| ())) => {}
                () = pipe.session().distrusted() => pipe.abort(distrust()),
                Err(error) = telling => pipe.abort(Reason::from(&error)),
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.watchers.change(|count| *count -= 1);
    }
}

/// Why a client whose key or CA has been removed gets no service.
pub(super) fn distrust() -> Reason {
    let text = "the server no longer trusts the key or the CA that this connection was made with; \
                connect again with the new credentials";
    Reason::new(ErrorKind::Refused, text)
}

/// Answers a ping. No message means ready, as it does from a server that knows nothing of health.
pub(super) fn answer_ping(pipe: &PipeRef, health: Health) {
    if health != Health::Ready {
        let sent = match health.poll_send(pipe, &Context::from_waker(Waker::noop())) {
            Poll::Ready(sent) => sent,
            Poll::Pending => Err(Error::protocol("a new pipe has no room for one byte")),
        };
        if let Err(error) = sent {
            return pipe.abort(Reason::from(&error));
        }
    }
    pipe.change(|pipe, _| pipe.finish());
}
