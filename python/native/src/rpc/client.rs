//! Making calls. A result is `(True, reply)`, or `(False, error)` if the handler returned an error.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tensorduct::{
    Error,
    rpc::{CallError, CallReceiver, CallSender, Client, Headers},
};

use super::{Call, Pairs, Request, Value, pairs};
use crate::{
    arguments::Seconds,
    closable::Closable,
    cluster::Target,
    endpoint::Endpoint,
    error::{Failure, OrRaise},
    future::Future,
    handle::Handle,
    lock,
    network::Network,
    tensor::Outputs,
};

#[pyclass(frozen)]
pub struct RpcClient(Handle<(Client, ReplyHeaders)>);

/// Those of the last reply or output. Each call has a client of its own.
type ReplyHeaders = Arc<Mutex<Headers>>;

impl RpcClient {
    pub(super) fn of(client: Client, network: &Network) -> Self {
        Self(Handle::new((client, ReplyHeaders::default()), network.clone()))
    }
}

#[pymethods]
impl RpcClient {
    #[new]
    fn new(endpoint: &Endpoint, target: Target, service: Option<&str>) -> PyResult<Self> {
        let (endpoint, network) = endpoint.0.get()?;
        let client = match service {
            Some(service) => Client::for_service(endpoint, target.address()?, service),
            None => Client::new(endpoint, target.address()?),
        };
        Ok(Self::of(client.or_raise()?, network))
    }

    /// A client for one method. Its calls end no later than the call that it is made `within`.
    fn method(
        &self,
        name: &str,
        timeout: Seconds,
        within: Option<&Call>,
        headers: Pairs,
    ) -> PyResult<Self> {
        let ((client, _), network) = self.0.get()?;
        let mut client = client.with_method_name(name).with_timeout(timeout.0);
        if let Some(call) = within {
            client = client.with_context(call.context()?);
        }
        for (name, value) in headers {
            client = client.with_header(&name, &value).or_raise()?;
        }
        Ok(Self::of(client, network))
    }

    #[getter]
    fn reply_headers(&self) -> PyResult<Pairs> {
        Ok(pairs(&lock(&self.0.value()?.1)))
    }

    fn call(
        &self,
        request: &Bound<'_, PyAny>,
        idempotent: bool,
        into: Option<Vec<Bound<'_, PyAny>>>,
    ) -> PyResult<Future> {
        let request = Value::from_python(request)?;
        let label = |(place, object)| (format!("into[{place}]"), object);
        let into = into.map(|objects| Vec::from_iter(objects.into_iter().enumerate().map(label)));
        let buffers = into.map(|objects| Outputs::contiguous(&objects)).transpose()?;
        self.0.run(|(client, reply_headers)| async move {
            let (mut result, headers) = match idempotent {
                true => client.call_with_reply_headers(Request::<true>(request)).await,
                false => client.call_with_reply_headers(Request::<false>(request)).await,
            };
            *lock(&reply_headers) = headers;
            if let (Ok(reply), Some(buffers)) = (&mut result, buffers) {
                reply.copy_into(buffers).await.map_err(|error| Failure::of_call(error, true))?;
            }
            result.map(|reply| (true, reply)).or_else(handlers_error)
        })
    }

    fn notify(&self, request: &Bound<'_, PyAny>) -> PyResult<Future> {
        let request = Request::<false>(Value::from_python(request)?);
        self.0.run(|(client, _)| async move { client.notify(request).await.map_err(failure) })
    }

    fn stream(&self, request: &Bound<'_, PyAny>, has_deadline: bool) -> PyResult<Future> {
        let request = Request(Value::from_python(request)?);
        let network = self.0.network()?;
        self.0.run(|(client, reply_headers)| async move {
            let ends = match has_deadline {
                true => client.stream(request).await,
                false => client.stream_without_deadline(request).await,
            };
            let (sender, receiver) = ends.map_err(failure)?;
            let sender = Closable::new("stream's input", Some(sender));
            Ok(Stream(Handle::new(
                (sender, Closable::new("stream", (receiver, reply_headers))),
                network,
            )))
        })
    }
}

/// The sender is `None` once it has finished.
type Ends =
    (Closable<Option<CallSender<Request>>>, Closable<(CallReceiver<Request>, ReplyHeaders)>);

#[pyclass(frozen)]
pub struct Stream(Handle<Ends>);

#[pymethods]
impl Stream {
    fn send(&self, input: &Bound<'_, PyAny>) -> PyResult<Future> {
        let input = Value::from_python(input)?;
        self.0.run(|(sender, _)| {
            sender.alone(|mut sender| async move {
                let finished = || crate::error::closed("this stream's input is finished");
                Ok::<_, Failure>(sender.as_mut().ok_or_else(finished)?.send(input).await?)
            })
        })
    }

    /// It takes its turn after the sends that are waiting.
    fn finish(&self) -> PyResult<Future> {
        self.0.run(|(sender, _)| {
            sender.alone(|mut sender| async move {
                if let Some(sender) = sender.take() {
                    sender.finish();
                }
                Ok::<_, Error>(())
            })
        })
    }

    /// Its result is `None` at the end.
    fn recv(&self) -> PyResult<Future> {
        self.0.run(|(_, receiver)| {
            receiver.alone(|mut receiving| async move {
                let (receiver, reply_headers) = &mut *receiving;
                let output = receiver.recv().await;
                lock(reply_headers).clone_from(receiver.headers());
                match output {
                    Ok(output) => Ok(output.map(|output| (true, output))),
                    Err(error) => handlers_error(error).map(Some),
                }
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(|(sender, receiver)| async move {
            receiver.discard().await?;
            sender.discard().await
        })
    }
}

fn handlers_error(error: CallError<Value>) -> Result<(bool, Value), Failure> {
    match error {
        CallError::Application(value) => Ok((false, value)),
        other => Err(failure(other)),
    }
}

fn failure(error: CallError<Value>) -> Failure {
    match error {
        CallError::NotRun(error) => {
            Failure::of_call(CallError::<Error>::NotRun(error).into(), false)
        }
        CallError::Unknown(error) => {
            Failure::of_call(CallError::<Error>::Unknown(error).into(), true)
        }
        _ => Failure::of_call(Error::new(tensorduct::ErrorKind::Refused, "the call failed"), true),
    }
}
