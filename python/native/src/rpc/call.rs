//! One call while Python handles it.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use pyo3::prelude::*;
use tensorduct::rpc::{Context, Inputs, Outputs};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio_util::sync::CancellationToken;

use super::{Pairs, Value, pairs};
use crate::{
    closable::Closable,
    cluster::{PeerFields, peer_fields},
    error::{Failure, OrRaise, invalid},
    future::Future,
    handle::Handle,
    lock,
    network::Network,
};

/// A call on its way to Python.
pub(super) struct Queued {
    method: usize,
    context: Context<()>,
    request: Mutex<Option<Value>>,
    /// `None` once the call is answered.
    open: Mutex<Option<Open>>,
    /// Cancelled once nobody waits for the answer.
    over: CancellationToken,
}

struct Open {
    answer: oneshot::Sender<Result<Value, Value>>,
    streams: Option<Streams>,
    _slot: Arc<OwnedSemaphorePermit>,
}

#[derive(Clone)]
pub(super) struct Streams {
    inputs: Closable<Inputs<Value>>,
    outputs: Arc<Outputs<Value>>,
}

impl Streams {
    pub(super) fn new(inputs: Inputs<Value>, outputs: Outputs<Value>) -> Self {
        Self { inputs: Closable::new("stream", inputs), outputs: Arc::new(outputs) }
    }
}

impl Queued {
    /// The call, and a future of its answer.
    pub(super) fn new(
        method: usize,
        context: Context<()>,
        request: Value,
        streams: Option<Streams>,
        slot: Arc<OwnedSemaphorePermit>,
    ) -> (Self, impl std::future::Future<Output = Result<Value, Value>>) {
        let (answer, answered) = oneshot::channel();
        let over = CancellationToken::new();
        let waiting = over.clone().drop_guard();
        let open = Mutex::new(Some(Open { answer, streams, _slot: slot }));
        let answer = async move {
            let _waiting = waiting;
            answered.await.unwrap_or_else(|_| {
                // The form in which the library's own errors travel.
                let text = |text: &str| Value::Text(text.to_owned());
                let why = text("the server stopped before the handler had returned");
                Err(Value::List(vec![text("Aborted"), why, Value::None]))
            })
        };
        (Self { method, context, request: Mutex::new(Some(request)), open, over }, answer)
    }
}

#[pyclass(frozen)]
pub struct Call(Handle<Queued>);

impl Call {
    pub(super) fn new(queued: Queued, network: Network) -> Self {
        Self(Handle::new(queued, network))
    }

    pub(super) fn context(&self) -> Result<&Context<()>, Failure> {
        Ok(&self.0.value()?.context)
    }

    fn streams(&self) -> Result<Streams, Failure> {
        let streams = lock(&self.0.value()?.open).as_ref().and_then(|open| open.streams.clone());
        streams.ok_or_else(|| invalid("the call's handler has returned"))
    }
}

#[pymethods]
impl Call {
    /// The method's place in the server's list.
    #[getter]
    fn method(&self) -> PyResult<usize> {
        Ok(self.0.value()?.method)
    }

    #[getter]
    fn peer(&self) -> PyResult<PeerFields> {
        Ok(peer_fields(self.context()?.peer()))
    }

    #[getter]
    fn headers(&self) -> PyResult<Pairs> {
        Ok(pairs(self.context()?.headers()))
    }

    fn set_reply_header(&self, name: &str, value: &str) -> PyResult<()> {
        self.context()?.set_reply_header(name, value).or_raise()
    }

    #[getter]
    fn time_left(&self) -> PyResult<Option<f64>> {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        Ok(self.context()?.deadline().map(|deadline| left(deadline).as_secs_f64()))
    }

    #[getter]
    fn is_over(&self) -> PyResult<bool> {
        Ok(self.0.value()?.over.is_cancelled())
    }

    fn over(&self) -> PyResult<Future> {
        let (call, network) = self.0.get()?;
        let over = call.over.clone();
        Ok(Future::new(network, async move {
            over.cancelled().await;
            Ok(())
        }))
    }

    fn take_request(&self) -> PyResult<Option<Value>> {
        Ok(lock(&self.0.value()?.request).take())
    }

    /// Its result is a tuple of the next input, or `None` at the end.
    fn recv(&self) -> PyResult<Future> {
        let next = self.streams()?.inputs.alone(|mut inputs| async move {
            inputs.recv().await.map(|input| input.map(|input| (input,)))
        });
        Ok(Future::new(self.0.get()?.1, next))
    }

    fn send(&self, output: &Bound<'_, PyAny>) -> PyResult<Future> {
        let output = Value::from_python(output)?;
        let outputs = self.streams()?.outputs;
        Ok(Future::new(self.0.get()?.1, async move { Ok(outputs.send(output).await?) }))
    }

    /// Ends the call with a reply if `ok`, and otherwise with an error.
    fn answer(&self, ok: bool, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let value = Value::from_python(value)?;
        let (call, network) = self.0.get()?;
        let _entered = network.runtime().enter();
        if let Some(open) = lock(&call.open).take() {
            let _ = open.answer.send(if ok { Ok(value) } else { Err(value) });
        }
        Ok(())
    }
}
