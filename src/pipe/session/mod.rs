//! One connection's protocol state behind a lock, for its pipes' handles and its tasks to share.

mod copy_waker;
mod lanes;
mod peer;
mod pipe_ref;
mod shared;
mod state;
#[cfg(feature = "kv")]
mod traffic;
mod watch;

pub use peer::Peer;
pub(super) use pipe_ref::{NewPipe, PipeRef};
pub(super) use shared::Session;
pub(super) use state::{Request, Totals};
#[cfg(feature = "kv")]
pub(crate) use traffic::Traffic;
pub(crate) use watch::Watch;
