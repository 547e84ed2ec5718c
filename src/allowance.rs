//! A limit on the file descriptors that only make things faster.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// For a static. A forked child inherits the count, as it does the descriptors.
pub(crate) struct Allowance {
    most: u64,
    taken: AtomicU64,
}

/// One descriptor's place in an allowance, until it is dropped.
pub(crate) struct Allowed(&'static Allowance);

impl Allowance {
    /// At most `most`, and at most a sixteenth of the files that the process may open.
    pub(crate) const fn new(most: u64) -> Self {
        Self { most, taken: AtomicU64::new(0) }
    }

    pub(crate) fn take(&'static self) -> Option<Allowed> {
        let most = self.most.min(most_files().unwrap_or(u64::MAX) / 16);
        self.taken
            .fetch_update(Relaxed, Relaxed, |taken| (taken < most).then_some(taken + 1))
            .ok()?;
        Some(Allowed(self))
    }
}

impl Drop for Allowed {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}

/// How many files the process may open.
#[cfg(unix)]
pub(crate) fn most_files() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current
}

#[cfg(not(unix))]
pub(crate) fn most_files() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_free_again_once_it_is_dropped() {
        static TWO: Allowance = Allowance::new(2);
        let mut taken: Vec<_> = (0..3).filter_map(|_| TWO.take()).collect();
        assert_eq!(taken.len(), 2);
        taken.pop();
        assert!(TWO.take().is_some());
    }
}
