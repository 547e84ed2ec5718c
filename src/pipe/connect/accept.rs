//! A server's side of the handshake, and the task of each connection that arrives.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex, Weak},
};

use super::{
    hello::{self, NO_TOKEN, Token},
    same_host,
};
use crate::{
    Error, ErrorKind, Result,
    pipe::{
        context::{EndpointContext, Lease},
        driver::{MAX_STRIPES, OnNewPipe, PrimaryDriver, run_lane},
        session::{Peer, Session},
    },
    sync::lock,
    transport::{Arrival, Connection, Purpose},
    wire::Hello,
};

/// An endpoint's sessions with its clients, by the token with which lanes join them.
#[derive(Default)]
pub(super) struct ServerSessions(Mutex<HashMap<Token, Weak<Session>>>);

/// What a connection turns out to be.
enum Role {
    Primary(Arc<Session>, Token, Lease),
    /// With the session's number for it.
    Lane(Arc<Session>, u64),
}

/// Runs a connection that a client started, from its first packet to its last.
pub(super) async fn serve(
    context: Arc<EndpointContext>,
    sessions: Arc<ServerSessions>,
    arrival: Arrival,
    on_new_pipe: OnNewPipe,
) {
    let Some(mut conn) = Connection::accept_from(arrival) else { return };
    let greeting = hello::within_limit(&context, greet_client(&context, &sessions, &mut conn));
    match context.stopping.run_until_cancelled(greeting).await {
        Some(Ok(Role::Primary(session, token, lease))) => {
            // The hello leaves in the driver's first turn, so no lane can come before this.
            lock(&sessions.0).insert(token, Arc::downgrade(&session));
            let listed = context.list(&session, &conn);
            PrimaryDriver::new(context, conn, session, lease, listed, Some(on_new_pipe))
                .run()
                .await;
            lock(&sessions.0).remove(&token);
        }
        Some(Ok(Role::Lane(session, id))) => run_lane(context, session, id, conn, pending()).await,
        Some(Err(error)) => {
            let peer = conn.remote_addr();
            match error.kind() {
                ErrorKind::Authentication | ErrorKind::Refused => {
                    tracing::warn!(%peer, %error, "refused a client");
                }
                _ => tracing::debug!(%peer, %error, "handshake failed"),
            }
            hello::refuse(context, conn, error).await;
        }
        None => {}
    }
}

async fn greet_client(
    context: &EndpointContext,
    sessions: &ServerSessions,
    conn: &mut Connection,
) -> Result<Role> {
    let identity = hello::authenticate(context, conn).await?;
    let theirs = hello::receive(conn).await?;
    conn.set_peer_buffer(theirs.socket_buffer);
    if theirs.token == NO_TOKEN {
        let mut token = NO_TOKEN;
        aws_lc_rs::rand::fill(&mut token)
            .map_err(|_| Error::new(ErrorKind::Io, "the system gave no random bytes"))?;
        conn.admit(Purpose::Primary, context.config.pipes_allowed(), MAX_STRIPES)?;
        let lease = context.budget.lease();
        let shared = same_host::visit(context, conn, &theirs);
        let mut ours = hello::ours(context, token, Some(&lease));
        ours.capabilities |= Hello::AUTOMATIC_LANES;
        if shared.is_some() {
            ours.capabilities |= Hello::SAME_HOST;
        }
        hello::send(conn, ours)?;
        let peer = Peer::accepted(identity, conn.remote_addr());
        let session = hello::session(conn, peer, &lease, &theirs);
        if let Some(shared) = shared {
            shared.start(context, &session);
        }
        return Ok(Role::Primary(session, token, lease));
    }

    let session = lock(&sessions.0).get(&theirs.token).and_then(Weak::upgrade);
    let session = session.filter(|session| session.peer.identity().is_same_party(&identity));
    let session = session.ok_or_else(|| {
        Error::new(ErrorKind::NotFound, "the lane's token is of no connection of this client")
    })?;
    // The hello is only queued: if the lane is refused after all, the close goes in its place.
    let automatic = theirs.has(Hello::AUTOMATIC_LANES);
    conn.admit(if automatic { Purpose::AutomaticLane } else { Purpose::Lane }, 0, MAX_STRIPES)?;
    hello::send(conn, hello::ours(context, NO_TOKEN, None))?;
    let id = session.with(|state| state.add_lane()).ok_or_else(|| {
        Error::new(ErrorKind::Overloaded, "the connection has all the lanes that it may")
    })?;
    Ok(Role::Lane(session, id))
}
