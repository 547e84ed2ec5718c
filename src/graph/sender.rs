//! A sampler's end of the stream of subgraphs.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::{SERVICE, Subgraph, stamp::Stamp};
use crate::{Endpoint, Message, Result, ToAddress, queue};

/// Sends subgraphs to the [`Receiver`](super::Receiver)s of several trainers, by id. The
/// [module](super) has an example.
///
/// An error names its receiver in [`Error::rank`](crate::Error::rank), and leaves the others usable.
#[derive(Debug)]
pub struct Sender {
    queue: queue::Sender,
    /// The epoch at each receiver. They differ only after `end_epoch` was dropped halfway.
    epochs: BTreeMap<u32, u64>,
}

impl Sender {
    /// Connects to all `receivers` at once, as the sender `rank`. They may start later, within
    /// [`Config::connect_timeout`](crate::Config::connect_timeout).
    ///
    /// # Cancel safety
    ///
    /// Receivers that had admitted this sender see it fail, and its rank is free again.
    pub async fn connect<A: ToAddress>(
        endpoint: &Endpoint,
        rank: u32,
        receivers: impl IntoIterator<Item = (u32, A)>,
    ) -> Result<Self> {
        let queue = queue::Sender::connect_service(endpoint, rank, receivers, SERVICE).await?;
        Ok(Self { epochs: queue.receivers().map(|id| (id, 0)).collect(), queue })
    }

    /// Goes on from `epoch` and not from 0, as a sampler must after a restart.
    #[must_use]
    pub fn start_at(mut self, epoch: u64) -> Self {
        self.epochs.values_mut().for_each(|current| *current = epoch);
        self
    }

    /// This sender's rank.
    pub fn rank(&self) -> u32 {
        self.queue.rank()
    }

    /// The receivers' ids, in order.
    pub fn receivers(&self) -> impl ExactSizeIterator<Item = u32> {
        self.queue.receivers()
    }

    /// The epoch that subgraphs are now sent in.
    pub fn epoch(&self) -> u64 {
        *self.epochs.values().min().expect("a sender has a receiver")
    }

    /// Queues `subgraph` for `receiver` without copying it, waiting while that has no room.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the subgraph is sent.
    pub async fn send(&self, receiver: u32, subgraph: &Subgraph) -> Result<()> {
        let epoch = self.epochs.get(&receiver).copied().unwrap_or_default();
        let stamp = Stamp { epoch, is_mark: false };
        self.queue.send(receiver, subgraph.to_message().with_metadata(stamp.encode())).await
    }

    /// Queues this sender's end-of-epoch mark for every receiver, and starts the next epoch. If
    /// some fail, the rest still get it, and the first error is returned.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, call this again: each receiver gets the mark once.
    pub async fn end_epoch(&mut self) -> Result<()> {
        let (queue, epoch) = (&self.queue, self.epoch());
        let mark = Message::new().with_metadata(Stamp { epoch, is_mark: true }.encode());
        let unmarked = self.epochs.iter_mut().filter(|(_, current)| **current == epoch);
        let marks = unmarked.map(|(&receiver, current)| {
            let mark = mark.clone();
            async move {
                let sent = queue.send(receiver, mark).await;
                *current = epoch.saturating_add(1);
                sent
            }
        });
        join_all(marks).await.into_iter().collect()
    }

    /// Ends the stream, and waits until every receiver has taken every subgraph and mark.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the stream ends in the background; only the proof is lost.
    pub async fn close(self) -> Result<()> {
        self.queue.close().await
    }
}
