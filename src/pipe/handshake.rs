//! From a connection's first packet to a session: TLS, the application's say, and the hellos.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Peer, driver::Driver, endpoint::Shared, listener::Site, session::Session,
    stripes_in::MAX_STRIPES,
};
use crate::{
    Address, Error, ErrorKind, Identity, Result,
    transport::{Connection, Event, Read},
    wire::{Hello, Reason},
};

/// Enough for several lost packets on the longest link, and short enough to shed idle strangers.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Finishes a connection that a client started, and leaves a task to run it.
///
/// A TLS 1.3 client is done before the server has checked its certificate, so only the server's
/// hello shows that it was accepted.
pub(super) async fn connect(
    shared: &Arc<Shared>,
    mut conn: Connection,
    address: &Address,
) -> Result<Arc<Session>> {
    let greeting = within_limit(shared, async {
        let identity = secure(shared, &mut conn).await?;
        conn.admit(0, MAX_STRIPES);
        send_hello(shared, &mut conn)?;
        Ok((identity, receive_hello(&mut conn).await?))
    });
    match greeting.await {
        Ok((identity, hello)) => {
            let peer = Peer::dialled(identity, conn.remote_addr(), address);
            let session = Session::new(shared, peer, &hello, conn.stats());
            shared.transport.spawn(Driver::new(shared.clone(), conn, session.clone(), None).run());
            Ok(session)
        }
        Err(error) => {
            shared.transport.spawn(refuse(shared.clone(), conn, error.clone()));
            Err(error)
        }
    }
}

/// Runs a connection that arrived at `site`, from its first packet to its last.
pub(super) async fn serve(shared: Arc<Shared>, site: Arc<Site>, mut conn: Connection) {
    let greeting = within_limit(&shared, async {
        let identity = secure(&shared, &mut conn).await?;
        let hello = receive_hello(&mut conn).await?;
        conn.admit(shared.config.max_pipes, MAX_STRIPES);
        send_hello(&shared, &mut conn)?;
        Ok((identity, hello))
    });
    match shared.stopping.run_until_cancelled(greeting).await {
        Some(Ok((identity, hello))) => {
            let peer = Peer::accepted(identity, conn.remote_addr());
            let session = Session::new(&shared, peer, &hello, conn.stats());
            Driver::new(shared, conn, session, Some(site)).run().await;
        }
        Some(Err(error)) => {
            let peer = conn.remote_addr();
            match error.kind() {
                ErrorKind::Authentication | ErrorKind::Refused => {
                    tracing::warn!(%peer, %error, "refused a client");
                }
                _ => tracing::debug!(%peer, %error, "handshake failed"),
            }
            refuse(shared, conn, error).await;
        }
        None => {}
    }
}

async fn refuse(shared: Arc<Shared>, conn: Connection, error: Error) {
    let reason = Reason::from(&error);
    // The first poll sends the reason, even if the endpoint is stopping.
    tokio::select! {
        biased;
        () = conn.close(&reason) => {}
        () = shared.stopping.cancelled() => {}
    }
}

async fn within_limit<T>(shared: &Shared, greeting: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = TIMEOUT.min(shared.config.liveness_timeout);
    timeout(limit, greeting).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::TimedOut, format!("no hello came within {limit:?}")))
    })
}

/// Waits for TLS, then asks the application.
async fn secure(shared: &Shared, conn: &mut Connection) -> Result<Identity> {
    conn.drive_until(|conn| {
        std::iter::from_fn(|| conn.event()).find_map(|event| match event {
            Event::Connected => Some(Ok(())),
            Event::Lost(error) => Some(Err(error)),
            _ => None,
        })
    })
    .await?;
    let identity = conn.identity()?;
    if !shared.config.allows(&identity) {
        let text = format!("the application's authorize rule refuses {identity}");
        return Err(Error::new(ErrorKind::Refused, text));
    }
    Ok(identity)
}

fn send_hello(shared: &Shared, conn: &mut Connection) -> Result<()> {
    let config = &shared.config;
    let mut hello = Hello::new(config.limits, config.memory_budget, config.max_pipes);
    hello.socket_buffer = conn.stats().receive_buffer.try_into().unwrap_or(u32::MAX);
    let mut chunks = VecDeque::from([hello.encode()]);
    if let Some(stream) = conn.open_one_way() {
        conn.write(stream, &mut chunks);
        conn.finish(stream);
    }
    // A connection that has just ended takes nothing, and its next event says why.
    if chunks.is_empty() || conn.is_closed() {
        return Ok(());
    }
    Err(Error::protocol("the peer leaves no room for a hello"))
}

async fn receive_hello(conn: &mut Connection) -> Result<Hello> {
    let (stream, mut bytes) = (conn.first_one_way(), Vec::new());
    conn.drive_until(|conn| match conn.read_to(stream, Hello::MAX_BYTES + 1, &mut bytes) {
        Read::Blocked if bytes.len() <= Hello::MAX_BYTES => std::iter::from_fn(|| conn.event())
            .find_map(|event| match event {
                Event::Lost(error) => Some(Err(error)),
                _ => None,
            }),
        _ => Some(Hello::decode(&bytes).inspect(|hello| conn.set_peer_buffer(hello.socket_buffer))),
    })
    .await
}
