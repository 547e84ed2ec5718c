//! The sending end of receiver queues.

use std::collections::BTreeMap;

use futures::future::{join_all, try_join_all};
use tokio::sync::Mutex;

use super::{SERVICE, admission};
use crate::{
    Endpoint, Error, ErrorKind, Message, RecvHalf, Result, Role, SendHalf, ToAddress, text::list,
};

/// A pipe to each of several [`Receiver`](super::Receiver)s, by id.
///
/// Its methods take `&self`, so calls for different receivers can be joined. An error names its
/// receiver in [`Error::rank`], and leaves the others usable.
///
/// The [module](crate::queue) has an example.
#[derive(Debug)]
pub struct Sender {
    rank: u32,
    receivers: BTreeMap<u32, (Mutex<SendHalf>, Mutex<RecvHalf>)>,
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
        Self::connect_service(endpoint, rank, receivers, SERVICE).await
    }

    pub(crate) async fn connect_service<A: ToAddress>(
        endpoint: &Endpoint,
        rank: u32,
        receivers: impl IntoIterator<Item = (u32, A)>,
        service: &str,
    ) -> Result<Self> {
        let mut addresses = BTreeMap::new();
        for (id, address) in receivers {
            if addresses.insert(id, address.to_address().map_err(blame(id))?).is_some() {
                return Err(Error::invalid(format!("two receivers have the id {id}")));
            }
        }
        if addresses.is_empty() {
            return Err(Error::invalid("a sender needs at least one receiver"));
        }
        let claims = addresses.into_iter().map(|(id, address)| async move {
            let pipe = admission::claim(endpoint, &address, service, rank).await;
            let (send, recv) = pipe.map_err(blame(id))?.split();
            Ok::<_, Error>((id, (Mutex::new(send), Mutex::new(recv))))
        });
        Ok(Self { rank, receivers: try_join_all(claims).await?.into_iter().collect() })
    }

    /// This sender's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The receivers' ids, in rising order.
    pub fn receivers(&self) -> impl ExactSizeIterator<Item = u32> {
        self.receivers.keys().copied()
    }

    /// Queues `message` for `receiver`, waiting while this sender's share of its queue is full.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the message is sent.
    pub async fn send(&self, receiver: u32, message: Message) -> Result<()> {
        self.halves(receiver)?.0.lock().await.send(message).await.map_err(blame(receiver))
    }

    /// Waits for the next reply from `receiver`. `None` means that it has closed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&self, receiver: u32) -> Result<Option<Message>> {
        self.halves(receiver)?.1.lock().await.recv().await.map_err(blame(receiver))
    }

    /// Tells every receiver that no more messages follow, without waiting. Replies still arrive.
    pub fn finish(&mut self) {
        self.receivers.values_mut().for_each(|(send, _)| send.get_mut().finish());
    }

    /// Finishes, and waits until every receiver has taken every message. If some fail, the rest
    /// are still waited for, and the first error is returned.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the pipes finish in the background; only the proof is lost.
    pub async fn close(self) -> Result<()> {
        let closes = self.receivers.into_iter().map(|(id, (send, recv))| {
            drop(recv);
            async move { send.into_inner().close().await.map_err(blame(id)) }
        });
        join_all(closes).await.into_iter().collect()
    }

    fn halves(&self, id: u32) -> Result<&(Mutex<SendHalf>, Mutex<RecvHalf>)> {
        self.receivers.get(&id).ok_or_else(|| {
            let text = format!("there is no receiver {id}; the ids are {}", list(self.receivers()));
            Error::new(ErrorKind::NotFound, text)
        })
    }
}

fn blame(id: u32) -> impl Fn(Error) -> Error {
    move |error| error.with_rank(Role::Receiver, id)
}
