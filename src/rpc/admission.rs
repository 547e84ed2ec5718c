//! A server's limits on calls and bytes in flight.
//!
//! Work over a limit is refused, never queued: a queue would deadlock calls that nest.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Error, ErrorKind, Result};

/// A count with a limit.
#[derive(Debug)]
pub(super) struct Gauge {
    used: AtomicU64,
    most: u64,
    unit: &'static str,
}

/// A part of a gauge, given back when dropped.
#[derive(Debug)]
pub(super) struct Share(Arc<Gauge>, u64);

impl Gauge {
    pub(super) fn new(most: u64, unit: &'static str) -> Arc<Self> {
        Arc::new(Self { used: AtomicU64::new(0), most, unit })
    }

    pub(super) fn take(self: &Arc<Self>, amount: u64) -> Result<Share> {
        let Self { most, unit, .. } = **self;
        let add = |used: u64| used.checked_add(amount).filter(|&total| total <= most);
        match self.used.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Share(self.clone(), amount)),
            Err(_) if amount > most => Err(Error::new(
                ErrorKind::TooLarge,
                format!("the call needs {amount} {unit}, over the server's limit of {most}"),
            )),
            Err(used) => Err(Error::new(
                ErrorKind::Overloaded,
                format!(
                    "the server is overloaded, with {used} of {most} {unit} in flight; try again later"
                ),
            )),
        }
    }

    /// Counts what exists already, even past the limit, so that new work is refused meanwhile.
    pub(super) fn force(self: &Arc<Self>, amount: u64) -> Share {
        self.used.fetch_add(amount, Relaxed);
        Share(self.clone(), amount)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}
