//! The state that an endpoint's tasks hold.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::config::Config;
use crate::{Error, ErrorKind, transport::Transport};

/// Holding it does not keep the endpoint running.
pub(in crate::pipe) struct EndpointContext {
    pub(in crate::pipe) transport: Arc<Transport>,
    pub(in crate::pipe) config: Config,
    /// Cancelled when the endpoint starts to shut down.
    pub(in crate::pipe) stopping: CancellationToken,
}

/// The error of whatever is tried on an endpoint that has shut down.
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "this endpoint has shut down")
}
