//! The steps of a handshake that both ends take: TLS, the application's say, and the hellos.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::timeout;

use crate::{
    Error, ErrorKind, Identity, Result,
    pipe::{
        context::{EndpointContext, Lease},
        session::{Peer, Session},
    },
    telemetry::{catalog::HANDSHAKE_FAILURES, label_of},
    transport::{Connection, Event, Read},
    wire::{Hello, Reason},
};

/// Enough for several lost packets on the longest link, and short enough to shed idle strangers.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The secret by which a lane names its session.
pub(super) type Token = [u8; 16];

pub(super) const NO_TOKEN: Token = [0; 16];

/// Gives a whole handshake its time limit.
pub(super) async fn within_limit<T>(
    context: &EndpointContext,
    handshake: impl Future<Output = Result<T>>,
) -> Result<T> {
    let limit = TIMEOUT.min(context.config.liveness_timeout);
    timeout(limit, handshake).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::TimedOut, format!("no hello came within {limit:?}")))
    })
}

/// Waits for TLS, and then asks the application whether it allows the peer.
pub(super) async fn authenticate(
    context: &EndpointContext,
    conn: &mut Connection,
) -> Result<Identity> {
    conn.drive_until(|conn| {
        std::iter::from_fn(|| conn.event()).find_map(|event| match event {
            Event::Connected => Some(Ok(())),
            Event::Lost(error) => Some(Err(error)),
            _ => None,
        })
    })
    .await?;
    let identity = conn.identity()?;
    if !context.config.allows(&identity) {
        let text = format!("the application's authorize rule refuses {identity}");
        return Err(Error::new(ErrorKind::Refused, text));
    }
    Ok(identity)
}

/// What every hello of ours says. A lane has no `lease`.
pub(super) fn ours(context: &EndpointContext, token: Token, lease: Option<&Lease>) -> Hello {
    let config = &context.config;
    let mut hello =
        Hello::new(config.limits, lease.map_or(0, Lease::first_credit), config.pipes_allowed());
    hello.capabilities = Hello::CREDIT_NOTICES
        | Hello::LONG_PATHS
        | Hello::CARRIED_DTYPES
        | Hello::HEALTH
        | Hello::HEADERS
        | Hello::RENEWAL;
    hello.largest_budget = Some(config.memory_budget);
    hello.long_path_budget = Some(config.long_path_budget);
    hello.token = token;
    hello
}

/// Queues our hello, which leaves in the connection's next turn. The connection is admitted.
pub(super) fn send(conn: &mut Connection, mut hello: Hello) -> Result<()> {
    hello.socket_buffer = conn.stats().receive_buffer.try_into().unwrap_or(u32::MAX);
    if conn.has_own_socket() {
        hello.capabilities |= Hello::OWN_SOCKET;
    }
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

/// Waits for the peer's hello.
pub(super) async fn receive(conn: &mut Connection) -> Result<Hello> {
    let stream = conn.first_one_way();
    let mut bytes = Vec::new();
    conn.drive_until(|conn| {
        // One byte more than is allowed shows that a hello is too long.
        let read = conn.read_to(stream, Hello::MAX_BYTES + 1, &mut bytes);
        if read != Read::Blocked || bytes.len() > Hello::MAX_BYTES {
            return Some(Hello::decode(&bytes));
        }
        std::iter::from_fn(|| conn.event()).find_map(|event| match event {
            Event::Lost(error) => Some(Err(error)),
            _ => None,
        })
    })
    .await
}

/// Tells a client's connection, one of `lanes`, how much of the server's socket buffer it may fill.
pub(super) fn share_peer_buffer(conn: &Connection, theirs: &Hello, lanes: usize) {
    let sharers = if theirs.has(Hello::OWN_SOCKET) { 1 } else { lanes as u32 };
    conn.set_peer_buffer(theirs.socket_buffer / sharers);
}

/// The session of a primary connection whose hellos have crossed.
pub(super) fn session(
    conn: &Connection,
    peer: Peer,
    lease: &Lease,
    theirs: &Hello,
) -> Arc<Session> {
    if theirs.has(Hello::CREDIT_NOTICES) {
        lease.make_adjustable();
    }
    Arc::new(Session::new(peer, lease.first_credit(), lease.usage(), theirs, conn.stats()))
}

/// Closes a connection whose handshake failed, and tells the peer why.
pub(super) async fn refuse(context: Arc<EndpointContext>, conn: Connection, error: Error) {
    HANDSHAKE_FAILURES.with(&[("reason", label_of(error.kind()))]).add(1);
    let reason = Reason::from(&error);
    // The first poll sends the reason, even if the endpoint is stopping.
    tokio::select! {
        biased;
        () = conn.close(&reason) => {}
        () = context.stopping.cancelled() => {}
    }
}
