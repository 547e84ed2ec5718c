//! Refusing a large allocation that the host could not back.
//!
//! The system maps almost any amount of memory, and finds pages for it only as it is written. If
//! there are none then, it kills the process.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{available::available_memory, spare};
use crate::{Error, ErrorKind, Result, per_process::PerProcess, sync::lock};

/// Less than this is not worth asking the system about.
const LEAST_CHECKED: u64 = 16 << 20;

/// What all reservations of this process have yet to write. The system counts it as free.
static UNWRITTEN: PerProcess<AtomicU64> = PerProcess::new();

/// The system's last answer: when it came, and how much may be claimed without asking again. Asking
/// takes some 0.4 ms, in which every pipe of the connection waits.
static LAST_ANSWER: PerProcess<Mutex<Option<(Instant, u64)>>> = PerProcess::new();

/// How long an answer is believed, for up to a quarter of what was free.
const ANSWER_LASTS: Duration = Duration::from_secs(2);

/// A claim on memory that is about to be mapped and written.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    unwritten: AtomicU64,
}

impl Reservation {
    /// Fails with `OutOfMemory` if `bytes` are more than is free and not claimed already.
    pub(crate) fn new(bytes: u64) -> Result<Self> {
        if bytes < LEAST_CHECKED {
            return Ok(Self::default());
        }
        if let Some((time, unasked)) = &mut *lock(LAST_ANSWER.get())
            && time.elapsed() < ANSWER_LASTS
            && bytes <= *unasked
        {
            *unasked -= bytes;
            UNWRITTEN.get().fetch_add(bytes, Relaxed);
            return Ok(Self { unwritten: AtomicU64::new(bytes) });
        }
        let Some(available) = available_memory() else { return Ok(Self::default()) };
        // Maps that are kept for reuse are freed, or used, by the allocation.
        let available = available.saturating_add(spare::mapped_bytes());
        let claim = |claimed: u64| claimed.checked_add(bytes).filter(|&total| total <= available);
        match UNWRITTEN.get().fetch_update(Relaxed, Relaxed, claim) {
            Ok(claimed) => {
                *lock(LAST_ANSWER.get()) =
                    Some((Instant::now(), (available - claimed - bytes) / 4));
                Ok(Self { unwritten: AtomicU64::new(bytes) })
            }
            Err(claimed) => {
                let free = available.saturating_sub(claimed);
                let text = format!(
                    "the message needs {bytes} bytes of memory, and the receiving host has {free} \
                     free; send it in parts, or post buffers for it"
                );
                Err(Error::new(ErrorKind::OutOfMemory, text))
            }
        }
    }

    /// Notes that `bytes` more are written, so that the system now counts them itself.
    pub(crate) fn note_written(&self, bytes: u64) {
        let reduce = |left: u64| (left > 0).then(|| left.saturating_sub(bytes));
        if let Ok(before) = self.unwritten.fetch_update(Relaxed, Relaxed, reduce) {
            UNWRITTEN.get().fetch_sub(before.min(bytes), Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.note_written(u64::MAX);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn two_claims_that_fit_only_one_at_a_time_are_not_both_granted() {
        let most = available_memory().unwrap() / 10 * 6;
        let first = Reservation::new(most).unwrap();
        assert_eq!(Reservation::new(most).unwrap_err().kind(), ErrorKind::OutOfMemory);
        drop(first);
        Reservation::new(most).unwrap();
    }
}
