//! The graph store. It needs no endpoint, so each handle has a network of its own.

use pyo3::prelude::*;
use tensorduct::graph::{self, Domain, StoreSpec};

use crate::{
    arguments::Seconds,
    closable::Closable,
    error::{Failure, OrRaise, invalid},
    future::Future,
    graph::Graph,
    handle::Handle,
    network::Network,
    shared_tensor::SharedTensor,
    tensor::{PythonDType, input},
};

/// Python gives it as "node" or "edge".
struct DomainName(Domain);

impl<'py> FromPyObject<'_, 'py> for DomainName {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match object.to_string().as_str() {
            "node" => Ok(Self(Domain::Node)),
            "edge" => Ok(Self(Domain::Edge)),
            other => {
                Err(invalid(format!(r#"{other:?} is not a domain; use "node" or "edge""#)).into())
            }
        }
    }
}

#[pyclass(frozen)]
pub struct StoreServer(Handle<Closable<graph::StoreServer>>);

#[pymethods]
impl StoreServer {
    #[staticmethod]
    fn publish(
        name: String,
        graph: &Graph,
        workers: u32,
        features: Vec<(DomainName, String, Bound<'_, PyAny>)>,
    ) -> PyResult<Future> {
        let mut spec = StoreSpec::new(name, graph.0.clone(), workers);
        for (DomainName(domain), name, object) in features {
            let values = input(&object, &format_args!("the feature {name:?}"))?;
            spec = spec.with_feature(domain, name, values);
        }
        let network = Network::start(1).or_raise()?;
        Ok(Future::new(&network.clone(), async move {
            let server = graph::StoreServer::publish(spec).await?;
            Ok(Self(Handle::new(Closable::new("server", server), network)))
        }))
    }

    /// Dropping this future stops the server.
    fn wait(&self) -> PyResult<Future> {
        self.0.run(|server| async move {
            let Some(server) = server.take().await else { return Ok(()) };
            Ok(server.wait().await?)
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(Closable::discard)
    }
}

#[pyclass(frozen, weakref)]
pub struct Store {
    store: Handle<Closable<graph::Store>>,
    graph: graph::Graph,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    num_workers: u32,
}

#[pymethods]
impl Store {
    #[staticmethod]
    fn attach(name: String, timeout: Seconds) -> PyResult<Future> {
        let network = Network::start(1).or_raise()?;
        Ok(Future::new(&network.clone(), async move {
            let store = graph::Store::attach(&name, timeout.0).await?;
            Ok::<_, Failure>(Self {
                graph: store.graph().clone(),
                rank: store.rank(),
                num_workers: store.num_workers(),
                store: Handle::new(Closable::new("store", store), network),
            })
        }))
    }

    fn graph(&self) -> Graph {
        Graph(self.graph.clone())
    }

    fn features(&self) -> PyResult<Future> {
        let named = |(domain, name)| (format!("{domain:?}").to_lowercase(), name);
        self.store.run(|store| {
            store.shared(move |store| async move {
                store.features().await.map(|all| all.into_iter().map(named).collect::<Vec<_>>())
            })
        })
    }

    fn feature(&self, domain: DomainName, name: String) -> PyResult<Future> {
        self.store.run(|store| {
            store.shared(move |store| async move {
                store.feature(domain.0, &name).await.map(SharedTensor)
            })
        })
    }

    fn create_zeros(
        &self,
        domain: DomainName,
        name: String,
        dtype: PythonDType,
        row_shape: Vec<usize>,
    ) -> PyResult<Future> {
        self.store.run(|store| {
            store.shared(move |store| async move {
                store.create_zeros(domain.0, &name, dtype.0, &row_shape).await.map(SharedTensor)
            })
        })
    }

    fn create_from(
        &self,
        domain: DomainName,
        name: String,
        values: &Bound<'_, PyAny>,
    ) -> PyResult<Future> {
        let values = input(values, &"values")?;
        self.store.run(|store| {
            store.shared(move |store| async move {
                store.create_from(domain.0, &name, values).await.map(SharedTensor)
            })
        })
    }

    fn barrier(&self, timeout: Seconds) -> PyResult<Future> {
        self.store.run(|store| {
            store.shared(move |store| async move { store.barrier_within(timeout.0).await })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.store.run(Closable::discard)
    }
}
