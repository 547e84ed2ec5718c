//! The receiving end of a queue.
//!
//! There is no buffer of its own. Messages wait in their pipes, each within its share of the
//! queue's bytes, and the pipes take turns.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    future::poll_fn,
    net::SocketAddr,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use futures::{
    StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{
    SERVICE,
    admission::{Acceptor, Joined},
};
use crate::{
    Endpoint, Error, ErrorKind, Message, Peer, RecvHalf, Result, Role, SendHalf, ToAddress,
    pipe::shut_down, sync::lock, text::list,
};

/// Room for large messages is counted in these, since a semaphore takes 32-bit counts.
const UNIT: u64 = 1024;

/// A sender's rank, its pipe, and what came next on it.
type Turn = (u32, RecvHalf, Result<Option<Message>>);

/// One fair queue of the messages of a known number of senders.
///
/// It holds at most [`Config::queue_bytes`](crate::Config::queue_bytes). A sender that floods
/// fills only its own share. A sender that restarts gets its rank back, and its new messages
/// follow the error that reports the old one's end.
///
/// The [module](crate::queue) has an example.
pub struct Receiver {
    addr: SocketAddr,
    senders: u32,
    connect_timeout: Duration,
    joined: mpsc::Receiver<Joined>,
    slots: BTreeMap<u32, Slot>,
    /// The next message of each sender that is being read. The mutex only makes this `Sync`.
    turns: Mutex<FuturesUnordered<BoxFuture<'static, Turn>>>,
    /// For messages that are larger than a share.
    room: Arc<Semaphore>,
    units: u32,
    _acceptor: AbortOnDropHandle<()>,
}

struct Slot {
    reply: SendHalf,
    reading: bool,
    /// Later holders of this rank, read once the earlier have ended.
    successors: VecDeque<Joined>,
}

/// What a [`Receiver`] yields.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The next message of one sender.
    #[non_exhaustive]
    Message {
        /// The sender's rank.
        sender: u32,
        /// What it sent.
        message: Message,
    },
    /// A sender has ended cleanly, after all its messages.
    #[non_exhaustive]
    Finished {
        /// The sender's rank.
        sender: u32,
    },
}

impl Receiver {
    /// Listens on `address` for senders with the ranks `0..senders`. They are admitted in the
    /// background from now on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen(
        endpoint: &Endpoint,
        address: impl ToAddress,
        senders: u32,
    ) -> Result<Self> {
        Self::listen_service(endpoint, address, senders, SERVICE).await
    }

    pub(crate) async fn listen_service(
        endpoint: &Endpoint,
        address: impl ToAddress,
        senders: u32,
        service: &str,
    ) -> Result<Self> {
        if senders == 0 {
            return Err(Error::invalid("a receiver needs at least one sender"));
        }
        let listener = endpoint.listen_service(address, service).await?;
        let config = endpoint.config();
        let half = config.queue_bytes / 2;
        let units = (half / UNIT).clamp(1, 1 << 28) as u32;
        // Room for every sender to join and to restart before anything is read.
        let (admitted, joined) = mpsc::channel((senders as usize).min(1 << 24) * 2 + 16);
        let acceptor =
            Acceptor::new(senders, half / u64::from(senders), config.liveness_timeout, admitted);
        Ok(Self {
            addr: listener.local_addr(),
            senders,
            connect_timeout: config.connect_timeout,
            joined,
            slots: BTreeMap::new(),
            turns: Mutex::default(),
            room: Arc::new(Semaphore::new(units as usize)),
            units,
            _acceptor: AbortOnDropHandle::new(
                endpoint.service_tasks().spawn(acceptor.run(listener)),
            ),
        })
    }

    /// The address that senders connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Who holds the rank `sender`, once it has joined.
    pub fn peer(&self, sender: u32) -> Option<&Peer> {
        self.slots.get(&sender).map(|slot| slot.reply.peer())
    }

    /// Waits until every sender has joined. After `timeout`, the error lists those that have not.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn wait_for_senders(&mut self, timeout: Duration) -> Result<()> {
        let all = async {
            while self.slots.len() < self.senders as usize {
                let joined = self.joined.recv().await.ok_or_else(shut_down)?;
                self.seat(joined);
            }
            Ok(())
        };
        let result = tokio::time::timeout(timeout, all).await;
        result.unwrap_or_else(|_| {
            let missing = list((0..self.senders).filter(|rank| !self.slots.contains_key(rank)));
            let (came, all) = (self.slots.len(), self.senders);
            let text =
                format!("{came} of {all} senders joined within {timeout:?}; missing: {missing}");
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }

    /// Waits for the next event. `None` means that every sender has ended.
    ///
    /// It first waits for all senders, up to the connect timeout. When a sender dies or aborts,
    /// the error names it in [`Error::rank`], and the queue goes on with the others.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Event>> {
        let Some((sender, half, result)) = self.next_turn().await? else { return Ok(None) };
        match result {
            Ok(Some(message)) => {
                self.read(sender, half);
                Ok(Some(Event::Message { sender, message }))
            }
            end => self.ended(sender, end.map(drop)).map(|()| Some(Event::Finished { sender })),
        }
    }

    /// Queues `message` for [`Sender::recv`](super::Sender::recv) at `sender`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the message is sent.
    pub async fn reply(&mut self, sender: u32, message: Message) -> Result<()> {
        while let Ok(joined) = self.joined.try_recv() {
            self.seat(joined);
        }
        let absent = || Error::new(ErrorKind::NotFound, format!("sender {sender} has not joined"));
        let slot = self.slots.get_mut(&sender).ok_or_else(absent)?;
        slot.reply.send(message).await.map_err(|error| error.with_rank(Role::Sender, sender))
    }

    /// Stops receiving, and waits until every sender has taken its replies.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the replies leave in the background; only the proof is lost.
    pub async fn close(self) -> Result<()> {
        let Self { slots, turns, joined, _acceptor: acceptor, .. } = self;
        drop((acceptor, turns, joined));
        let closes = slots.into_iter().map(|(rank, Slot { mut reply, .. })| async move {
            reply.finish();
            reply.flush().await.map_err(|error| error.with_rank(Role::Sender, rank))
        });
        join_all(closes).await.into_iter().collect()
    }

    /// The next sender that has something. Its pipe is not read until it is given to `read`
    /// again. `None` if no sender is being read.
    pub(crate) async fn next_turn(&mut self) -> Result<Option<Turn>> {
        if self.slots.len() < self.senders as usize {
            self.wait_for_senders(self.connect_timeout).await?;
        }
        let turn = poll_fn(|cx| {
            while let Poll::Ready(Some(joined)) = self.joined.poll_recv(cx) {
                self.seat(joined);
            }
            lock(&self.turns).poll_next_unpin(cx)
        });
        Ok(turn.await)
    }

    /// Puts a sender at the back of the line.
    pub(crate) fn read(&mut self, rank: u32, mut half: RecvHalf) {
        let (room, units) = (self.room.clone(), self.units);
        lock(&self.turns).push(Box::pin(async move {
            let large = poll_fn(|cx| {
                half.poll_head(cx, |head| head.is_asking().then(|| head.descriptor().byte_len()))
            });
            let _permit = match large.await {
                Ok(Some(Some(bytes))) => {
                    let needed = bytes.div_ceil(UNIT).min(units.into()) as u32;
                    room.acquire_many_owned(needed).await.ok()
                }
                _ => None,
            };
            let result = half.recv().await;
            (rank, half, result)
        }));
    }

    /// Notes that a sender's pipe has ended, and moves on to its successor, if there is one.
    pub(crate) fn ended(&mut self, rank: u32, end: Result<()>) -> Result<()> {
        let slot = self.slots.get_mut(&rank).expect("only seated senders are read");
        slot.reading = false;
        if let Some(next) = slot.successors.pop_front() {
            self.seat(next);
        }
        end.map_err(|error| error.with_rank(Role::Sender, rank))
    }

    /// Ends a sender's stream for what it sent, tells it why, and returns `error` with its rank.
    #[cfg(feature = "graph")]
    pub(crate) fn expel(&mut self, rank: u32, error: Error) -> Error {
        self.slots[&rank].reply.abort_with((&error).into());
        self.ended(rank, Err(error)).expect_err("it was given an error")
    }

    fn seat(&mut self, joined: Joined) {
        let successors = match self.slots.get_mut(&joined.rank) {
            Some(slot) if slot.reading => return slot.successors.push_back(joined),
            Some(slot) => {
                slot.reply.finish();
                std::mem::take(&mut slot.successors)
            }
            None => VecDeque::new(),
        };
        self.slots.insert(joined.rank, Slot { reply: joined.send, reading: true, successors });
        self.read(joined.rank, joined.recv);
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("addr", &self.addr)
            .field("senders", &self.senders)
            .finish_non_exhaustive()
    }
}
