//! A trainer's end of the stream of subgraphs.
//!
//! A sender that has ended the epoch is not read again until all have, so what it sends meanwhile
//! waits in its pipe and slows it.

use std::{cmp::Ordering, net::SocketAddr, time::Duration};

use super::{SERVICE, Subgraph, stamp::Stamp};
use crate::{Endpoint, Error, Message, Peer, RecvHalf, Result, ToAddress, queue};

/// One fair, bounded queue of the subgraphs of a known number of [`Sender`](super::Sender)s, an
/// epoch at a time. The [module](super) has an example.
#[derive(Debug)]
pub struct Receiver {
    queue: queue::Receiver,
    parent: [i64; 2],
    epoch: u64,
    /// Whether anything has been taken. Until then, the first epoch is the senders' to choose.
    started: bool,
    ahead: Vec<Ahead>,
}

/// A sender that waits for a later epoch.
#[derive(Debug)]
struct Ahead {
    sender: u32,
    half: RecvHalf,
    epoch: u64,
    /// What showed that it is ahead, if that was not its mark.
    message: Option<Message>,
}

/// What a [`Receiver`] yields.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "nearly every event is the large one")]
pub enum Event {
    /// The next subgraph of one sender, validated.
    #[non_exhaustive]
    Subgraph {
        /// The sender's rank.
        sender: u32,
        /// What it sent.
        subgraph: Subgraph,
    },
    /// Every sender has ended this epoch, or has gone.
    #[non_exhaustive]
    EndOfEpoch {
        /// The epoch's number, from 0.
        epoch: u64,
    },
}

impl Receiver {
    /// Listens on `address` for senders with the ranks `0..senders`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen(
        endpoint: &Endpoint,
        address: impl ToAddress,
        senders: u32,
    ) -> Result<Self> {
        let queue = queue::Receiver::listen_service(endpoint, address, senders, SERVICE).await?;
        Ok(Self { queue, parent: [i64::MAX; 2], epoch: 0, started: false, ahead: Vec::new() })
    }

    /// Also refuses a subgraph with ids that a parent graph of this size does not have.
    #[must_use]
    pub fn expect_parent(mut self, nodes: usize, edges: usize) -> Self {
        self.parent = [nodes, edges].map(|count| i64::try_from(count).unwrap_or(i64::MAX));
        self
    }

    /// The address that senders connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.queue.local_addr()
    }

    /// Who holds the rank `sender`, once it has joined.
    pub fn peer(&self, sender: u32) -> Option<&Peer> {
        self.queue.peer(sender)
    }

    /// Waits until every sender has joined. After `timeout`, the error lists those that have not.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn wait_for_senders(&mut self, timeout: Duration) -> Result<()> {
        self.queue.wait_for_senders(timeout).await
    }

    /// Waits for the next event. `None` means that every sender has ended.
    ///
    /// It first waits for all senders, up to the connect timeout. When one dies, or sends a
    /// subgraph that is invalid or from a past epoch, the error names it in [`Error::rank`]. Its
    /// stream ends there, and the queue goes on with the others.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Event>> {
        loop {
            let (sender, half, next) =
                if let Some(at) = self.ahead.iter().position(|ahead| ahead.epoch <= self.epoch) {
                    let Ahead { sender, half, message, .. } = self.ahead.swap_remove(at);
                    let Some(message) = message else {
                        self.queue.read(sender, half);
                        continue;
                    };
                    (sender, half, Ok(Some(message)))
                } else if let Some(turn) = self.queue.next_turn().await? {
                    turn
                } else {
                    let Some(next) = self.ahead.iter().map(|ahead| ahead.epoch).min() else {
                        return Ok(None);
                    };
                    let epoch = std::mem::replace(&mut self.epoch, next);
                    if self.started {
                        return Ok(Some(Event::EndOfEpoch { epoch }));
                    }
                    continue;
                };
            let Ok(Some(message)) = next else {
                self.queue.ended(sender, next.map(drop))?;
                continue;
            };
            match self.judge(&message) {
                Ok(Verdict::Take(subgraph)) => {
                    self.started = true;
                    self.queue.read(sender, half);
                    return Ok(Some(Event::Subgraph { sender, subgraph }));
                }
                Ok(Verdict::Mark(epoch)) => {
                    self.started = true;
                    self.ahead.push(Ahead { sender, half, epoch, message: None });
                }
                Ok(Verdict::Early(epoch)) => {
                    self.ahead.push(Ahead { sender, half, epoch, message: Some(message) })
                }
                Err(error) => return Err(self.queue.expel(sender, error)),
            }
        }
    }

    fn judge(&self, message: &Message) -> Result<Verdict> {
        let Stamp { epoch, is_mark } = Stamp::decode(message.metadata())?;
        match epoch.cmp(&self.epoch) {
            Ordering::Greater => Ok(Verdict::Early(epoch)),
            Ordering::Equal if is_mark => epoch
                .checked_add(1)
                .map(Verdict::Mark)
                .ok_or_else(|| Error::protocol("no epoch can follow this one")),
            Ordering::Equal => Subgraph::decode(message, self.parent).map(Verdict::Take),
            Ordering::Less => Err(Error::invalid(format!(
                "the sender is in epoch {epoch}, but the receiver is in epoch {}; after a restart, use Sender::start_at",
                self.epoch
            ))),
        }
    }
}

/// What to do with a message. The numbers are the epochs that their senders wait for.
#[expect(clippy::large_enum_variant, reason = "as for `Event`")]
enum Verdict {
    Take(Subgraph),
    Mark(u64),
    Early(u64),
}
