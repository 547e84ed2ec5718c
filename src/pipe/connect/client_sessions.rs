//! An endpoint's one session with each server, which all pipes to that server share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, Weak},
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::dial::dial;
use crate::{
    Address, Error, ErrorKind, Result,
    pipe::{context::EndpointContext, session::Session},
    sync::lock,
};

/// The latest attempt to reach each server, by the address that the caller gave.
#[derive(Clone, Default)]
pub(in crate::pipe) struct ClientSessions(Arc<Mutex<HashMap<Address, Arc<Attempt>>>>);

/// One task's dialling. It is a task so that callers whose deadlines are shorter than a handshake
/// still leave a connection for those that follow.
#[derive(Default)]
struct Attempt {
    /// The last failure other than silence.
    setback: Mutex<Option<Error>>,
    /// Unset if the task gave up at the connect timeout.
    outcome: OnceLock<Result<Weak<Session>>>,
    /// Cancelled when the task has ended.
    ended: CancellationToken,
}

impl ClientSessions {
    /// The session with `address`, made now if there is none.
    pub(super) async fn session(
        &self,
        context: &Arc<EndpointContext>,
        address: &Address,
    ) -> Result<Arc<Session>> {
        if let Some(session) = self.live(address) {
            return Ok(session);
        }
        // Boxed, so that the usual case has a small future.
        let wait = Box::pin(self.clone().wait_for_session(context.clone(), address.clone()));
        context.run(wait).await.map_err(|error| error.with_peer(address))
    }

    /// The session with `address`, if there is one.
    pub(in crate::pipe) fn live(&self, address: &Address) -> Option<Arc<Session>> {
        lock(&self.0).get(address)?.session()
    }

    /// Why there is no session with `address` yet, if that is known to be more than silence.
    pub(in crate::pipe) fn setback(&self, address: &Address) -> Option<Error> {
        let attempt = lock(&self.0).get(address)?.clone();
        lock(&attempt.setback).clone()
    }

    async fn wait_for_session(
        self,
        context: Arc<EndpointContext>,
        address: Address,
    ) -> Result<Arc<Session>> {
        if address.port() == 0 {
            return Err(Error::invalid(
                "port 0 is only for listening; use the port that the server printed",
            ));
        }
        // An attempt that began before this call gives up before its deadline. Another follows.
        let wait = async {
            loop {
                let attempt = self.join_attempt(&context, &address);
                attempt.ended.cancelled().await;
                if let Some(Err(error)) = attempt.outcome.get() {
                    return Err(error.clone());
                }
                if let Some(session) = attempt.session() {
                    return Ok(session);
                }
                tokio::task::yield_now().await;
            }
        };
        let limit = context.config.connect_timeout;
        timeout(limit, wait).await.unwrap_or_else(|_| {
            let error = Error::unreachable(&address, self.setback(&address));
            Err(error.context(format!("cannot connect within {limit:?}")))
        })
    }

    /// The attempt that is under way or has succeeded, or else a new one.
    fn join_attempt(&self, context: &Arc<EndpointContext>, address: &Address) -> Arc<Attempt> {
        let mut attempts = lock(&self.0);
        let earlier = attempts.get(address).cloned();
        if let Some(attempt) = earlier.as_ref().filter(|attempt| attempt.is_of_use()) {
            return attempt.clone();
        }
        // The cause of the earlier failure stands until this attempt learns better.
        let setback = earlier.and_then(|earlier| lock(&earlier.setback).clone());
        let attempt = Arc::new(Attempt { setback: Mutex::new(setback), ..Attempt::default() });
        attempts.retain(|_, attempt| attempt.is_of_use());
        attempts.insert(address.clone(), attempt.clone());
        drop(attempts);
        context.transport.spawn(attempt.clone().run(context.clone(), address.clone()));
        attempt
    }
}

impl Attempt {
    async fn run(self: Arc<Self>, context: Arc<EndpointContext>, address: Address) {
        let _ended = self.ended.clone().drop_guard();
        let on_setback = |error| *lock(&self.setback) = Some(error);
        let dialling =
            timeout(context.config.connect_timeout, dial(&context, &address, on_setback));
        if let Some(Ok(result)) = context.stopping.run_until_cancelled(dialling).await {
            *lock(&self.setback) = None;
            let _ = self.outcome.set(result.map(|session| Arc::downgrade(&session)));
        }
    }

    /// The session that it made, while pipes can be opened on that.
    fn session(&self) -> Option<Arc<Session>> {
        let session = self.outcome.get()?.as_ref().ok()?.upgrade()?;
        session.is_open().then_some(session)
    }

    /// Whether it is under way, or its session is open.
    fn is_of_use(&self) -> bool {
        !self.ended.is_cancelled() || self.session().is_some()
    }
}

impl Error {
    /// Says that `address` was not reached: because of `cause`, or else because of silence.
    pub(crate) fn unreachable(address: &Address, cause: Option<Error>) -> Self {
        match cause {
            Some(cause) => cause.with_kind(ErrorKind::Unreachable),
            None => {
                let port = address.port();
                let text = format!(
                    "no answer; check that the server is running, and that UDP port {port} is open \
                     to it; if UDP is blocked, have the server accept TCP (--tcp)"
                );
                Self::new(ErrorKind::Unreachable, text)
            }
        }
    }
}
