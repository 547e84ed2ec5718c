//! A server's limits on calls and bytes in flight.
//!
//! A request over a limit is refused, since a queue would deadlock calls that nest.

use std::sync::Arc;

use super::replies::Replies;
use crate::{
    Error, ErrorKind, Result,
    budget::{Budget, Share},
};

#[derive(Debug)]
pub(super) struct Admission {
    pub(super) calls: Arc<Budget>,
    /// Requests, and the inputs of streams.
    pub(super) requests: Arc<Budget>,
    pub(super) replies: Replies,
    /// Only for a server whose calls do not nest, and whose handlers all reserve their replies: a
    /// budget for which large requests wait.
    pub(super) request_queue: Option<Arc<Budget>>,
}

/// A share of `amount` of `unit`, or the error that refuses the call.
pub(super) fn admit(budget: &Arc<Budget>, amount: u64, unit: &str) -> Result<Share> {
    let limit = budget.limit();
    budget.try_take(amount).map_err(|used| {
        if amount > limit {
            let text =
                format!("the call needs {amount} {unit}, over the server's limit of {limit}");
            return Error::new(ErrorKind::TooLarge, text);
        }
        let text = format!(
            "the server is overloaded, with {used} of {limit} {unit} in flight; try again later"
        );
        Error::new(ErrorKind::Overloaded, text)
    })
}
