//! Graphs, samplers and subgraphs. They need no network, so a forked child may use them.

use std::{path::PathBuf, sync::Mutex};

use pyo3::{prelude::*, types::PyDict};
use tensorduct::{
    Message, Tensor,
    graph::{self, EdgeList, EdgeListOptions},
};

use crate::{
    arguments::Settings,
    error::{OrRaise, invalid},
    lock,
    tensor::{Received, copy_of_ids, ids, weights},
};

#[pyclass(frozen)]
pub struct Graph(pub graph::Graph);

#[derive(FromPyObject)]
enum Columns {
    Numbered(usize, usize),
    Named(String, String),
}

#[pymethods]
impl Graph {
    #[staticmethod]
    fn from_edges(
        py: Python<'_>,
        nodes: usize,
        sources: &Bound<'_, PyAny>,
        destinations: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let sources = ids(sources, "sources")?;
        let destinations = ids(destinations, "destinations")?;
        py.detach(|| graph::Graph::from_edges(nodes, &sources, &destinations)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_csr(
        py: Python<'_>,
        indptr: &Bound<'_, PyAny>,
        indices: &Bound<'_, PyAny>,
        edge_ids: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let indptr = ids(indptr, "indptr")?;
        let indices = ids(indices, "indices")?;
        let edge_ids = ids(edge_ids, "edge_ids")?;
        py.detach(|| graph::Graph::from_csr(indptr, indices, edge_ids)).map(Self).or_raise()
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, keywords: &Bound<'_, PyDict>) -> PyResult<Self> {
        let options = Settings { keywords, builder: EdgeListOptions::new() }
            .set("nodes", EdgeListOptions::nodes)?
            .set("skip_lines", EdgeListOptions::skip_lines)?
            .set("row_per_end", EdgeListOptions::row_per_end)?
            .set("undirected", EdgeListOptions::undirected)?
            .set("columns", |options, columns| match columns {
                Columns::Numbered(source, destination) => options.columns(source, destination),
                Columns::Named(source, destination) => options.named_columns(source, destination),
            })?
            .builder;
        py.detach(|| EdgeList::read(path, &options)?.to_graph()).map(Self).or_raise()
    }

    #[getter]
    fn num_nodes(&self) -> usize {
        self.0.num_nodes()
    }

    #[getter]
    fn num_edges(&self) -> usize {
        self.0.num_edges()
    }

    fn csr(&self, py: Python<'_>) -> (Received, Received, Received) {
        let arrays = [self.0.indptr(), self.0.indices(), self.0.edge_ids()];
        py.detach(|| arrays.map(copy_of_ids).into())
    }

    fn edge_index(&self, py: Python<'_>) -> PyResult<Received> {
        let (sources, destinations) = py.detach(|| self.0.edges());
        two_rows(sources, destinations)
    }
}

#[pyclass(frozen)]
pub struct WeightedGraph(graph::WeightedGraph);

#[pymethods]
impl WeightedGraph {
    #[new]
    fn new(py: Python<'_>, graph: &Graph, of_edges: &Bound<'_, PyAny>) -> PyResult<Self> {
        let weights = weights(of_edges, "weights")?;
        py.detach(|| graph::WeightedGraph::new(&graph.0, &weights)).map(Self).or_raise()
    }

    /// A copy, by the edges' ids.
    fn weights(&self, py: Python<'_>) -> Received {
        py.detach(|| Received(self.0.weights().into()))
    }
}

#[derive(FromPyObject)]
enum Parent<'py> {
    Plain(PyRef<'py, Graph>),
    Weighted(PyRef<'py, WeightedGraph>),
}

#[pyclass(frozen)]
pub struct Sampler(Mutex<graph::Sampler>);

#[pymethods]
impl Sampler {
    /// A fan-out of `None` takes every edge. `negatives` is their count, and the range of their nodes.
    #[new]
    fn new(
        graph: Parent<'_>,
        fanouts: Vec<Option<usize>>,
        seed: u64,
        keep_nodes: bool,
        self_loops: bool,
        negatives: (usize, i64, i64),
    ) -> Self {
        let fanouts: Vec<_> =
            fanouts.into_iter().map(|fanout| fanout.unwrap_or(graph::Sampler::ALL)).collect();
        let sampler = match graph {
            Parent::Plain(graph) => graph::Sampler::new(&graph.0, &fanouts, seed),
            Parent::Weighted(graph) => graph::Sampler::weighted(&graph.0, &fanouts, seed),
        };
        let (count, start, end) = negatives;
        let sampler = sampler.negatives(count).negatives_from(start..end);
        Self(Mutex::new(sampler.keep_nodes(keep_nodes).self_loops(self_loops)))
    }

    /// The subgraph, its positive pairs and its negative ones.
    fn sample_edges(
        &self,
        py: Python<'_>,
        sources: &Bound<'_, PyAny>,
        destinations: &Bound<'_, PyAny>,
    ) -> PyResult<(Subgraph, Received, Received)> {
        let sources = ids(sources, "sources")?;
        let destinations = ids(destinations, "destinations")?;
        let subgraph =
            py.detach(|| lock(&self.0).sample_edges(&sources, &destinations)).or_raise()?;
        let copy = |(from, to): (&[i64], &[i64])| two_rows(from.to_vec(), to.to_vec());
        let positive = copy(subgraph.positive_pairs().or_raise()?)?;
        let negative = copy(subgraph.negative_pairs().or_raise()?)?;
        Ok((Subgraph(subgraph), positive, negative))
    }

    fn sample(&self, py: Python<'_>, seeds: &Bound<'_, PyAny>) -> PyResult<Subgraph> {
        let seeds = ids(seeds, "seeds")?;
        py.detach(|| lock(&self.0).sample(&seeds)).map(Subgraph).or_raise()
    }
}

/// The structure alone. Python keeps the features beside it.
#[pyclass(frozen)]
pub struct Subgraph(pub graph::Subgraph);

#[pymethods]
impl Subgraph {
    #[new]
    fn new(arrays: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Self> {
        let copies = arrays.iter().map(|(name, array)| Ok((name, ids(array, name)?.into())));
        let message = copies.collect::<PyResult<Message>>()?;
        graph::Subgraph::from_message(&message).map(Self).or_raise()
    }

    #[getter]
    fn num_nodes(&self) -> usize {
        self.0.num_nodes()
    }

    #[getter]
    fn num_edges(&self) -> usize {
        self.0.num_edges()
    }

    #[getter]
    fn num_blocks(&self) -> usize {
        self.0.blocks().len()
    }

    fn array(&self, name: &str) -> PyResult<Received> {
        Ok(copy_of_ids(match name {
            "inputs" => self.0.inputs(),
            "seeds" => self.0.seeds(),
            "indptr" => self.0.indptr(),
            "indices" => self.0.indices(),
            "edge_ids" => self.0.edge_ids(),
            "node_mapping" => self.0.node_mapping(),
            "edge_mapping" => self.0.edge_mapping(),
            "layer_offsets" => self.0.layer_offsets(),
            "flow_offsets" => self.0.flow_offsets(),
            _ => return Err(invalid(format!("a subgraph has no array {name:?}")).into()),
        }))
    }

    /// One hop's sources, destinations, edges by their positions in those, and ids in the parent.
    fn block(&self, hop: usize) -> PyResult<(Received, Received, Received, Received)> {
        let block = self.0.blocks().nth(hop).ok_or_else(|| invalid("there is no such hop"))?;
        let edges = block.edges().map(|(from, to, id)| (from as i64, to as i64, id));
        let (from, to, ids): (Vec<_>, Vec<_>, Vec<_>) = edges.collect();
        let sources = copy_of_ids(block.sources());
        Ok((sources, copy_of_ids(block.destinations()), two_rows(from, to)?, Received(ids.into())))
    }

    /// Every edge, by the positions of its ends in `node_mapping`.
    fn edge_index(&self) -> PyResult<Received> {
        let rows = (0..).zip(self.0.indptr().windows(2));
        let destinations = rows.flat_map(|(row, span)| (span[0]..span[1]).map(move |_| row));
        two_rows(self.0.indices().to_vec(), destinations.collect())
    }
}

fn two_rows(mut first: Vec<i64>, second: Vec<i64>) -> PyResult<Received> {
    let len = second.len();
    first.extend(second);
    Tensor::from_vec(&[2, len], first).map(Received).or_raise()
}
