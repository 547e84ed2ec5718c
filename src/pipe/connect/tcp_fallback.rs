//! When a client turns to TCP.

use std::{future::pending, net::SocketAddr, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use crate::{
    Address, Carrier, Error, ErrorKind, Result,
    pipe::context::EndpointContext,
    transport::{Connection, Network},
};

/// How long UDP has to itself. With the wait below and five round trips, a connection over TCP is
/// ready within 2 s on a link of up to 230 ms.
const HEAD_START: Duration = Duration::from_millis(500);

/// Once a server is known to be up, UDP gets this much more than a round trip to answer. A first
/// packet that is lost is repeated after 300 ms.
const LAST_CHANCE: Duration = Duration::from_millis(350);

/// How long a connection and the server's greeting may take. A lost SYN is repeated after 1 s.
const PATIENCE: Duration = Duration::from_secs(3);

/// The pause between rounds over a server's addresses.
const PAUSE: Duration = Duration::from_millis(500);

/// A connection to a server that takes TCP. It may be one over UDP after all. It never resolves if
/// TCP is not to be used. `on_setback` hears of failures only if UDP is not tried, which has the more
/// likely causes.
pub(super) async fn connect(
    context: &EndpointContext,
    address: &Address,
    on_setback: impl Fn(Error),
) -> Connection {
    let only = context.config.connect_over;
    if only == Some(Carrier::Udp) || !matches!(context.config.network, Network::System) {
        return pending().await;
    }
    if only.is_none() {
        sleep(HEAD_START).await;
    }
    let on_failure = |error: Error| {
        tracing::debug!(%address, %error, "cannot connect over TCP yet");
        if only.is_some() {
            on_setback(error);
        }
    };
    let port = address.port();
    let silence = || {
        let text = format!("no answer; check that TCP port {port} of the server is open to it");
        Error::new(ErrorKind::Unreachable, text)
    };
    loop {
        match context.config.network.resolve(address).await {
            Ok(found) => {
                let tries = found.into_iter().map(|to| Box::pin(try_one(context, address, to)));
                match timeout(PATIENCE, futures::future::select_ok(tries)).await {
                    Ok(Ok(((conn, round_trip), _))) if only.is_none() => {
                        return prefer_udp(context, address, conn, round_trip).await;
                    }
                    Ok(Ok(((conn, _), _))) => return conn,
                    Ok(Err(error)) => on_failure(error),
                    Err(_) => on_failure(silence()),
                }
            }
            Err(error) => on_failure(error),
        }
        sleep(PAUSE).await;
    }
}

/// A connection that has sent no packet yet, and about the round trip to its server.
async fn try_one(
    context: &EndpointContext,
    address: &Address,
    to: SocketAddr,
) -> Result<(Connection, Duration)> {
    let began = Instant::now();
    let conn = Connection::dial_tcp(&context.transport, to, address.server_name()).await?;
    Ok((conn, began.elapsed() / 2))
}

/// The server may have only just started, between two tries over UDP.
async fn prefer_udp(
    context: &EndpointContext,
    address: &Address,
    tcp: Connection,
    round_trip: Duration,
) -> Connection {
    let udp = Connection::dial(&context.transport, tcp.remote_addr(), address.server_name());
    if let Ok(mut udp) = udp
        && timeout(round_trip + LAST_CHANCE, udp.answered()).await.is_ok()
    {
        return udp;
    }
    tracing::info!(%address, "UDP gets no answer, so TCP is used");
    tcp
}
