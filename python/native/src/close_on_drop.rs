//! Values whose close the exit waits for, even if the program has dropped them.
//!
//! The library would close them in the background too. But the exit would then shut their endpoint
//! down under them, and what they had queued would be lost.

use std::{
    ops::Deref,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
};

use futures::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;

use crate::{lock, mailbox::mailbox, network::Network};

#[derive(Clone)]
pub struct CloseOnDrop<T> {
    value: T,
    closer: Arc<Closer>,
}

struct Closer {
    close: Mutex<Option<BoxFuture<'static, ()>>>,
    runtime: Handle,
}

impl<T: Clone> CloseOnDrop<T> {
    /// The future that `close` makes is run on `network` once the last clone has been dropped.
    pub fn new<F>(value: T, network: &Network, close: impl FnOnce(T) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let close = Mutex::new(Some(close(value.clone()).boxed()));
        Self { value, closer: Arc::new(Closer { close, runtime: network.runtime().clone() }) }
    }

    /// A clone that holds `value` instead.
    pub fn with(&self, value: T) -> Self {
        Self { value, closer: self.closer.clone() }
    }
}

impl<T> Deref for CloseOnDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let Some(close) = lock(&self.close).take() else { return };
        let mailbox = mailbox();
        mailbox.closing.fetch_add(1, SeqCst);
        self.runtime.spawn(close.map(move |()| mailbox.closing.fetch_sub(1, SeqCst)));
    }
}
