//! The sender's side of the pipe to one receiver.

use std::{future::poll_fn, net::SocketAddr, sync::Arc, task::ready, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesOrdered};
use tokio::time::{Instant, sleep};

use super::{schedule::Contact, shared::Shared};
use crate::{
    Address, Error, ErrorKind, Message, Pipe, RecvHalf, Result, SendHalf,
    sync::{lock, start_blocking},
    transfer::{
        format::{Hashes, Packet},
        summary::Summary,
    },
    wire::Reason,
};

/// How many blocks may be being read, and how many may then wait for the connection. Orders to fetch
/// from other receivers wait behind those, so where there are any, it is few.
const READ_AHEAD_ALONE: usize = 8;
const READ_AHEAD_AMONG_PEERS: usize = 2;

/// With some congestion windows, what may be unconfirmed. A lossy link needs four.
const LEAST_UNCONFIRMED: u64 = 8 << 20;

/// The most hashes in one message. The first must fit in a new connection's first window, or the first
/// block waits a round trip more.
const HASHES_AT_ONCE: usize = 128;

/// How often a task with nothing to send looks for blocks that other receivers are late with.
const LOOK: Duration = Duration::from_millis(50);

/// Dropping it takes the receiver out of the schedule.
pub(super) struct Session {
    shared: Arc<Shared>,
    number: usize,
    send: SendHalf,
    recv: RecvHalf,
    /// Where this end dialled it, if it did.
    dialled: Option<Address>,
}

impl Session {
    pub(super) fn new(
        shared: Arc<Shared>,
        number: usize,
        pipe: Pipe,
        dialled: Option<&Address>,
    ) -> Self {
        let (send, recv) = pipe.split();
        Self { shared, number, send, recv, dialled: dialled.cloned() }
    }

    /// Runs until the version is in place there.
    pub(super) async fn run(&mut self) -> Result<Summary> {
        let Self { shared, number, send, recv, dialled } = self;
        let reading = read(shared, *number, recv, dialled.as_ref());
        let result = shared.unless_failed(async {
            let mut reading = std::pin::pin!(reading);
            tokio::select! {
                biased;
                result = &mut reading => result,
                Err(error) = write(shared, *number, send) => match error.kind() {
                    // The receiver's limits refuse a message.
                    ErrorKind::TooLarge => Err(error),
                    // The pipe has ended, and its last packets or its error say how.
                    _ => reading.await,
                },
            }
        });
        result.await.inspect_err(|error| {
            let text = format!("the sender gave up: {}", error.message());
            self.send.abort_with(Reason::new(ErrorKind::Aborted, &text));
        })
    }

    /// Keeps a receiver that is done in the schedule for as long as it stays to pass blocks on.
    pub(super) async fn until_closed(mut self) {
        while let Ok(Some(_)) = self.recv.recv().await {}
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let text = "the sender has stopped; what has come is kept if it is on disk, so send again";
        self.send.abort_with(Reason::new(ErrorKind::Aborted, text));
        self.shared.schedule(|schedule| schedule.remove(self.number, Instant::now()));
        self.shared.wake_hashing.notify_one();
    }
}

async fn read(
    shared: &Shared,
    number: usize,
    recv: &mut RecvHalf,
    dialled: Option<&Address>,
) -> Result<Summary> {
    let peer = recv.peer().clone();
    let work = async {
        let contact = match Packet::expect(recv.recv().await?)?.0 {
            Packet::Accepted { port } => port.map(|port| contact(recv, dialled, port)),
            other => return Err(other.out_of_place()),
        };
        shared.schedule(|schedule| schedule.add(number, contact));
        loop {
            let (packet, _) = Packet::expect(recv.recv().await?)?;
            let counts = if let Packet::Done(counts) = packet { Some(counts) } else { None };
            let held =
                shared.schedule(|schedule| schedule.receive(number, packet, Instant::now()))?;
            shared.note_held(number, held);
            if let Some(counts) = counts {
                return Ok(Summary::new(&shared.source.manifest, counts));
            }
        }
    };
    work.await.map_err(|error: Error| error.with_peer(peer))
}

/// A receiver that was dialled is reached at the same address, whatever forwards that to its `port`.
fn contact(recv: &RecvHalf, dialled: Option<&Address>, port: u16) -> Contact {
    let peer = recv.peer();
    match dialled {
        Some(address) => (peer.addr(), address.server_name().to_owned()),
        None => {
            let ip = peer.addr().ip();
            let name = peer.identity().name().map_or_else(|| ip.to_string(), str::to_owned);
            (SocketAddr::new(ip, port), name)
        }
    }
}

/// It ends only with the pipe. If the source fails, so does the whole transfer.
async fn write(shared: &Shared, number: usize, send: &mut SendHalf) -> Result<()> {
    let source = &shared.source;
    let has_base = source.base.is_some();
    let has_peers = shared.has_peers();
    let offer = Packet::Offer { token: shared.token, has_base, has_peers };
    send.send(offer.encode_with(source.encoded_manifest.clone())).await?;

    let read_ahead = if has_peers { READ_AHEAD_AMONG_PEERS } else { READ_AHEAD_ALONE };
    let mut announced = 0;
    let mut is_sealed = false;
    let mut reads = FuturesOrdered::new();
    loop {
        while let Some(message) = next_hashes(shared, &mut announced) {
            send.send(message).await?;
        }
        for order in shared.schedule(|schedule| schedule.take_orders(number)) {
            send.send(order.encode()).await?;
        }
        let stats = send.stats();
        let window = (LEAST_UNCONFIRMED + 5 * stats.congestion_window()) as usize;
        while reads.len() < read_ahead
            && let Some((block, as_delta)) = shared.schedule(|schedule| {
                schedule.next_block(number, window, stats.min_round_trip(), Instant::now())
            })
        {
            let source = source.clone();
            reads.push_back(start_blocking(move || {
                let base = if as_delta { source.read_base(block) } else { None };
                Ok((block, source.read(block)?.into_payload(base)?))
            }));
        }
        let is_idle = reads.is_empty();
        if is_idle && !is_sealed && shared.schedule(|schedule| schedule.has_dealt_all(number)) {
            is_sealed = true;
            match shared.check_source().await {
                Ok(()) => send.send(Packet::Sealed.encode()).await?,
                Err(error) => shared.fail(error),
            }
        }
        let next = poll_fn(|cx| {
            ready!(send.poll_backlog_below(read_ahead, cx));
            reads.poll_next_unpin(cx)
        });
        let read: Option<Result<(u32, (Bytes, bool))>> = tokio::select! {
            biased;
            read = next, if !is_idle => read,
            () = shared.receivers[number].0.notified() => None,
            () = sleep(LOOK), if has_peers && is_idle => None,
        };
        match read {
            Some(Ok((block, (payload, is_delta)))) => {
                shared.schedule(|schedule| schedule.note_sent(number, block, payload.len()));
                send.send(Packet::Block { block, is_delta }.encode_with(payload)).await?;
            }
            Some(Err(error)) => shared.fail(error),
            None => {}
        }
    }
}

/// The message with the hashes that follow the first `announced`, if any have been made.
fn next_hashes(shared: &Shared, announced: &mut usize) -> Option<Message> {
    let hashed = lock(&shared.hashed);
    let hashes = hashed[*announced..].chunks(HASHES_AT_ONCE).next()?;
    *announced += hashes.len();
    Some(Packet::Hashes.encode_with(Hashes::encode(hashes, shared.source.base.is_some())))
}
