//! The pipes between receivers. The one that wants blocks dials.

use std::sync::Arc;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::{sync::mpsc, task::JoinSet};

use super::version::Version;
use crate::{
    Address, Endpoint, Error, ErrorKind, Listener, Pipe, Result,
    sync::blocking,
    transfer::format::{Packet, Token},
};

/// How many blocks are read for one peer at a time.
const READ_AHEAD: usize = 4;

/// A packet about the link to `peer`: `Linked`, `Block`, `Unavailable`, and last `Unlinked`.
pub(super) type Arrival = (Packet, Bytes);

/// Asks the receiver `peer` for each block that comes from `wanted`.
pub(super) async fn fetch(
    endpoint: Endpoint,
    (peer, address): (u32, Result<Address>),
    token: Token,
    mut wanted: mpsc::UnboundedReceiver<(u32, bool)>,
    arrivals: mpsc::Sender<Arrival>,
) {
    let work = async {
        let (mut send, mut recv) =
            endpoint.connect_service(address?, &token.service()).await?.split();
        send.send(Packet::Join(token).encode()).await?;
        expect_token(Packet::expect(recv.recv().await?)?.0, token)?;
        let _ = arrivals.send((Packet::Linked(peer), Bytes::new())).await;
        let asking = async {
            while let Some((block, as_delta)) = wanted.recv().await {
                send.send(Packet::Get { block, as_delta }.encode()).await?;
            }
            Ok(())
        };
        let taking = async {
            loop {
                match Packet::expect(recv.recv().await?)? {
                    arrival @ (Packet::Block { .. } | Packet::Unavailable(_), _) => {
                        let _ = arrivals.send(arrival).await;
                    }
                    (other, _) => return Err::<(), Error>(other.out_of_place()),
                }
            }
        };
        tokio::try_join!(asking, taking)
    };
    if let Err(error) = work.await {
        tracing::debug!(peer, %error, "cannot fetch from another receiver");
    }
    let _ = arrivals.send((Packet::Unlinked(peer), Bytes::new())).await;
}

/// Serves the other receivers until it is dropped.
pub(super) async fn serve(mut listener: Listener, version: Arc<Version>, token: Token) {
    let mut pipes = JoinSet::new();
    while let Ok(pipe) = listener.accept().await {
        while pipes.try_join_next().is_some() {}
        pipes.spawn(serve_one(pipe, version.clone(), token));
    }
}

async fn serve_one(pipe: Pipe, version: Arc<Version>, token: Token) -> Result<()> {
    let (mut send, mut recv) = pipe.split();
    expect_token(Packet::expect(recv.recv().await?)?.0, token)?;
    send.send(Packet::Join(token).encode()).await?;
    let answers = recv.map_ok(|message| {
        let version = version.clone();
        blocking(move || {
            let (block, as_delta) = match Packet::decode(message)?.0 {
                Packet::Get { block, as_delta } => (block, as_delta),
                other => return Err(other.out_of_place()),
            };
            version.manifest.check_block(block)?;
            Ok(match version.payload(block, as_delta) {
                Some((payload, is_delta)) => Packet::Block { block, is_delta }.encode_with(payload),
                None => Packet::Unavailable(block).encode(),
            })
        })
    });
    send.send_all(&mut answers.try_buffered(READ_AHEAD).boxed()).await
}

fn expect_token(packet: Packet, token: Token) -> Result<()> {
    if packet == Packet::Join(token) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::PermissionDenied, "it is no receiver of this transfer"))
}
