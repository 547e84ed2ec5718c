//! From a connection's first packet to a session: TLS, the application's say, and the hellos.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    Peer, driver::Driver, endpoint::Shared, lane, listener::Site, session::Session,
    stripes_in::MAX_STRIPES,
};
use crate::{
    Address, Error, ErrorKind, Identity, Result,
    sync::lock,
    transport::{Connection, Event, Port, Read},
    wire::{Hello, Reason},
};

/// Enough for several lost packets on the longest link, and short enough to shed idle strangers.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The first and the longest pause before a lane tries again.
const LANE_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// The secret by which a lane names its session.
type Token = [u8; 16];

const NO_TOKEN: Token = [0; 16];

/// A server's sessions, for lanes to join.
#[derive(Default)]
pub(super) struct Tokens(Mutex<HashMap<Token, Weak<Session>>>);

/// What a connection to a server turns out to be.
enum Arrival {
    First(Arc<Session>, Token),
    Lane(Arc<Session>, u64),
}

/// Finishes a connection that a client started, and leaves tasks to run it and its lanes.
pub(super) async fn connect(
    shared: &Arc<Shared>,
    mut conn: Connection,
    address: &Address,
) -> Result<Arc<Session>> {
    let (identity, hello) = match greet_server(shared, &mut conn, None).await {
        Ok(greeted) => greeted,
        Err(error) => {
            shared.transport.spawn(refuse(shared.clone(), conn, error.clone()));
            return Err(error);
        }
    };
    let peer = Peer::dialled(identity, conn.remote_addr(), address);
    let session = Session::new(shared, peer, &hello, conn.stats());
    let driver = Driver::new(shared.clone(), conn, session.clone(), None);
    shared.transport.spawn(driver.run());
    for _ in (1..shared.config.lanes).filter(|_| hello.token != NO_TOKEN) {
        session.with(|state| state.expect_lanes());
        shared.transport.spawn(keep_lane(
            shared.clone(),
            session.clone(),
            address.clone(),
            hello.token,
        ));
    }
    Ok(session)
}

/// Joins one lane to `session`, again whenever it fails, for as long as the session lasts.
async fn keep_lane(shared: Arc<Shared>, session: Arc<Session>, address: Address, token: Token) {
    let mut pause = LANE_PAUSES[0];
    let join = async || {
        let mut conn = Port::dial(&shared.transport, session.peer.addr(), address.server_name())?;
        greet_server(&shared, &mut conn, Some((session.peer.identity(), token))).await.map(|_| conn)
    };
    while let Some(joined) = session.while_open(join()).await {
        match joined {
            Ok(conn) => {
                let id = session
                    .with(|state| state.lanes.join())
                    .expect("the setting is within the limit");
                lane::run(shared.clone(), session.clone(), id, conn).await;
                pause = LANE_PAUSES[0];
            }
            Err(error) => tracing::info!(%address, %error, "a lane cannot join"),
        }
        session.while_open(sleep(pause)).await;
        pause = (pause * 2).min(LANE_PAUSES[1]);
    }
}

/// A lane gives the identity that the server must have, and the token.
///
/// A TLS 1.3 client is done before the server has checked its certificate, so only the server's
/// hello shows that it was accepted.
async fn greet_server(
    shared: &Shared,
    conn: &mut Connection,
    lane: Option<(&Identity, Token)>,
) -> Result<(Identity, Hello)> {
    within_limit(shared, async {
        let identity = secure(shared, conn).await?;
        if lane.is_some_and(|(expected, _)| *expected != identity) {
            return Err(Error::new(ErrorKind::Refused, "the lane has reached another server"));
        }
        conn.admit(0, MAX_STRIPES)?;
        send_hello(shared, conn, lane.map_or(NO_TOKEN, |(_, token)| token))?;
        let hello = receive_hello(conn).await?;
        // All lanes fill the server's one socket.
        conn.set_peer_buffer(hello.socket_buffer / shared.config.lanes as u32);
        Ok((identity, hello))
    })
    .await
}

async fn greet_client(shared: &Shared, conn: &mut Connection) -> Result<Arrival> {
    let identity = secure(shared, conn).await?;
    let hello = receive_hello(conn).await?;
    conn.set_peer_buffer(hello.socket_buffer);
    if hello.token == NO_TOKEN {
        let mut token = NO_TOKEN;
        aws_lc_rs::rand::fill(&mut token)
            .map_err(|_| Error::new(ErrorKind::Io, "the system gave no random bytes"))?;
        conn.admit(shared.config.max_pipes, MAX_STRIPES)?;
        send_hello(shared, conn, token)?;
        let peer = Peer::accepted(identity, conn.remote_addr());
        return Ok(Arrival::First(Session::new(shared, peer, &hello, conn.stats()), token));
    }
    let session = lock(&shared.tokens.0).get(&hello.token).and_then(Weak::upgrade);
    let session = session.filter(|session| *session.peer.identity() == identity);
    let session = session.ok_or_else(|| {
        Error::new(ErrorKind::NotFound, "the lane's token is of no connection of this client")
    })?;
    // Queued only: if the lane is refused after all, the close goes in its place.
    conn.admit(0, MAX_STRIPES)?;
    send_hello(shared, conn, NO_TOKEN)?;
    let id = session.with(|state| state.lanes.join().inspect(|_| state.expect_lanes()));
    let id = id.ok_or_else(|| {
        Error::new(ErrorKind::Overloaded, "the connection has all the lanes that it may")
    })?;
    Ok(Arrival::Lane(session, id))
}

/// Runs a connection that arrived at `site`, from its first packet to its last.
pub(super) async fn serve(shared: Arc<Shared>, site: Arc<Site>, mut conn: Connection) {
    let greeting = within_limit(&shared, greet_client(&shared, &mut conn));
    match shared.stopping.run_until_cancelled(greeting).await {
        Some(Ok(Arrival::First(session, token))) => {
            // The hello leaves in the driver's first turn, so no lane can come before this.
            lock(&shared.tokens.0).insert(token, Arc::downgrade(&session));
            Driver::new(shared.clone(), conn, session, Some(site)).run().await;
            lock(&shared.tokens.0).remove(&token);
        }
        Some(Ok(Arrival::Lane(session, id))) => lane::run(shared, session, id, conn).await,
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

fn send_hello(shared: &Shared, conn: &mut Connection, token: Token) -> Result<()> {
    let config = &shared.config;
    let mut hello = Hello::new(config.limits, config.memory_budget, config.max_pipes);
    hello.token = token;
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
        _ => Some(Hello::decode(&bytes)),
    })
    .await
}
