//! Setting up shared memory in a handshake. If any step fails, the network is used.

use std::{io, sync::Arc};

use crate::{
    pipe::{context::EndpointContext, driver::run_same_host, session::Session},
    transport::{
        Connection,
        same_host::{self, Door, Link, Slots},
    },
    wire::{Hello, Invitation},
};

/// A client's wait for its server's memory.
pub(super) struct Invited(Door);

/// Memory that the peer has too.
pub(super) struct Shared((Link, Slots));

/// A client's first step, if the server is on this host.
pub(super) fn invite(context: &EndpointContext, conn: &Connection) -> Option<Invited> {
    or_log(conn, Door::open(local_port(context, conn)?)).map(Invited)
}

/// A server's step, if the client has invited it and nothing stands between them. A relay on this
/// host is there for a reason, and is not bypassed.
pub(super) fn visit(
    context: &EndpointContext,
    conn: &Connection,
    theirs: &Hello,
) -> Option<Shared> {
    let invitation = theirs.invitation.filter(|it| it.port == conn.remote_addr().port())?;
    local_port(context, conn)?;
    or_log(conn, same_host::visit(&invitation)).map(Shared)
}

impl Invited {
    pub(super) fn invitation(&self) -> Invitation {
        self.0.invitation()
    }

    /// A client's last step, given the server's hello.
    pub(super) fn answer(self, conn: &Connection, theirs: &Hello) -> Option<Shared> {
        let declined = "the server has it turned off, or says why not in its own log";
        let answered = if theirs.has(Hello::SAME_HOST) {
            self.0.answer()
        } else {
            Err(io::Error::other(declined))
        };
        or_log(conn, answered).map(Shared)
    }
}

impl Shared {
    /// Leaves a task to move the stripes of `session`.
    pub(super) fn start(self, context: &EndpointContext, session: &Arc<Session>) {
        context.transport.spawn(run_same_host(context, session.clone(), self.0));
    }
}

fn local_port(context: &EndpointContext, conn: &Connection) -> Option<u16> {
    context.config.shared_memory.then(|| conn.port_if_local())?
}

fn or_log<T>(conn: &Connection, result: io::Result<T>) -> Option<T> {
    let peer = conn.remote_addr();
    result.inspect_err(|error| tracing::debug!(%peer, %error, "cannot share memory")).ok()
}
