//! Groups. Each operation has begun by the time that its future is returned.

use std::time::Duration;

use pyo3::{prelude::*, types::PyDict};
use tensorduct::{
    Tensor, TensorMut,
    group::{self, GroupConfig, Operation, Outcome, ReduceOp},
};

use crate::{
    arguments::{Seconds, Settings, encoding},
    close_on_drop::CloseOnDrop,
    cluster::Target,
    endpoint::Endpoint,
    error::invalid,
    future::Future,
    handle::Handle,
    network::Network,
    tensor::{Outputs, Received, input},
};

const REDUCTIONS: [(&str, ReduceOp); 8] = [
    ("sum", ReduceOp::Sum),
    ("mean", ReduceOp::Mean),
    ("product", ReduceOp::Product),
    ("min", ReduceOp::Min),
    ("max", ReduceOp::Max),
    ("bit_and", ReduceOp::BitAnd),
    ("bit_or", ReduceOp::BitOr),
    ("bit_xor", ReduceOp::BitXor),
];

/// Each tensor, after what an error calls it.
type Labelled<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// What a lossy encoding has lost from the sums or means of one list of tensors.
///
/// Make one before the first step, and pass it to each. What was lost is then added to the next
/// step, so that errors do not pile up.
#[pyclass(frozen, module = "tensorduct")]
pub struct Feedback(group::Feedback);

#[pymethods]
impl Feedback {
    #[new]
    fn new() -> Self {
        Self(group::Feedback::new())
    }
}

#[pyclass(frozen, weakref)]
pub struct Group(Handle<CloseOnDrop<group::Group>>);

struct Reduction(ReduceOp);

impl<'py> FromPyObject<'_, 'py> for Reduction {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let text = object.to_string();
        let found = REDUCTIONS.iter().find(|(name, _)| *name == text).map(|&(_, op)| Self(op));
        found.ok_or_else(|| {
            let names = REDUCTIONS.map(|(name, _)| name).join(", ");
            invalid(format!("{text:?} is not a reduction; use one of {names}")).into()
        })
    }
}

impl Group {
    fn new(group: group::Group, network: Network) -> Self {
        let group = CloseOnDrop::new(group, &network, |group| async move { group.leave().await });
        Self(Handle::new(group, network))
    }

    fn in_place<F>(&self, py: Python<'_>, tensors: &Labelled<'_>, call: F) -> PyResult<Future>
    where
        F: for<'a> FnOnce(&group::Group, &'a mut [TensorMut]) -> Operation<'a> + Send + 'static,
    {
        let mut outputs = Outputs::new(tensors)?;
        let work = self.0.run(|group| async move {
            let outcome = call(&group, &mut outputs.tensors).await?;
            outputs.finish()?;
            Ok(fields(outcome))
        });
        work?.started(py)
    }

    fn reading<F>(&self, py: Python<'_>, tensors: &Labelled<'_>, call: F) -> PyResult<Future>
    where
        F: FnOnce(&group::Group, Vec<Tensor>) -> Operation<'static> + Send + 'static,
    {
        let tensors = tensors.iter().map(|(name, object)| input(object, name));
        let tensors = tensors.collect::<PyResult<_>>()?;
        self.0.run(|group| async move { Ok(fields(call(&group, tensors).await?)) })?.started(py)
    }
}

/// The contributors, the newcomers and the tensors.
fn fields(outcome: Outcome) -> (Vec<u32>, Vec<u32>, Vec<Received>) {
    let contributors = outcome.contributors().to_vec();
    let newcomers = outcome.newcomers().to_vec();
    (contributors, newcomers, outcome.into_tensors().into_iter().map(Received).collect())
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn join(
        endpoint: &Endpoint,
        listen: String,
        meet: Vec<Target>,
        size: u32,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Future> {
        let meet = Target::addresses(meet)?;
        let config = Settings { keywords, builder: GroupConfig::new(size) }
            .set("rank", GroupConfig::rank)?
            .set("elastic", GroupConfig::elastic)?
            .set("may_found", GroupConfig::may_found)?
            .set("min_size", GroupConfig::min_size)?
            .set("name", |config, name: String| config.name(name))?
            .set_time("timeout", GroupConfig::timeout)?
            .set_time("join_timeout", GroupConfig::join_timeout)?
            .builder;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            Ok(Self::new(group::Group::join(&endpoint, listen, meet, config).await?, network))
        })
    }

    #[staticmethod]
    fn witness(
        endpoint: &Endpoint,
        listen: String,
        meet: Vec<Target>,
        name: String,
    ) -> PyResult<Future> {
        let meet = Target::addresses(meet)?;
        let config = GroupConfig::new(1).name(name);
        endpoint.0.run(|endpoint| async move {
            Ok(group::Group::witness(&endpoint, listen, meet, config).await?)
        })
    }

    #[getter]
    fn rank(&self) -> PyResult<Option<u32>> {
        Ok(self.0.value()?.rank())
    }

    #[getter]
    fn ranks(&self) -> PyResult<Vec<u32>> {
        Ok(self.0.value()?.ranks())
    }

    #[getter]
    fn is_open(&self) -> PyResult<bool> {
        Ok(self.0.value()?.is_open())
    }

    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.0.value()?.local_addr().to_string())
    }

    /// The same member, with other settings for its operations.
    fn with_options(
        &self,
        encoding_name: Option<&str>,
        feedback: Option<&Feedback>,
        timeout: Option<Seconds>,
    ) -> PyResult<Self> {
        let (member, network) = self.0.get()?;
        let mut group = member.with_encoding(encoding(encoding_name)?);
        if let Some(Feedback(feedback)) = feedback {
            group = group.with_feedback(feedback);
        }
        if let Some(Seconds(timeout)) = timeout {
            group = group.with_timeout(timeout.max(Duration::from_millis(1)));
        }
        Ok(Self(Handle::new(member.with(group), network.clone())))
    }

    fn all_reduce(&self, py: Python<'_>, tensors: Labelled<'_>, op: Reduction) -> PyResult<Future> {
        self.in_place(py, &tensors, move |group, tensors| group.all_reduce(tensors, op.0))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        tensors: Labelled<'_>,
        op: Reduction,
        root: u32,
    ) -> PyResult<Future> {
        self.in_place(py, &tensors, move |group, tensors| group.reduce(tensors, op.0, root))
    }

    fn broadcast(&self, py: Python<'_>, tensors: Labelled<'_>, root: u32) -> PyResult<Future> {
        self.in_place(py, &tensors, move |group, tensors| group.broadcast(tensors, root))
    }

    fn sync(
        &self,
        py: Python<'_>,
        tensors: Labelled<'_>,
        names: Vec<String>,
        check: bool,
    ) -> PyResult<Future> {
        self.in_place(py, &tensors, move |group, tensors| {
            let state = names.into_iter().zip(tensors);
            if check { group.sync_checked(state) } else { group.sync(state) }
        })
    }

    fn all_gather(&self, py: Python<'_>, tensors: Labelled<'_>) -> PyResult<Future> {
        self.reading(py, &tensors, |group, tensors| group.all_gather(tensors))
    }

    fn gather(&self, py: Python<'_>, tensors: Labelled<'_>, root: u32) -> PyResult<Future> {
        self.reading(py, &tensors, move |group, tensors| group.gather(tensors, root))
    }

    fn scatter(&self, py: Python<'_>, parts: Labelled<'_>, root: u32) -> PyResult<Future> {
        self.reading(py, &parts, move |group, parts| group.scatter(parts, root))
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        parts: Labelled<'_>,
        op: Reduction,
    ) -> PyResult<Future> {
        self.reading(py, &parts, move |group, parts| group.reduce_scatter(parts, op.0))
    }

    fn all_to_all(&self, py: Python<'_>, parts: Labelled<'_>) -> PyResult<Future> {
        self.reading(py, &parts, |group, parts| group.all_to_all(parts))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<Future> {
        self.reading(py, &Vec::new(), |group, _| group.barrier())
    }

    fn send(&self, py: Python<'_>, tensors: Labelled<'_>, to: u32, tag: u64) -> PyResult<Future> {
        self.reading(py, &tensors, move |group, tensors| group.send(tensors, to, tag))
    }

    fn recv(&self, py: Python<'_>, source: Option<u32>, tag: u64) -> PyResult<Future> {
        self.reading(py, &Vec::new(), move |group, _| group.recv(source, tag))
    }

    fn subgroup(&self, ranks: Vec<u32>) -> PyResult<Future> {
        let network = self.0.network()?;
        self.0.run(|group| async move { Ok(Self::new(group.subgroup(&ranks).await?, network)) })
    }

    fn leave(&self) -> PyResult<Future> {
        self.0.run(|group| async move {
            group.leave().await;
            Ok(())
        })
    }
}
