//! Reaching a server: finding its addresses, and trying them with backoff.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures::{
    Stream, StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{client, tcp_fallback};
use crate::{
    Address, Carrier, Error, Result,
    pipe::{context::EndpointContext, session::Session},
    retry::{Retry, is_lasting},
    transport::Connection,
};

/// The head start of each of a name's addresses over the next (RFC 8305, section 5).
const STAGGER: Duration = Duration::from_millis(250);

/// The longest pause between rounds.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// How long one try waits for any answer. Later tries overlap it.
const PATIENCE: Duration = Duration::from_secs(3);

/// The same for a try that is added between the usual ones. Each holds a socket.
const HURRIED_PATIENCE: Duration = Duration::from_millis(300);

/// How soon a try first asks whether the system or the network has refused its packets.
const FIRST_LOOK: Duration = Duration::from_millis(5);

/// Tries until it succeeds, or fails in a way that trying again cannot mend. `on_setback` hears of
/// every other failure that has a known cause. Each notice of `hurry` adds a brief try at once.
pub(super) async fn dial(
    context: &Arc<EndpointContext>,
    address: &Address,
    hurry: &Notify,
    on_setback: impl Fn(Error),
) -> Result<Arc<Session>> {
    let mut candidates = pin!(candidates(context, address));
    let tries_udp = context.config.connect_over != Some(Carrier::Tcp);
    let mut tries = FuturesUnordered::new();
    let mut fallback = Box::pin(tcp_fallback::connect(context, address, &on_setback));
    loop {
        let error = tokio::select! {
            biased;
            Some(answered) = tries.next() => {
                let Some(conn) = answered else { continue };
                tries.clear();
                match client::start_session(context, conn, address).await {
                    Ok(session) => return Ok(session),
                    Err(error) => error,
                }
            }
            conn = &mut fallback => {
                tries.clear();
                let error = match client::start_session(context, conn, address).await {
                    Ok(session) => return Ok(session),
                    Err(error) => error,
                };
                if !is_lasting(&error) {
                    on_setback(error.clone());
                    sleep(STAGGER).await;
                }
                fallback = Box::pin(tcp_fallback::connect(context, address, &on_setback));
                error
            }
            Some(candidate) = candidates.next(), if tries_udp => {
                let name = address.server_name();
                match candidate.and_then(|to| Connection::dial(&context.transport, to, name)) {
                    Ok(conn) => {
                        tries.push(first_answer(conn, PATIENCE, &on_setback));
                        continue;
                    }
                    Err(error) => error,
                }
            }
            () = hurry.notified(), if tries_udp => {
                let dial = |to| Connection::dial(&context.transport, to, address.server_name());
                if let Some(Ok(conn)) = address.socket_addr().map(dial) {
                    tries.push(first_answer(conn, HURRIED_PATIENCE, &on_setback));
                }
                continue;
            }
        };
        if is_lasting(&error) {
            return Err(error);
        }
        tracing::debug!(%address, %error, "cannot connect yet");
        on_setback(error);
    }
}

/// The connection, once the server has answered. An obstacle does not end the try, since the server
/// may be starting, and anyone on the path can forge a report of one.
async fn first_answer(
    mut conn: Connection,
    patience: Duration,
    on_setback: impl Fn(Error),
) -> Option<Connection> {
    let wait = async {
        let mut pause = FIRST_LOOK;
        while timeout(pause, conn.answered()).await.is_err() {
            if let Some(obstacle) = conn.obstacle() {
                on_setback(obstacle);
            }
            pause *= 2;
        }
    };
    timeout(patience, wait).await.ok().map(|()| conn)
}

/// Each address of the server when its turn comes, round after round, resolved anew for each.
fn candidates(
    context: &EndpointContext,
    address: &Address,
) -> impl Stream<Item = Result<SocketAddr>> {
    let mut retry = Retry::new(STAGGER, MAX_PAUSE);
    let pauses =
        std::iter::once(Duration::ZERO).chain(std::iter::repeat_with(move || retry.next_pause()));
    let rounds = stream::iter(pauses).then(move |pause| async move {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        match context.config.network.resolve(address).await {
            Ok(found) => found.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    });
    rounds.flat_map(|round| stream::iter(round).enumerate()).then(|(index, candidate)| async move {
        if index > 0 {
            sleep(STAGGER).await;
        }
        candidate
    })
}
