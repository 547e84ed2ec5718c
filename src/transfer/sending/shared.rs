//! What the tasks of one transfer share.

use std::sync::{Mutex, OnceLock};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Source, schedule::Schedule};
use crate::{
    Endpoint, Error, Result,
    sync::lock,
    transfer::{
        format::{Hashes, Token},
        summary::Progress,
    },
};

pub(super) struct Shared {
    pub(super) source: Source,
    pub(super) token: Token,
    pub(super) progress: Progress,
    pub(super) hashed: Mutex<Hashed>,
    schedule: Mutex<Schedule>,
    /// For each receiver: wakes its task, and how many of its bytes `progress` has counted.
    pub(super) receivers: Vec<(Notify, Mutex<u64>)>,
    pub(super) wake_hashing: Notify,
    /// Why the source cannot be sent, once that is so.
    failure: OnceLock<Error>,
    failed: CancellationToken,
}

#[derive(Default)]
pub(super) struct Hashed {
    /// Those of the first blocks.
    pub(super) hashes: Vec<Hashes>,
    pub(super) is_sealed: bool,
}

impl Shared {
    pub(super) fn new(endpoint: &Endpoint, source: Source, receivers: usize) -> Result<Self> {
        let random = |part: u8| endpoint.random_id(("transfer", part));
        Ok(Self {
            token: Token { id: random(0)?, secret: [random(1)?, random(2)?] },
            progress: Progress::new(source.bytes() * receivers as u64),
            hashed: Mutex::default(),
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
