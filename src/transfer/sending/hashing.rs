//! The task that hashes the source, a little ahead of the fastest receiver.
//!
//! So the first block leaves at once, however large the version is, and a block is as a rule still in
//! the system's cache when it is read again to be sent.

use std::{ops::Range, sync::Arc};

use futures::{StreamExt, stream::FuturesOrdered};

use super::{Source, shared::Shared};
use crate::{
    Config, Result,
    pipe::ServiceTasks,
    sync::{lock, start_blocking},
    transfer::format::{Hashes, hash},
};

/// What one thread hashes at a time, in a few milliseconds.
const BATCH_BYTES: usize = 8 << 20;

/// How far hashing may be ahead. It fills 10 Gbit/s for two round trips of 200 ms.
const LEAD_BYTES: u64 = 512 << 20;

pub(super) async fn run(shared: Arc<Shared>, tasks: ServiceTasks) {
    let result = tokio::select! {
        biased;
        error = tasks.stopping() => Err(error),
        result = shared.unless_failed(hash_all(&shared)) => result,
    };
    if let Err(error) = result {
        shared.fail(error);
    }
}

async fn hash_all(shared: &Shared) -> Result<()> {
    let source = &shared.source;
    let manifest = &source.manifest;
    let threads = Config::suggested_threads();
    let mut rest = 0..manifest.block_count();
    let mut bytes = 0;
    let mut batches = FuturesOrdered::new();
    while !rest.is_empty() || !batches.is_empty() {
        let most_held = shared.schedule(|schedule| schedule.most_held());
        let is_ahead = most_held.is_some_and(|held| bytes > held + LEAD_BYTES);
        if !rest.is_empty() && batches.len() < threads && !is_ahead {
            let batch = manifest.first_blocks(rest.clone(), BATCH_BYTES);
            rest.start = batch.end;
            bytes += batch.clone().map(|block| manifest.block_len(block) as u64).sum::<u64>();
            let source = source.clone();
            batches.push_back(start_blocking(move || hash_blocks(&source, batch)));
        } else if let Some(hashes) = batches.next().await {
            lock(&shared.hashed).extend(hashes?);
            shared.wake_all();
        } else {
            shared.wake_hashing.notified().await;
        }
    }
    Ok(())
}

fn hash_blocks(source: &Source, blocks: Range<u32>) -> Result<Vec<Hashes>> {
    let each = blocks.map(|block| {
        let new = hash(source.read(block)?.bytes());
        Ok(Hashes { new, base: source.read_base(block).map_or([0; 32], |base| hash(base.bytes())) })
    });
    each.collect()
}
