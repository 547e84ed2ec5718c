//! An endpoint's one session with each server, which all pipes to that server share.

use std::{
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use rustc_hash::FxHashMap;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::dial::dial;
use crate::{
    Address, Error, ErrorKind, Result,
    pipe::{context::EndpointContext, session::Session},
    sync::lock,
    tls::LOG_TARGET,
};

/// The pause after a connection with new credentials has failed, while the old one still serves.
const RENEWAL_PAUSE: Duration = Duration::from_secs(2);

/// The latest attempt to reach each server, by the address that the caller gave.
#[derive(Clone, Default)]
pub(in crate::pipe) struct ClientSessions(Arc<Mutex<FxHashMap<Address, Arc<Attempt>>>>);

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
    hurry: Notify,
}

impl ClientSessions {
    /// The session with `address`, made now if there is none.
    pub(in crate::pipe) async fn session(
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

    /// Has the dialling of `address`, if that is under way, try once more at once.
    #[cfg(feature = "rpc")]
    pub(in crate::pipe) fn hurry(&self, address: &Address) {
        let attempt = lock(&self.0).get(address).cloned();
        attempt.inspect(|attempt| attempt.hurry.notify_one());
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
        context.transport.spawn(self.clone().keep(
            context.clone(),
            address.clone(),
            attempt.clone(),
        ));
        attempt
    }

    /// Runs `attempt`, and then makes a new session whenever either end's credentials have changed.
    /// The other may stop trusting the old ones.
    async fn keep(self, context: Arc<EndpointContext>, address: Address, attempt: Arc<Attempt>) {
        // Boxed, so that the task is small while it waits.
        let mut current = Box::pin(attempt.run(&context, &address)).await;
        while let Some(old) = current {
            let renewal = async {
                old.outdated.cancelled().await;
                Box::pin(self.renew(&context, &address, &old)).await
            };
            current = old.while_open(old.until_retired(renewal)).await.flatten();
            old.retire();
        }
    }

    /// Makes a session, and then puts it in the place of `old`, so that no pipe has to wait.
    async fn renew(
        &self,
        context: &Arc<EndpointContext>,
        address: &Address,
        old: &Arc<Session>,
    ) -> Arc<Session> {
        loop {
            let attempt = Arc::<Attempt>::default();
            if let Some(new) = attempt.run(context, address).await {
                let mut attempts = lock(&self.0);
                let is_old =
                    |it: &Arc<Attempt>| it.session().is_some_and(|it| Arc::ptr_eq(&it, old));
                match attempts.get_mut(address).filter(|known| is_old(known)) {
                    Some(known) => *known = attempt,
                    None => new.retire(),
                }
                return new;
            }
            if let Some(Err(error)) = attempt.outcome.get() {
                tracing::warn!(target: LOG_TARGET, %address, %error, "cannot connect with the new credentials");
            }
            sleep(RENEWAL_PAUSE).await;
        }
    }
}

impl Attempt {
    async fn run(&self, context: &Arc<EndpointContext>, address: &Address) -> Option<Arc<Session>> {
        let _ended = self.ended.clone().drop_guard();
        let on_setback = |error| *lock(&self.setback) = Some(error);
        let dialling = dial(context, address, &self.hurry, on_setback);
        let dialling = timeout(context.config.connect_timeout, dialling);
        let result = context.stopping.run_until_cancelled(dialling).await?.ok()?;
        *lock(&self.setback) = None;
        let _ = self.outcome.set(result.as_ref().map(Arc::downgrade).map_err(Error::clone));
        result.ok()
    }

    /// The session that it made, while pipes can be opened on that.
    fn session(&self) -> Option<Arc<Session>> {
        let session = self.outcome.get()?.as_ref().ok()?.upgrade()?;
        (session.is_open() && !session.is_retired()).then_some(session)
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
