//! Joining lanes to a client's session, and keeping a fixed number of them.

use std::{future::pending, sync::Arc, time::Duration};

use super::hello::{self, Token};
use crate::{
    Address, Carrier, Error, ErrorKind, Result,
    pipe::{
        context::EndpointContext,
        driver::{MAX_STRIPES, run_lane},
        session::Session,
    },
    retry::Retry,
    transport::{Connection, Purpose},
    wire::Hello,
};

/// The first and the longest pause before a lane tries again.
const RETRY: Retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));

/// All that it takes to join a lane to one session.
#[derive(Clone)]
pub(super) struct LaneDialler {
    pub(super) context: Arc<EndpointContext>,
    pub(super) session: Arc<Session>,
    address: Address,
    carrier: Carrier,
    token: Token,
}

impl LaneDialler {
    pub(super) fn new(
        context: &Arc<EndpointContext>,
        session: &Arc<Session>,
        address: &Address,
        carrier: Carrier,
        token: Token,
    ) -> Self {
        Self {
            context: context.clone(),
            session: session.clone(),
            address: address.clone(),
            carrier,
            token,
        }
    }

    /// Leaves tasks that keep the session at `count` connections for as long as it lasts.
    pub(super) fn keep(&self, count: usize) {
        self.session.with(|state| state.table.connection.expect_lanes(count > 1));
        for _ in 1..count {
            self.context.transport.spawn(self.clone().keep_one(count));
        }
    }

    /// A connection that the server has taken as a lane, of which there are to be `count`.
    pub(super) async fn join(&self, purpose: Purpose, count: usize) -> Result<Connection> {
        let Self { context, session, .. } = self;
        let name = self.address.server_name();
        let dial =
            Connection::dial_lane(&context.transport, self.carrier, session.peer.addr(), name);
        let mut conn = hello::within_limit(context, dial).await?;
        let greeting = async {
            let identity = hello::authenticate(context, &mut conn).await?;
            if !identity.is_same_party(session.peer.identity()) {
                return Err(Error::new(ErrorKind::Refused, "the lane has reached another server"));
            }
            conn.admit(purpose, 0, MAX_STRIPES)?;
            let mut ours = hello::ours(context, self.token, None);
            if purpose == Purpose::AutomaticLane {
                ours.capabilities |= Hello::AUTOMATIC_LANES;
            }
            hello::send(&mut conn, ours)?;
            hello::receive(&mut conn).await
        };
        let theirs = hello::within_limit(context, greeting).await?;
        hello::share_peer_buffer(&conn, &theirs, count);
        Ok(conn)
    }

    async fn keep_one(self, count: usize) {
        let Self { context, session, address, .. } = &self;
        let mut retry = RETRY;
        while let Some(joined) = session.while_open(self.join(Purpose::Lane, count)).await {
            match joined {
                Ok(conn) => {
                    let id = session.with(|state| state.add_lane());
                    let id = id.expect("the setting is within the limit");
                    run_lane(context.clone(), session.clone(), id, conn, pending()).await;
                    retry = RETRY;
                }
                Err(error) => tracing::info!(%address, %error, "a lane cannot join"),
            }
            session.while_open(retry.pause()).await;
        }
    }
}
