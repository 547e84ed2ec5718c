//! What the tasks of one transfer share.

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Source, schedule::Schedule};
use crate::{
    Endpoint, Error, Result,
    sync::{blocking, lock},
    transfer::{
        format::{Hashes, Token},
        summary::Progress,
    },
};

pub(super) struct Shared {
    pub(super) source: Source,
    pub(super) token: Token,
    pub(super) progress: Progress,
    /// Those of the first blocks.
    pub(super) hashed: Mutex<Vec<Hashes>>,
    /// How many checks of the source have begun, and the number of the last that passed.
    checks: AtomicU64,
    checking: tokio::sync::Mutex<u64>,
    schedule: Mutex<Schedule>,
    /// For each receiver: wakes its task, and how many of its bytes `progress` has counted.
    pub(super) receivers: Vec<(Notify, Mutex<u64>)>,
    pub(super) wake_hashing: Notify,
    /// Why the source cannot be sent, once that is so.
    failure: OnceLock<Error>,
    failed: CancellationToken,
}

impl Shared {
    pub(super) fn new(endpoint: &Endpoint, source: Source, receivers: usize) -> Result<Self> {
        let random = |part: u8| endpoint.random_id(("transfer", part));
        Ok(Self {
            token: Token { id: random(0)?, secret: [random(1)?, random(2)?] },
            progress: Progress::new(source.bytes() * receivers as u64),
            hashed: Mutex::default(),
            checks: AtomicU64::new(0),
            checking: Default::default(),
            schedule: Mutex::new(Schedule::new(source.manifest.clone(), receivers, Instant::now())),
            receivers: (0..receivers).map(|_| Default::default()).collect(),
            wake_hashing: Notify::new(),
            failure: OnceLock::new(),
            failed: CancellationToken::new(),
            source,
        })
    }

    pub(super) fn has_peers(&self) -> bool {
        self.receivers.len() > 1
    }

    /// Changes the schedule, and wakes the tasks of the receivers for which it has new orders.
    pub(super) fn schedule<T>(&self, change: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut schedule = lock(&self.schedule);
        let result = change(&mut schedule);
        let woken = schedule.take_woken();
        drop(schedule);
        woken.into_iter().for_each(|receiver| self.receivers[receiver].0.notify_one());
        result
    }

    pub(super) fn wake_all(&self) {
        self.receivers.iter().for_each(|(wake, _)| wake.notify_one());
    }

    /// Counts `bytes` as all that `receiver` has got.
    pub(super) fn note_held(&self, receiver: usize, bytes: u64) {
        let bytes = bytes.min(self.source.bytes());
        let before = std::mem::replace(&mut *lock(&self.receivers[receiver].1), bytes);
        self.progress.add(bytes.saturating_sub(before));
        self.wake_hashing.notify_one();
    }

    /// Fails if the source has changed since it was listed. Callers that wait together share a check.
    pub(super) async fn check_source(&self) -> Result<()> {
        let before = self.checks.load(SeqCst);
        let mut passed = self.checking.lock().await;
        if *passed <= before {
            let number = self.checks.fetch_add(1, SeqCst) + 1;
            let contents = self.source.contents.clone();
            blocking(move || contents.check_unchanged()).await?;
            *passed = number;
        }
        Ok(())
    }

    /// Ends the transfer for every receiver that is not done.
    pub(super) fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
        self.failed.cancel();
    }

    pub(super) async fn unless_failed<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = self.failed.run_until_cancelled(work).await;
        result.unwrap_or_else(|| Err(self.failure.get().expect("it is set first").clone()))
    }
}
