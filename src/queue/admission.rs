//! How a sender claims its rank, and how a receiver judges the claim.
//!
//! The sender's first message holds its rank, as a little-endian `u32` in the metadata. The
//! receiver answers with an empty message, or aborts the pipe.

use std::{future::poll_fn, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use crate::{
    Address, Endpoint, Error, ErrorKind, Listener, Message, Pipe, RecvHalf, Result, SendHalf,
    pipe::Watch,
    ranks::Ranks,
    retry::Retry,
    wire::{Marker, Reason},
};

/// A sender that was admitted.
#[derive(Debug)]
pub(super) struct Joined {
    pub(super) rank: u32,
    pub(super) send: SendHalf,
    pub(super) recv: RecvHalf,
}

/// The receiver's side.
pub(super) struct Acceptor {
    ranks: Ranks<Watch>,
    /// Each sender's share of the queue.
    window: u64,
    patience: Duration,
    joined: mpsc::Sender<Joined>,
}

/// Opens a pipe to the receiver at `address` as sender `rank`.
pub(super) async fn claim(
    endpoint: &Endpoint,
    address: &Address,
    service: &str,
    rank: u32,
) -> Result<Pipe> {
    let (marker, limit) = (Marker::new(service)?, endpoint.config().connect_timeout);
    let deadline = Instant::now() + limit;
    let mut retry = Retry::SOON;
    loop {
        let mut pipe = endpoint.open(address, &marker, true).await?;
        let exchange = async {
            pipe.send(Message::new().with_metadata(rank.to_le_bytes().to_vec())).await?;
            pipe.recv()
                .await?
                .ok_or_else(|| Error::protocol("the receiver did not answer the claim"))
        };
        let error = match timeout(limit, exchange).await {
            Ok(Ok(_)) => return Ok(pipe),
            Ok(Err(error)) => error,
            Err(_) => Error::new(ErrorKind::TimedOut, format!("no welcome came within {limit:?}")),
        };
        // The port may be up before the queue is, or the connection may be to an earlier receiver.
        retry.after(error.with_peer(address), deadline).await?;
    }
}

impl Acceptor {
    pub(super) fn new(
        senders: u32,
        window: u64,
        patience: Duration,
        joined: mpsc::Sender<Joined>,
    ) -> Self {
        Self { ranks: Ranks::new(senders), window, patience, joined }
    }

    /// Judges all claims at once, so that a silent client delays nobody.
    pub(super) async fn run(self, mut listener: Listener) {
        let mut claims = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = claims.next() => {}
                pipe = listener.accept() => match pipe {
                    Ok(pipe) => claims.push(self.admit(pipe)),
                    Err(_) => return,
                },
            }
        }
    }

    async fn admit(&self, pipe: Pipe) {
        let watch = pipe.watch();
        let (mut send, mut recv) = pipe.split();
        let judged = async {
            let rank = self.read_claim(&mut recv).await?;
            let claim = self.ranks.claim(rank, |_| false).await?;
            let place = self.joined.reserve().await;
            let place =
                place.map_err(|_| Error::new(ErrorKind::Closed, "the receiver has gone"))?;
            recv.set_window(self.window);
            send.send(Message::new()).await?;
            claim.grant(watch);
            Ok::<_, Error>((rank, place, claim))
        };
        match judged.await {
            Ok((rank, place, _claim)) => {
                tracing::debug!(rank, peer = %send.peer(), "sender joined");
                place.send(Joined { rank, send, recv });
            }
            Err(error) => {
                tracing::warn!(peer = %send.peer(), error = error.message(), "refused a sender");
                send.abort_with(Reason::from(&error));
            }
        }
    }

    async fn read_claim(&self, recv: &mut RecvHalf) -> Result<u32> {
        let malformed = || Error::protocol("the first message must claim a rank");
        let first = async {
            // A claim has no tensors, so nothing is granted for one that does.
            match poll_fn(|cx| recv.poll_head(cx, |head| head.descriptor().byte_len())).await? {
                Some(0) => recv.recv().await?.ok_or_else(malformed),
                _ => Err(malformed()),
            }
        };
        let claim = timeout(self.patience, first).await.map_err(|_| {
            Error::new(
                ErrorKind::TimedOut,
                format!("no rank was claimed within {:?}", self.patience),
            )
        })??;
        Ok(u32::from_le_bytes(claim.metadata()[..].try_into().map_err(|_| malformed())?))
    }
}
