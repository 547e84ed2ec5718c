//! An open table of the KV store.

use pyo3::prelude::*;
use tensorduct::kv;

use crate::{
    arguments::encoding,
    error::OrRaise,
    future::Future,
    handle::Handle,
    kv_spec::{DecayFields, RuleFields, decay_fields, decay_of, rule_fields, rule_of},
    network::Network,
    shared_tensor::SharedTensor,
    tensor::{self, Received, dtype_name},
};

#[pyclass(frozen)]
pub struct Table {
    table: Handle<kv::Table>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    dtype: &'static str,
    #[pyo3(get)]
    shape: Vec<usize>,
    #[pyo3(get)]
    rule: RuleFields,
    #[pyo3(get)]
    weight_decay: DecayFields,
    #[pyo3(get)]
    keyed: bool,
    /// Each server's id, its first row, and the row after its last.
    #[pyo3(get)]
    shards: Vec<(u32, usize, usize)>,
}

impl Table {
    pub fn new(table: kv::Table, network: &Network) -> Self {
        Self {
            name: table.name().to_owned(),
            dtype: dtype_name(table.dtype()),
            shape: table.shape().to_vec(),
            rule: rule_fields(table.rule()),
            weight_decay: decay_fields(table.weight_decay()),
            keyed: table.is_keyed(),
            shards: table.shards().map(|(id, rows)| (id, rows.start, rows.end)).collect(),
            table: Handle::new(table, network.clone()),
        }
    }

    pub fn all(tables: Vec<kv::Table>, network: &Network) -> Vec<Self> {
        tables.into_iter().map(|table| Self::new(table, network)).collect()
    }

    fn ids_of(&self, ids: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
        if self.keyed { tensor::keys(ids, "ids") } else { tensor::ids(ids, "ids") }
    }

    /// A future that queues a push or a change. Its result is a future of the servers' answer.
    fn queue<F>(&self, queue: impl FnOnce(kv::Table) -> F) -> PyResult<Future>
    where
        F: std::future::Future<Output = tensorduct::Result<kv::Ack>> + Send + 'static,
    {
        let (table, network) = self.table.get()?;
        let (queued, for_ack) = (queue(table.clone()), network.clone());
        Ok(Future::new(network, async move {
            let ack = queued.await?;
            Ok(Future::new(&for_ack, async { Ok(ack.await?) }))
        }))
    }
}

#[pymethods]
impl Table {
    fn push(
        &self,
        ids: &Bound<'_, PyAny>,
        rows: &Bound<'_, PyAny>,
        encoding_name: Option<&str>,
    ) -> PyResult<Future> {
        let encoding = encoding(encoding_name)?;
        let ids = self.ids_of(ids)?;
        let rows = tensor::input(rows, &"rows")?;
        self.queue(
            |table| async move { table.with_push_encoding(encoding)?.push(&ids, &rows).await },
        )
    }

    fn set_rate(&self, rate: f64) -> PyResult<Future> {
        self.queue(|table| async move { table.set_rate(rate).await })
    }

    fn set_rule(&self, rule: RuleFields) -> PyResult<Future> {
        let rule = rule_of(rule)?;
        self.queue(|table| async move { table.set_rule(rule).await })
    }

    fn set_weight_decay(&self, decay: DecayFields) -> PyResult<Future> {
        self.queue(|table| async move { table.set_weight_decay(decay_of(decay)).await })
    }

    fn optimizer_settings(&self) -> PyResult<Future> {
        self.table.run(|table| async move {
            let settings = table.optimizer_settings().await?;
            Ok((rule_fields(&settings.rule), decay_fields(settings.weight_decay)))
        })
    }

    fn contains(&self, ids: &Bound<'_, PyAny>) -> PyResult<Future> {
        let ids = self.ids_of(ids)?;
        self.table.run(|table| async move { Ok(Received(table.contains(&ids).await?.into())) })
    }

    fn ids(&self) -> PyResult<Future> {
        self.table.run(|table| async move { Ok(Received(table.ids().await?.into())) })
    }

    fn num_rows(&self) -> PyResult<Future> {
        self.table.run(|table| async move { Ok(table.num_rows().await?) })
    }

    fn pull(
        &self,
        ids: Option<&Bound<'_, PyAny>>,
        encoding_name: Option<&str>,
        into: Option<Bound<'_, PyAny>>,
        peek: bool,
    ) -> PyResult<Future> {
        let (table, network) = self.table.get()?;
        let table = table.clone().with_pull_encoding(encoding(encoding_name)?).or_raise()?;
        let ids = ids.map(|ids| self.ids_of(ids)).transpose()?;
        let into = Vec::from_iter(into.map(|object| ("into".to_owned(), object)));
        let buffer = tensor::Outputs::contiguous(&into)?.pop();
        Ok(Future::new(network, async move {
            let rows = match ids {
                Some(ids) if peek => table.peek(&ids).await?,
                Some(ids) => table.pull(&ids).await?,
                None => table.pull_all().await?,
            };
            match buffer {
                Some(buffer) => Ok(Received(rows.copy_into(buffer).await?.freeze())),
                None => Ok(Received(rows)),
            }
        }))
    }

    fn non_finite_pushes(&self) -> PyResult<Future> {
        self.table.run(|table| async move { Ok(table.non_finite_pushes().await?) })
    }

    fn attach(&self, server: u32) -> PyResult<Future> {
        self.table.run(|table| async move { Ok(SharedTensor(table.attach(server).await?)) })
    }
}
