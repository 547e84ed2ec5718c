//! What a handler knows of its call.

use std::{fmt, sync::Arc, time::Instant};

use super::{line::CallState, replies::ReplyRoom};
use crate::{Peer, Result, rpc::Headers};

/// The router's shared state, and who called with what deadline.
pub struct Context<S> {
    pub(super) state: Arc<S>,
    pub(super) peer: Peer,
    pub(super) deadline: Option<Instant>,
    pub(super) headers: Headers,
    pub(super) call: Arc<CallState>,
    pub(super) reply_room: Arc<ReplyRoom>,
}

impl<S> Context<S> {
    /// The state that was given to [`Router::new`](super::Router::new).
    pub fn state(&self) -> &Arc<S> {
        &self.state
    }

    /// The caller, with its authenticated identity.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// When the handler will be dropped. Only a streaming call can have no deadline.
    /// [`Client::with_context`](crate::rpc::Client::with_context) passes it on to nested calls.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The caller's headers, as the router's layers have left them. Nested calls do not get them
    /// unless the handler passes them on.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }

    /// Sets a header of the reply, or of the handler's error. In a stream, it goes with the next
    /// output or with the end.
    pub fn set_reply_header(&self, name: &str, value: &str) -> Result<()> {
        self.call.set_reply_header(name, value)
    }

    /// Waits until the server has room for a reply of `bytes`, and holds that room until the reply
    /// has been sent. Call it before building a large reply, and after any nested calls, which may
    /// need the same room. See [`Router::max_bytes`](super::Router::max_bytes).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and any room that was reserved before.
    pub async fn reserve_reply(&self, bytes: u64) {
        self.reply_room.reserve(bytes).await;
    }
}

impl<S> fmt::Debug for Context<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("peer", &self.peer)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
