//! Reaching a server: finding its addresses, trying them with backoff, and sharing the result.

use std::{
    collections::HashMap,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::client;
use crate::{
    Address, Error, ErrorKind, Result,
    pipe::{
        context::{EndpointContext, shut_down},
        session::Session,
    },
    sync::lock,
    transport::{Connection, Port},
};

/// The head start of each of a name's addresses over the next (RFC 8305, section 5).
const STAGGER: Duration = Duration::from_millis(250);

/// The longest pause between rounds.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// How long one try waits for any answer. Later tries overlap it.
const PATIENCE: Duration = Duration::from_secs(3);

/// An endpoint's session with each server, which all pipes to that server share.
#[derive(Default)]
pub(super) struct ClientSessions(Mutex<HashMap<Address, watch::Receiver<Progress>>>);

#[derive(Clone)]
enum Progress {
    /// With the last failure other than silence.
    Trying(Option<Error>),
    Connected(Weak<Session>),
    Failed(Error),
}

impl ClientSessions {
    /// The connection to `address`, made now if there is none.
    pub(super) async fn session(
        &self,
        context: &Arc<EndpointContext>,
        address: &Address,
    ) -> Result<Arc<Session>> {
        let live = lock(&self.0).get(address).and_then(|link| link.borrow().session());
        match live {
            Some(session) => Ok(session),
            // Boxed, so that the usual case has a small future.
            None => {
                Box::pin(self.connect(context, address)).await.map_err(|e| e.with_peer(address))
            }
        }
    }

    async fn connect(
        &self,
        context: &Arc<EndpointContext>,
        address: &Address,
    ) -> Result<Arc<Session>> {
        if address.port() == 0 {
            return Err(Error::invalid(
                "port 0 is only for listening; use the port that the server printed",
            ));
        }
        let limit = context.config.connect_timeout;
        let mut last = None;
        let wait = async {
            while !context.stopping.is_cancelled() {
                let mut link = self.join(context, address);
                loop {
                    let progress = link.borrow_and_update().clone();
                    match progress {
                        Progress::Failed(error) => return Err(error),
                        Progress::Trying(error) => last = error.or(last.take()),
                        Progress::Connected(_) => match progress.session() {
                            Some(session) => return Ok(session),
                            None => break,
                        },
                    }
                    if link.changed().await.is_err() {
                        // The task gave up before this caller's deadline, or its runtime ended.
                        sleep(Duration::from_millis(10)).await;
                        break;
                    }
                }
            }
            Err(shut_down())
        };
        let result = timeout(limit, wait).await;
        result.unwrap_or_else(|_| {
            let port = address.port();
            let advice =
                format!("check that the server is running and that UDP port {port} is open to it");
            let text = match last {
                None => format!("no answer within {limit:?}; {advice}"),
                Some(last) => {
                    format!("cannot connect within {limit:?}: {}; {advice}", last.message())
                }
            };
            Err(Error::new(ErrorKind::Unreachable, text))
        })
    }

    /// Connecting is a task, so that callers whose deadlines are shorter than a handshake still
    /// leave a connection for those that follow.
    fn join(&self, context: &Arc<EndpointContext>, address: &Address) -> watch::Receiver<Progress> {
        let mut links = lock(&self.0);
        links.retain(|_, link| {
            let running = link.has_changed().is_ok();
            let progress = link.borrow();
            (running && matches!(*progress, Progress::Trying(_))) || progress.session().is_some()
        });
        let start = || {
            let (progress, link) = watch::channel(Progress::Trying(None));
            let (owned, address) = (context.clone(), address.clone());
            context.transport.spawn(async move {
                let dialling =
                    timeout(owned.config.connect_timeout, dial(&owned, &address, &progress));
                if let Some(Ok(result)) = owned.stopping.run_until_cancelled(dialling).await {
                    progress.send_replace(match result {
                        Ok(session) => Progress::Connected(Arc::downgrade(&session)),
                        Err(error) => Progress::Failed(error),
                    });
                }
            });
            link
        };
        links.entry(address.clone()).or_insert_with(start).clone()
    }
}

impl Progress {
    fn session(&self) -> Option<Arc<Session>> {
        let Self::Connected(session) = self else { return None };
        session.upgrade().filter(|session| session.is_open())
    }
}

/// Tries until it succeeds, or fails in a way that trying again cannot mend.
async fn dial(
    context: &Arc<EndpointContext>,
    address: &Address,
    progress: &watch::Sender<Progress>,
) -> Result<Arc<Session>> {
    let mut candidates = pin!(candidates(context, address));
    let mut tries = FuturesUnordered::new();
    loop {
        let error = tokio::select! {
            biased;
            Some(answered) = tries.next() => {
                let Some(conn) = answered else { continue };
                tries.clear();
                match client::start_session(context, conn, address).await {
                    Ok(session) => return Ok(session),
                    Err(error) => error,
                }
            }
            Some(candidate) = candidates.next() => {
                match candidate.and_then(|to| Port::dial(&context.transport, to, address.server_name())) {
                    Ok(conn) => {
                        tries.push(first_answer(conn));
                        continue;
                    }
                    Err(error) => error,
                }
            }
        };
        use ErrorKind::{Authentication, InvalidInput, Protocol, Refused};
        if matches!(error.kind(), Authentication | Refused | Protocol | InvalidInput) {
            return Err(error);
        }
        tracing::debug!(%address, %error, "cannot connect yet");
        progress.send_replace(Progress::Trying(Some(error)));
    }
}

async fn first_answer(mut conn: Connection) -> Option<Connection> {
    timeout(PATIENCE, conn.answered()).await.ok().map(|()| conn)
}

/// Each address of the server when its turn comes, round after round, resolved anew for each.
fn candidates(
    context: &EndpointContext,
    address: &Address,
) -> impl Stream<Item = Result<SocketAddr>> {
    let pauses = std::iter::successors(Some(Duration::ZERO), |pause| {
        Some((*pause * 2).clamp(STAGGER, MAX_PAUSE))
    });
    let rounds = stream::iter(pauses).then(move |pause| async move {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        match context.config.network.resolve(address).await {
            Ok(found) => found.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    });
    rounds.flat_map(|round| stream::iter(round).enumerate()).then(|(index, candidate)| async move {
        if index > 0 {
            sleep(STAGGER).await;
        }
        candidate
    })
}
