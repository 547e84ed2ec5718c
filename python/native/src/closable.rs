//! Values that several Python threads use, and that any of them may close.

use std::sync::{Arc, Mutex};

use futures::{
    FutureExt, TryFutureExt,
    future::{self, BoxFuture},
};
use tokio::sync::{
    Notify, OwnedRwLockMappedWriteGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock,
};
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Failure, closed},
    lock,
};

/// A value that calls take turns at, until one takes it away to close it. That ends the others.
pub struct Closable<T>(Arc<Inner<T>>);

struct Inner<T> {
    value: Arc<RwLock<Option<T>>>,
    closing: CancellationToken,
    /// The work of `close`, for every call of it.
    ending: Mutex<Option<Ending>>,
    discarded: CancellationToken,
    /// Tells the waits that give way to do so.
    wanted: Notify,
    /// What errors call it.
    noun: &'static str,
}

type Ending = future::Shared<BoxFuture<'static, Result<(), Failure>>>;

pub type Shared<T> = OwnedRwLockReadGuard<Option<T>, T>;
pub type Exclusive<T> = OwnedRwLockMappedWriteGuard<Option<T>, T>;

impl<T> Closable<T> {
    pub fn new(noun: &'static str, value: T) -> Self {
        Self(Arc::new(Inner {
            value: Arc::new(RwLock::new(Some(value))),
            closing: CancellationToken::new(),
            ending: Mutex::default(),
            discarded: CancellationToken::new(),
            wanted: Notify::new(),
            noun,
        }))
    }

    /// Does `work` beside other shared work.
    pub async fn shared<F, R, E>(self, work: impl FnOnce(Shared<T>) -> F) -> Result<R, Failure>
    where
        F: Future<Output = Result<R, E>>,
        Failure: From<E>,
    {
        let work = async {
            let guard = self.0.value.clone().read_owned().await;
            let value = OwnedRwLockReadGuard::try_map(guard, Option::as_ref);
            Ok(work(value.map_err(|_| self.error())?).await?)
        };
        self.unless_closed(work).await
    }

    /// Does `work` alone.
    pub async fn alone<F, R, E>(self, work: impl FnOnce(Exclusive<T>) -> F) -> Result<R, Failure>
    where
        F: Future<Output = Result<R, E>>,
        Failure: From<E>,
    {
        let work = async {
            let guard = self.0.value.clone().write_owned().await;
            let value = OwnedRwLockWriteGuard::try_map(guard, Option::as_mut);
            Ok(work(value.map_err(|_| self.error())?).await?)
        };
        self.unless_closed(work).await
    }

    /// Does `wait`, which is cancel safe. It starts again behind any work that goes `ahead`.
    pub async fn giving_way<F: Future>(self, wait: impl Fn(Self) -> F) -> F::Output {
        loop {
            let wanted = self.0.wanted.notified();
            tokio::select! {
                biased;
                result = wait(self.clone()) => return result,
                () = wanted => {}
            }
        }
    }

    /// Does `work` alone, and before the waits that give way.
    pub async fn ahead<F, R, E>(self, work: impl FnOnce(Exclusive<T>) -> F) -> Result<R, Failure>
    where
        F: Future<Output = Result<R, E>>,
        Failure: From<E>,
    {
        // The work has its place in the line before they are told.
        future::join(self.clone().alone(work), async { self.0.wanted.notify_waiters() }).await.0
    }

    /// Ends the calls that wait, and closes the value. If a caller stops waiting, the next one goes
    /// on from there, so each gets the real outcome.
    pub async fn close<F>(self, close: impl FnOnce(T) -> F) -> Result<(), Failure>
    where
        F: Future<Output = tensorduct::Result<()>> + Send + 'static,
    {
        self.0.closing.cancel();
        let mut value = self.0.value.write().await;
        if let Some(value) = value.take() {
            *lock(&self.0.ending) = Some(close(value).err_into().boxed().shared());
        }
        drop(value);
        let Some(ending) = lock(&self.0.ending).clone() else { return Ok(()) };
        self.0.discarded.run_until_cancelled(ending).await.unwrap_or_else(|| Err(self.error()))
    }

    /// Ends the calls that wait, and gives the value to the first caller.
    pub async fn take(&self) -> Option<T> {
        self.0.closing.cancel();
        self.0.discarded.cancel();
        let mut value = self.0.value.write().await;
        lock(&self.0.ending).take();
        value.take()
    }

    /// Ends the calls that wait, and drops the value.
    pub async fn discard(self) -> Result<(), Failure> {
        drop(self.take().await);
        Ok(())
    }

    async fn unless_closed<R>(
        &self,
        work: impl Future<Output = Result<R, Failure>>,
    ) -> Result<R, Failure> {
        self.0.closing.run_until_cancelled(work).await.unwrap_or_else(|| Err(self.error()))
    }

    fn error(&self) -> Failure {
        closed(format!("this {} is closed", self.0.noun))
    }
}

impl<T> Clone for Closable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
