//! Transfers of files, folders and named tensors.

use std::path::PathBuf;

use pyo3::{exceptions::PyBaseException, prelude::*};
use tensorduct::{
    Error, Tensor,
    transfer::{Incoming, Outcome, Progress, Receiver, Sender, Source, Summary, check_destination},
};

use crate::{
    closable::Closable,
    cluster::{PeerFields, Target, peer_fields},
    endpoint::Endpoint,
    error::{Failure, closed},
    future::Future,
    handle::Handle,
    network::Network,
    tensor::{Received, input},
};

type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// The fields of Python's `Summary`.
type SummaryFields = (u64, u64, u64, u64, u64);

/// A version as Python gives it.
#[derive(FromPyObject)]
enum Given<'py> {
    Path(PathBuf),
    Tensors(Named<'py>),
}

/// The same, for a thread without the GIL.
enum Version {
    Path(PathBuf),
    Tensors(Vec<(String, Tensor)>),
}

/// An error that becomes an exception object, and is not raised.
struct Reported(Failure);

#[pyclass(frozen)]
pub struct TransferSender {
    sender: Handle<Closable<Sender>>,
    progress: Progress,
    #[pyo3(get)]
    address: Option<String>,
}

#[pymethods]
impl TransferSender {
    #[staticmethod]
    fn dial(
        endpoint: &Endpoint,
        version: Given<'_>,
        base: Option<Given<'_>>,
        to: Vec<Target>,
    ) -> PyResult<Future> {
        let source = source(version, base)?;
        let addresses = Target::addresses(to)?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            Ok(Self::new(Sender::dial_all(&endpoint, source.await?, addresses)?, network))
        })
    }

    #[staticmethod]
    fn listen(
        endpoint: &Endpoint,
        version: Given<'_>,
        base: Option<Given<'_>>,
        address: String,
        count: usize,
    ) -> PyResult<Future> {
        let source = source(version, base)?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            Ok(Self::new(Sender::listen(&endpoint, source.await?, address, count).await?, network))
        })
    }

    fn progress(&self) -> (u64, u64) {
        (self.progress.done(), self.progress.total())
    }

    /// Its result is a receiver with its summary or its error, or `None` once all have been given.
    fn next_outcome(&self) -> PyResult<Future> {
        let fields = |Outcome { receiver, result, .. }| match result {
            Ok(summary) => (receiver, Some(summary_fields(summary)), None),
            Err(error) => (receiver, None, Some(Reported(error.into()))),
        };
        self.sender.run(|sender| {
            sender.alone(move |mut sender| async move {
                Ok::<_, Error>(sender.next_outcome().await.map(fields))
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.sender.run(Closable::discard)
    }
}

impl TransferSender {
    fn new(sender: Sender, network: Network) -> Self {
        Self {
            progress: sender.progress(),
            address: sender.local_addr().map(|addr| addr.to_string()),
            sender: Handle::new(Closable::new("sender", sender), network),
        }
    }
}

#[pyclass(frozen)]
pub struct TransferReceiver {
    receiver: Handle<Closable<Receiver>>,
    #[pyo3(get)]
    address: Option<String>,
}

#[pymethods]
impl TransferReceiver {
    #[staticmethod]
    fn open(
        endpoint: &Endpoint,
        address: Target,
        dials: bool,
        limits: (Option<u64>, Option<u64>),
        relay: bool,
    ) -> PyResult<Future> {
        let address = address.address()?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let receiver = match dials {
                true => Receiver::dial(&endpoint, address)?,
                false => Receiver::listen(&endpoint, address).await?,
            };
            let [items, bytes] = [limits.0, limits.1].map(|limit| limit.unwrap_or(u64::MAX));
            let receiver = receiver.max_items(items).max_bytes(bytes).relay(relay);
            let address = receiver.local_addr().map(|addr| addr.to_string());
            Ok(Self {
                receiver: Handle::new(Closable::new("receiver", receiver), network),
                address,
            })
        })
    }

    fn check_destination(&self, path: PathBuf) -> PyResult<Future> {
        self.receiver.run(|_| async { Ok(check_destination(path).await?) })
    }

    fn accept(&self) -> PyResult<Future> {
        let network = self.receiver.network()?;
        self.receiver.run(|receiver| {
            receiver.alone(|mut receiver| async move {
                receiver.accept().await.map(|incoming| TransferIncoming {
                    sender: peer_fields(incoming.sender()),
                    is_tensors: incoming.is_tensors(),
                    items: incoming.items(),
                    progress: incoming.progress(),
                    incoming: Handle::new(Closable::new("offer", incoming), network),
                })
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.receiver.run(|receiver| {
            receiver.close(|receiver| async {
                receiver.close().await;
                Ok(())
            })
        })
    }
}

#[pyclass(frozen)]
pub struct TransferIncoming {
    incoming: Handle<Closable<Incoming>>,
    progress: Progress,
    #[pyo3(get)]
    sender: PeerFields,
    #[pyo3(get)]
    is_tensors: bool,
    #[pyo3(get)]
    items: u64,
}

#[pymethods]
impl TransferIncoming {
    fn progress(&self) -> (u64, u64) {
        (self.progress.done(), self.progress.total())
    }

    fn save(&self, path: PathBuf) -> PyResult<Future> {
        self.incoming
            .run(|offer| async { Ok(summary_fields(take(offer).await?.save(path).await?)) })
    }

    fn tensors(&self, held: Named<'_>) -> PyResult<Future> {
        let held = tensors(held)?;
        self.incoming.run(|offer| async {
            let (tensors, summary) = take(offer).await?.into_tensors(held).await?;
            let tensors = tensors.into_iter().map(|(name, tensor)| (name, Received(tensor)));
            Ok((Vec::from_iter(tensors), summary_fields(summary)))
        })
    }

    fn refuse(&self, reason: String) -> PyResult<Future> {
        self.incoming.run(|offer| async move { take(offer).await.map(|it| it.refuse(&reason)) })
    }
}

impl Given<'_> {
    fn borrow(self) -> PyResult<Version> {
        Ok(match self {
            Self::Path(path) => Version::Path(path),
            Self::Tensors(named) => Version::Tensors(tensors(named)?),
        })
    }
}

impl Version {
    async fn open(self) -> tensorduct::Result<Source> {
        match self {
            Self::Path(path) => Source::open(path).await,
            Self::Tensors(tensors) => Source::from_tensors(tensors),
        }
    }
}

impl<'py> IntoPyObject<'py> for Reported {
    type Target = PyBaseException;
    type Output = Bound<'py, PyBaseException>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(PyErr::from(self.0).into_value(py).into_bound(py))
    }
}

fn source(
    version: Given<'_>,
    base: Option<Given<'_>>,
) -> PyResult<impl std::future::Future<Output = tensorduct::Result<Source>> + use<>> {
    let version = version.borrow()?;
    let base = base.map(Given::borrow).transpose()?;
    Ok(async {
        let source = version.open().await?;
        match base {
            Some(base) => source.with_base(base.open().await?),
            None => Ok(source),
        }
    })
}

fn tensors(named: Named<'_>) -> PyResult<Vec<(String, Tensor)>> {
    let borrow = |(name, object): (String, _)| {
        input(&object, &format!("{name:?}")).map(|tensor| (name, tensor))
    };
    named.into_iter().map(borrow).collect()
}

async fn take(offer: Closable<Incoming>) -> Result<Incoming, Failure> {
    offer.take().await.ok_or_else(|| closed("this offer has been taken or refused already"))
}

fn summary_fields(it: Summary) -> SummaryFields {
    (it.items(), it.bytes(), it.bytes_sent(), it.bytes_relayed(), it.bytes_reused())
}
