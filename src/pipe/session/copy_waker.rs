//! How a GPU's copies tell a pipe that they have ended.

use std::{
    sync::{Arc, Weak},
    task::{Wake, Waker},
};

use super::shared::Session;
use crate::pipe::proto::PipeState;

struct CopyWaker {
    session: Weak<Session>,
    pipe: u64,
}

impl Session {
    /// Has `pipe` look again at the stripes that it may send, and at the messages that are whole.
    /// It must not be woken under the session's lock.
    pub(in crate::pipe) fn copy_waker(self: &Arc<Self>, pipe: u64) -> Waker {
        Arc::new(CopyWaker { session: Arc::downgrade(self), pipe }).into()
    }
}

impl Wake for CopyWaker {
    fn wake(self: Arc<Self>) {
        if let Some(session) = self.session.upgrade() {
            session.with(|state| state.table.change(self.pipe, PipeState::on_whole));
        }
    }
}
