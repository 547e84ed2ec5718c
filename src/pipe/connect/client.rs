//! A client's side of the handshake of a primary connection.

use std::sync::Arc;

use super::{
    hello::{self, NO_TOKEN},
    lane_search,
    lanes::LaneDialler,
    same_host::{self, Shared},
};
use crate::{
    Address, Carrier, Identity, Result,
    pipe::{
        context::{EndpointContext, Lease},
        driver::{MAX_STRIPES, PrimaryDriver},
        session::{Peer, Session},
    },
    transport::{Connection, Purpose},
    wire::Hello,
};

/// Finishes a connection that the server has answered, and leaves tasks to run it and its lanes.
pub(super) async fn start_session(
    context: &Arc<EndpointContext>,
    mut conn: Connection,
    address: &Address,
) -> Result<Arc<Session>> {
    let lease = context.budget.lease();
    let greeting = hello::within_limit(context, greet_server(context, &mut conn, &lease));
    let (identity, theirs, shared) = match greeting.await {
        Ok(greeted) => greeted,
        Err(error) => {
            context.transport.spawn(hello::refuse(context.clone(), conn, error.clone()));
            return Err(error);
        }
    };
    let peer = Peer::dialled(identity, conn.remote_addr(), address);
    let session = hello::session(&conn, peer, &lease, &theirs);
    if let Some(shared) = shared {
        shared.start(context, &session);
    }
    let carrier = conn.carrier();
    let listed = context.list(&session, &conn);
    let driver = PrimaryDriver::new(context.clone(), conn, session.clone(), lease, listed, None);
    context.transport.spawn(driver.run());

    // A server that takes no lanes gives no token.
    if theirs.token != NO_TOKEN {
        let dialler = LaneDialler::new(context, &session, address, carrier, theirs.token);
        // Lanes that nobody asked for must not use up the ports that a firewall leaves open. Over
        // TCP, the search could not tell a shared link's queue from the kernel's own.
        let may_search = theirs.has(Hello::AUTOMATIC_LANES)
            && carrier == Carrier::Udp
            && context.transport.settings.ports.is_none();
        match context.config.lanes {
            Some(count) => dialler.keep(count),
            None if may_search => context.transport.spawn(lane_search::run(dialler)),
            None => {}
        }
    }
    Ok(session)
}

/// A TLS 1.3 client is done before the server has checked its certificate, so only the server's
/// hello shows that it was accepted.
async fn greet_server(
    context: &EndpointContext,
    conn: &mut Connection,
    lease: &Lease,
) -> Result<(Identity, Hello, Option<Shared>)> {
    let identity = hello::authenticate(context, conn).await?;
    conn.admit(Purpose::Primary, 0, MAX_STRIPES)?;
    let invited = same_host::invite(context, conn);
    let mut ours = hello::ours(context, NO_TOKEN, Some(lease));
    if let Some(invited) = &invited {
        ours.capabilities |= Hello::SAME_HOST;
        ours.invitation = Some(invited.invitation());
    }
    hello::send(conn, ours)?;
    let theirs = hello::receive(conn).await?;
    hello::share_peer_buffer(conn, &theirs, context.config.lanes.unwrap_or(1));
    let shared = invited.and_then(|invited| invited.answer(conn, &theirs));
    Ok((identity, theirs, shared))
}
