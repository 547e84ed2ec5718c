//! Endpoints and listeners.

use std::path::PathBuf;

use pyo3::{prelude::*, types::PyDict};
use tensorduct::{Carrier, Config, Congestion, Credentials, Limits};

use crate::{
    arguments::Settings,
    closable::Closable,
    cluster::{Target, is_known_as, peer_fields},
    error::{OrRaise, invalid},
    future::Future,
    handle::Handle,
    network::Network,
    pipe::{Pipe, Stats},
};

/// More than any host has cores.
const MAX_THREADS: i64 = 1024;

#[pyclass(frozen)]
pub struct Endpoint(pub Handle<tensorduct::Endpoint>);

struct PythonCarrier(Carrier);

impl<'py> FromPyObject<'_, 'py> for PythonCarrier {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        object.to_string().parse().map(Self).or_raise()
    }
}

/// This node's own files, any revocation lists, and whether to follow them.
#[derive(FromPyObject)]
struct CredentialFiles(OwnFiles, Option<PathBuf>, bool);

#[derive(FromPyObject)]
enum OwnFiles {
    /// The certificate chain, its private key and the authorities.
    Pem(PathBuf, PathBuf, PathBuf),
    Key(PathBuf),
}

impl CredentialFiles {
    fn read(self) -> tensorduct::Result<Credentials> {
        let Self(own, lists, follows) = self;
        let credentials = match own {
            OwnFiles::Pem(chain, key, ca) => Credentials::from_pem_files(chain, key, ca),
            OwnFiles::Key(path) => Credentials::from_key_file(path),
        }?;
        let credentials = lists.into_iter().try_fold(credentials, Credentials::with_crl_file)?;
        Ok(if follows { credentials } else { credentials.without_following_files() })
    }
}

/// Starts to serve the process's metrics, and returns the address.
#[pyfunction]
pub fn serve_metrics(py: Python<'_>, address: String) -> PyResult<String> {
    py.detach(|| tensorduct::serve_metrics(address)).map(|bound| bound.to_string()).or_raise()
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        py: Python<'_>,
        files: CredentialFiles,
        threads: Option<i64>,
        cubic: bool,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let threads = threads.unwrap_or_else(|| Config::suggested_threads() as i64);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(
                invalid(format!("threads must be 1 to {MAX_THREADS}, not {threads}")).into()
            );
        }
        let congestion = if cubic { Congestion::Cubic } else { Congestion::Model };
        let config = config(keywords)?.congestion(congestion);
        let made = py.detach(|| {
            let credentials = files.read()?;
            let network = Network::start(threads as usize)?;
            let config = config.runtime(network.runtime().clone());
            let endpoint = tensorduct::Endpoint::with_config(credentials, config)?;
            network.close_at_exit(endpoint.clone());
            Ok(Self(Handle::new(endpoint, network)))
        });
        made.or_raise()
    }

    fn connect(&self, target: Target, service: String) -> PyResult<Future> {
        let address = target.address()?;
        let network = self.0.network()?;
        self.0.run(|endpoint| async move {
            Ok(Pipe::new(endpoint.connect_service(address, &service).await?, network))
        })
    }

    fn listen(&self, address: String, service: String) -> PyResult<Future> {
        let network = self.0.network()?;
        self.0.run(|endpoint| async move {
            let listener = endpoint.listen_service(address, &service).await?;
            let address = listener.local_addr().to_string();
            let listener = Handle::new(Closable::new("listener", listener), network);
            Ok(Listener { listener, address })
        })
    }

    fn ping(&self, target: Target) -> PyResult<Future> {
        let address = target.address()?;
        self.0.run(|endpoint| async move {
            let ping = endpoint.ping(address).await?;
            let seconds = ping.round_trip().as_secs_f64();
            Ok((
                seconds,
                peer_fields(ping.peer()),
                Stats::from(ping.stats()),
                ping.health().to_string(),
            ))
        })
    }

    fn set_credentials(&self, py: Python<'_>, files: CredentialFiles) -> PyResult<()> {
        let endpoint = self.0.value()?;
        py.detach(|| endpoint.set_credentials(files.read()?)).or_raise()
    }

    fn disconnect(&self, py: Python<'_>, name: &str) -> PyResult<usize> {
        let endpoint = self.0.value()?;
        Ok(py.detach(|| endpoint.disconnect(|peer| is_known_as(peer, name))))
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(|endpoint| async move {
            endpoint.shutdown().await;
            Ok(())
        })
    }
}

fn config(keywords: &Bound<'_, PyDict>) -> PyResult<Config> {
    let limits = Settings { keywords, builder: Limits::default() }
        .set("max_message_bytes", Limits::message_bytes)?
        .set("max_tensors", Limits::tensors)?
        .set("max_metadata_bytes", Limits::metadata_bytes)?;
    let config = Settings { keywords, builder: Config::default().limits(limits.builder) }
        .set_time("liveness", Config::liveness_timeout)?
        .set_time("connect_timeout", Config::connect_timeout)?
        .set_time("idle_timeout", Config::idle_timeout)?
        .set_time("shutdown_grace", Config::shutdown_grace)?
        .set("memory_budget", Config::memory_budget)?
        .set("endpoint_memory_budget", Config::endpoint_memory_budget)?
        .set("queue_bytes", Config::queue_bytes)?
        .set("max_pipes", Config::max_pipes)?
        .set("max_connections", Config::max_connections)?
        .set("socket_buffer", Config::socket_buffer)?
        .set("lanes", Config::lanes)?
        .set("shared_memory", Config::shared_memory)?
        .set("disconnect_untrusted", Config::disconnect_untrusted)?
        .set("accept_tcp", Config::accept_tcp)?
        .set("connect_over", |config, PythonCarrier(carrier)| config.connect_over(carrier))?
        .set("ports", |config, [first, last]: [u16; 2]| config.ports(first..=last))?
        .set("allow", |config, names: Vec<String>| {
            config.authorize(move |peer| names.iter().any(|name| is_known_as(peer, name)))
        })?;
    Ok(config.builder)
}

#[pyclass(frozen)]
pub struct Listener {
    listener: Handle<Closable<tensorduct::Listener>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Listener {
    fn accept(&self) -> PyResult<Future> {
        let network = self.listener.network()?;
        self.listener.run(|listener| {
            listener.alone(|mut listener| async move {
                listener.accept().await.map(|pipe| Pipe::new(pipe, network))
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.listener.run(Closable::discard)
    }
}
