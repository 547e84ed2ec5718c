//! Looking at a pipe without keeping it open.

use std::sync::Arc;

use super::{peer::Peer, shared::Session};
use crate::pipe::proto::{ConnectionState, PipeState};

/// Refers to a pipe that may be gone.
#[derive(Debug, Clone)]
pub(crate) struct Watch {
    session: Arc<Session>,
    id: u64,
}

impl Watch {
    pub(super) fn new(session: Arc<Session>, id: u64) -> Self {
        Self { session, id }
    }

    /// Whether the peer still listens to this pipe, and answers a ping. If it does not answer, its
    /// whole session ends.
    pub(crate) async fn is_live(&self) -> bool {
        !self.is_abandoned() && self.session.probe().await && !self.is_abandoned()
    }

    /// Whether the peer takes no more messages, or is gone.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.change(|pipe, _| pipe.sending_has_failed()).unwrap_or(true)
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.session.peer
    }

    /// Resolves once the peer takes no more messages, or is gone.
    #[cfg(feature = "rpc")]
    pub(crate) async fn abandoned(&self) {
        std::future::poll_fn(|cx| {
            let failed = self.change(|pipe, connection| pipe.poll_sending_failed(cx, connection));
            failed.unwrap_or(std::task::Poll::Ready(()))
        })
        .await;
    }

    /// Why the peer takes no more messages, if it has said so itself.
    #[cfg(feature = "rpc")]
    pub(crate) fn peers_refusal(&self) -> Option<crate::ErrorKind> {
        self.change(|pipe, _| pipe.peers_refusal()).flatten()
    }

    /// Whether the last message that was sent waits for the peer's reader to want it.
    #[cfg(feature = "rpc")]
    pub(crate) fn waits_for_reader(&self) -> bool {
        self.change(|pipe, _| pipe.waits_for_reader()).unwrap_or(false)
    }

    #[cfg(feature = "rpc")]
    pub(crate) fn abort(&self, reason: crate::wire::Reason) {
        self.change(|pipe, connection| pipe.abort(reason, connection));
    }

    fn change<T>(
        &self,
        change: impl FnOnce(&mut PipeState, &mut ConnectionState) -> T,
    ) -> Option<T> {
        self.session.with(|state| state.table.change(self.id, change))
    }
}
