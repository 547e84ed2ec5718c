//! A Rust future that Python threads poll.
//!
//! It runs only inside the calls of whoever waits for it. So a timeout, a Ctrl-C or a cancelled task
//! just drops it, and the library's promises of cancel safety hold in Python as they are.

use std::{
    sync::{Arc, Condvar, Mutex},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use pyo3::{IntoPyObjectExt, prelude::*, sync::PyOnceLock};
use tensorduct::{Error, ErrorKind};

use crate::{
    arguments::Seconds,
    bell::Bell,
    error::{Failure, closed},
    exit,
    handle::Handle,
    lock,
    mailbox::free_discarded,
    network::Network,
};

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// What a future may give.
pub trait Output: for<'py> IntoPyObject<'py> + Send + 'static {}

impl<T: for<'py> IntoPyObject<'py> + Send + 'static> Output for T {}

/// A result that has yet to be made into a Python object.
type Unconverted = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen)]
pub struct Future {
    task: Handle<Task>,
    value: PyOnceLock<PyResult<Py<PyAny>>>,
}

struct Task {
    state: Mutex<State>,
    signal: Arc<Signal>,
}

enum State {
    Running(BoxFuture<'static, Result<Unconverted, Failure>>),
    /// `None` once the result has been converted.
    Succeeded(Option<Unconverted>),
    Failed(Failure),
}

/// The future's waker. It wakes every thread that waits, and rings the bell if there is one.
#[derive(Default)]
struct Signal {
    wakes: Mutex<Wakes>,
    changed: Condvar,
}

#[derive(Default)]
struct Wakes {
    count: u64,
    bell: Option<(Bell, u64)>,
}

impl Future {
    pub fn new<R: Output>(
        network: &Network,
        work: impl std::future::Future<Output = Result<R, Failure>> + Send + 'static,
    ) -> Self {
        let work = work.map_ok(|value| -> Unconverted { Box::new(|py| value.into_py_any(py)) });
        let task = Task { state: Mutex::new(State::Running(work.boxed())), signal: Arc::default() };
        Self { task: Handle::new(task, network.clone()), value: PyOnceLock::new() }
    }

    /// Polls it once, so that its work begins in the order of the calls.
    pub fn started(self, py: Python<'_>) -> PyResult<Self> {
        let (task, network) = self.task.get()?;
        py.detach(|| task.poll(network));
        Ok(self)
    }
}

impl<T> Handle<T> {
    /// A future of `work` on a clone of the value.
    pub fn run<F, R>(&self, work: impl FnOnce(T) -> F) -> PyResult<Future>
    where
        T: Clone,
        F: std::future::Future<Output = Result<R, Failure>> + Send + 'static,
        R: Output,
    {
        let (value, network) = self.get()?;
        Ok(Future::new(network, work(value.clone())))
    }
}

#[pymethods]
impl Future {
    /// Waits for up to `timeout`, and says whether it is done. If not, it goes on.
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<bool> {
        let deadline = timeout.map(|Seconds(timeout)| Instant::now() + timeout);
        loop {
            // A signal's handler may have forked.
            let (task, network) = self.task.get()?;
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let patience = left.map_or(SIGNAL_CHECK, |left| left.min(SIGNAL_CHECK));
            let is_done = py.detach(|| task.poll_or_sleep(network, patience));
            free_discarded(py);
            exit::check()?;
            if is_done || patience.is_zero() {
                return Ok(is_done);
            }
            // Before the next poll, which may take a message that the exception would then lose.
            py.check_signals()?;
        }
    }

    /// Waits for up to `timeout`, and returns the result. If that takes longer, it goes on.
    /// `awaited` says in the error what had yet to happen.
    #[pyo3(signature = (timeout, awaited = None))]
    fn result(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
        awaited: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        if !self.wait(py, timeout)? {
            let Seconds(timeout) = timeout.expect("a wait without one ends only when it is done");
            let awaited = awaited.map_or(String::new(), |awaited| format!(" for {awaited}"));
            let text = format!("the wait{awaited} reached its timeout of {timeout:?}");
            return Err(Failure::from(Error::new(ErrorKind::TimedOut, text)).into());
        }
        let state = &self.task.value()?.state;
        let failure = match &*lock(state) {
            State::Failed(failure) => Some(failure.clone()),
            _ => None,
        };
        if let Some(failure) = failure {
            return Err(failure.into());
        }
        let value = self.value.get_or_init(py, || {
            let unconverted = match &mut *lock(state) {
                State::Succeeded(unconverted) => unconverted.take(),
                _ => None,
            };
            unconverted.expect("a result is converted once")(py)
        });
        value.as_ref().map(|value| value.clone_ref(py)).map_err(|error| error.clone_ref(py))
    }

    /// As `result`, but if the wait ends early then so does the future.
    #[pyo3(signature = (timeout, awaited = None))]
    fn run(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
        awaited: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        self.result(py, timeout, awaited).inspect_err(|_| self.cancel(py))
    }

    /// Drops the work, unless it is done.
    fn cancel(&self, py: Python<'_>) {
        let Ok((task, network)) = self.task.get() else { return };
        py.detach(|| {
            let _entered = network.runtime().enter();
            let mut state = lock(&task.state);
            if matches!(*state, State::Running(_)) {
                *state = State::Failed(closed("the operation was cancelled"));
                task.signal.wake_by_ref();
            }
        });
        free_discarded(py);
    }

    /// Has `bell` rung with `key` whenever this is worth polling again.
    fn notify(&self, bell: &Bell, key: u64) -> PyResult<()> {
        lock(&self.task.value()?.signal.wakes).bell = Some((bell.clone(), key));
        Ok(())
    }
}

impl Task {
    /// Returns whether it is done.
    fn poll(&self, network: &Network) -> bool {
        let _entered = network.runtime().enter();
        let mut state = lock(&self.state);
        let State::Running(work) = &mut *state else { return true };
        let waker = Waker::from(self.signal.clone());
        *state = match work.poll_unpin(&mut Context::from_waker(&waker)) {
            Poll::Pending => return false,
            Poll::Ready(Ok(unconverted)) => State::Succeeded(Some(unconverted)),
            Poll::Ready(Err(failure)) => State::Failed(failure),
        };
        // Others may be waiting for it too.
        waker.wake();
        true
    }

    /// Returns whether it is done. If not, it first sleeps until that may have changed.
    fn poll_or_sleep(&self, network: &Network, patience: Duration) -> bool {
        let seen = lock(&self.signal.wakes).count;
        if self.poll(network) {
            return true;
        }
        let wakes = lock(&self.signal.wakes);
        drop(self.signal.changed.wait_timeout_while(wakes, patience, |wakes| wakes.count == seen));
        false
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut wakes = lock(&self.wakes);
        wakes.count += 1;
        if let Some((bell, key)) = &wakes.bell {
            bell.ring(*key);
        }
        drop(wakes);
        self.changed.notify_all();
    }
}
