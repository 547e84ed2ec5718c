//! A client's side of the handshake, and the tasks that keep its lanes.

use std::{sync::Arc, time::Duration};

use super::hello::{self, NO_TOKEN, Token};
use crate::{
    Address, Error, ErrorKind, Identity, Result,
    pipe::{
        context::{EndpointContext, Lease},
        driver::{MAX_STRIPES, PrimaryDriver, run_lane},
        session::{Peer, Session},
    },
    retry::Retry,
    transport::Connection,
    wire::Hello,
};

/// The first and the longest pause before a lane tries again.
const LANE_RETRY: Retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));

/// What a connection is for.
#[derive(Clone, Copy)]
enum Role<'a> {
    Primary(&'a Lease),
    /// With the identity that the server must have, and the session's token.
    Lane(&'a Identity, Token),
}

/// Finishes a connection that the server has answered, and leaves tasks to run it and its lanes.
pub(super) async fn start_session(
    context: &Arc<EndpointContext>,
    mut conn: Connection,
    address: &Address,
) -> Result<Arc<Session>> {
    let lease = context.budget.lease();
    let (identity, theirs) = match greet_server(context, &mut conn, Role::Primary(&lease)).await {
        Ok(greeted) => greeted,
        Err(error) => {
            context.transport.spawn(hello::refuse(context.clone(), conn, error.clone()));
            return Err(error);
        }
    };
    let peer = Peer::dialled(identity, conn.remote_addr(), address);
    let session = hello::session(&conn, peer, &lease, &theirs);
    let driver = PrimaryDriver::new(context.clone(), conn, session.clone(), lease, None);
    context.transport.spawn(driver.run());

    // A server that takes no lanes gives no token.
    if context.config.lanes > 1 && theirs.token != NO_TOKEN {
        session.with(|state| state.table.connection.expect_lanes());
        for _ in 1..context.config.lanes {
            let lane = keep_lane(context.clone(), session.clone(), address.clone(), theirs.token);
            context.transport.spawn(lane);
        }
    }
    Ok(session)
}

/// Joins one lane to `session`, again whenever it fails, for as long as the session lasts.
async fn keep_lane(
    context: Arc<EndpointContext>,
    session: Arc<Session>,
    address: Address,
    token: Token,
) {
    let join = async || {
        let mut conn =
            Connection::dial(&context.transport, session.peer.addr(), address.server_name())?;
        greet_server(&context, &mut conn, Role::Lane(session.peer.identity(), token)).await?;
        Ok::<_, Error>(conn)
    };
    let mut retry = LANE_RETRY;
    while let Some(joined) = session.while_open(join()).await {
        match joined {
            Ok(conn) => {
                let id = session.with(|state| state.add_lane());
                let id = id.expect("the setting is within the limit");
                run_lane(context.clone(), session.clone(), id, conn).await;
                retry = LANE_RETRY;
            }
            Err(error) => tracing::info!(%address, %error, "a lane cannot join"),
        }
        session.while_open(retry.pause()).await;
    }
}

/// A TLS 1.3 client is done before the server has checked its certificate, so only the server's
/// hello shows that it was accepted.
async fn greet_server(
    context: &EndpointContext,
    conn: &mut Connection,
    role: Role<'_>,
) -> Result<(Identity, Hello)> {
    hello::within_limit(context, async {
        let identity = hello::authenticate(context, conn).await?;
        if matches!(role, Role::Lane(expected, _) if *expected != identity) {
            return Err(Error::new(ErrorKind::Refused, "the lane has reached another server"));
        }
        conn.admit(0, MAX_STRIPES)?;
        match role {
            Role::Primary(lease) => hello::send(context, conn, NO_TOKEN, Some(lease))?,
            Role::Lane(_, token) => hello::send(context, conn, token, None)?,
        }
        let theirs = hello::receive(conn).await?;
        // All lanes fill the server's one socket.
        conn.set_peer_buffer(theirs.socket_buffer / context.config.lanes as u32);
        Ok((identity, theirs))
    })
    .await
}
