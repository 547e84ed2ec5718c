//! Takes a listening port's clients that come over TCP.
//!
//! From the moment that it is accepted, a TCP connection counts as one of the port's handshakes. So
//! the limits on strangers hold for UDP and TCP together.

use std::{
    future::poll_fn,
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{Arrival, Inbox, Port, Registration, Role, routes::long_header_id};
use crate::{
    allowance::most_files,
    sync::lock,
    transport::{socket::Socket, tcp},
};

/// How long a client may take to send its first packet.
const PATIENCE: Duration = Duration::from_secs(10);

/// Strangers at one port may hold one in so many of the files that the process may open.
const FILES_PER_HANDSHAKE: u64 = 8;

/// How long to wait after the system has failed to give a connection.
const PAUSE: Duration = Duration::from_millis(10);

/// Holds the port only while it works, so that dropping the port frees its address at once.
pub(super) async fn accept(port: Weak<Port>, built: oneshot::Receiver<()>) {
    let _ = built.await;
    loop {
        let accepted = poll_fn(|cx| {
            let Some(port) = port.upgrade() else { return Poll::Pending };
            let Role::Listening { tcp: Some(listener), .. } = &port.role else {
                return Poll::Pending;
            };
            listener.poll_accept(cx).map(|accepted| {
                let socket = accepted.and_then(|(stream, peer)| tcp::Socket::greet(stream, peer));
                socket.map(|socket| port.start_tcp(socket)).inspect_err(|error| {
                    // Strangers may be holding the last file descriptors.
                    if rustix::io::Errno::from_io_error(error) == Some(rustix::io::Errno::MFILE) {
                        port.evict_oldest_over_tcp();
                    }
                })
            })
        });
        if let Err(error) = accepted.await {
            tracing::debug!(%error, "cannot accept a TCP connection");
            sleep(PAUSE).await;
        }
        // An evicted connection's task closes its socket.
        tokio::task::yield_now().await;
    }
}

impl Port {
    fn start_tcp(self: &Arc<Self>, socket: tcp::Socket) {
        let Role::Listening { routes, screen, .. } = &self.role else { return };
        let Some(closed) = lock(screen).acceptor.as_ref().map(|_| self.closed.clone()) else {
            return;
        };
        let most = most_files().unwrap_or(u64::MAX) / FILES_PER_HANDSHAKE;
        if lock(routes).handshakes_over_tcp() as u64 >= most {
            self.evict_oldest_over_tcp();
        }
        let inbox = Arc::<Inbox>::default();
        let (number, evicted) = lock(routes).add(None, inbox.clone());
        if let Some(evicted) = evicted {
            evicted.evict();
        }
        let registration = Registration::over_tcp(self.clone(), inbox, number, Socket::Tcp(socket));
        self.transport.spawn(async move {
            let arrival = closed.run_until_cancelled(timeout(PATIENCE, first_packet(registration)));
            if let Some(Ok(Some(arrival))) = arrival.await {
                arrival.registration.port.clone().screen_tcp(arrival);
            }
        });
    }

    /// TCP has proved the client's address, and a full port refuses it after its handshake.
    fn screen_tcp(&self, arrival: Arrival) {
        let Role::Listening { screen, .. } = &self.role else { return };
        let Some(id) = long_header_id(&arrival.first.bytes) else { return };
        let screen = lock(screen);
        let acceptor =
            screen.acceptor.clone().filter(|_| !screen.lanes_only || self.may_be_lane(id));
        drop(screen);
        if let Some(acceptor) = acceptor {
            acceptor(arrival);
        }
    }

    fn evict_oldest_over_tcp(&self) {
        let Role::Listening { routes, .. } = &self.role else { return };
        let evicted = lock(routes).evict_oldest(true);
        if let Some(evicted) = evicted {
            evicted.evict();
        }
    }
}

/// `None` if the connection ends or is evicted first.
async fn first_packet(mut registration: Registration) -> Option<Arrival> {
    let (first, time) = poll_fn(|cx| registration.poll_first(cx)).await?;
    Some(Arrival { registration, first, time })
}
