//! Several servers that can each take any call.

use pyo3::prelude::*;
use tensorduct::rpc::{self, Client, ReplicaStatus};

use super::RpcClient;
use crate::{cluster::Target, endpoint::Endpoint, error::OrRaise, handle::Handle};

/// A replica's address, its state, its calls in flight, and why it is unreachable.
type StatusFields = (String, String, usize, Option<String>);

#[pyclass(frozen)]
pub struct Replicas(Handle<rpc::Replicas>);

#[pymethods]
impl Replicas {
    #[new]
    fn new(endpoint: &Endpoint, targets: Vec<Target>, service: Option<&str>) -> PyResult<Self> {
        let (endpoint, network) = endpoint.0.get()?;
        let addresses = Target::addresses(targets)?;
        let replicas = match service {
            Some(service) => rpc::Replicas::for_service(endpoint, addresses, service),
            None => rpc::Replicas::new(endpoint, addresses),
        };
        Ok(Self(Handle::new(replicas.or_raise()?, network.clone())))
    }

    fn client(&self) -> PyResult<RpcClient> {
        let (replicas, network) = self.0.get()?;
        Ok(RpcClient::of(Client::for_replicas(replicas), network))
    }

    fn set(&self, targets: Vec<Target>) -> PyResult<()> {
        self.0.value()?.set(Target::addresses(targets)?).or_raise()
    }

    fn status(&self) -> PyResult<Vec<StatusFields>> {
        let fields = |it: &ReplicaStatus| {
            let error = it.error().map(ToString::to_string);
            (it.address().to_string(), it.state().to_string(), it.calls_in_flight(), error)
        };
        Ok(self.0.value()?.status().iter().map(fields).collect())
    }
}
