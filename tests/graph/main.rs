//! Graphs, sampling, subgraph queues and the graph store.
#![cfg(all(feature = "graph", feature = "sim"))]

#[path = "../common/mod.rs"]
pub mod common;
#[cfg(feature = "cli")]
#[path = "../process/mod.rs"]
pub mod process;

mod files;
mod links;
mod options;
#[cfg(feature = "cli")]
mod processes;
mod queues;
mod sampling;
mod store;
mod validity;

use common::{Cluster, fails, ms};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::{
    DType, ErrorKind, Message, Tensor,
    graph::{Domain, Graph, Sampler, Store, StoreServer, StoreSpec, Subgraph},
};

fn small_graph() -> Graph {
    Graph::from_edges(6, &[0, 0, 0, 2, 1, 0, 2], &[1, 2, 3, 3, 1, 4, 5]).unwrap()
}

fn small_sample() -> Subgraph {
    Sampler::new(&small_graph(), &[Sampler::ALL; 2], 0).sample(&[3, 5]).unwrap()
}

#[track_caller]
fn assert_is_small_sample(subgraph: &Subgraph) {
    assert_eq!(subgraph.node_mapping(), [0, 0, 2, 3, 5]);
    assert_eq!(subgraph.layer_offsets(), [0, 1, 3, 5]);
    assert_eq!(subgraph.indptr(), [0, 0, 0, 1, 3, 4]);
    assert_eq!(subgraph.indices(), [0, 1, 2, 2]);
    assert_eq!(subgraph.edge_ids(), [0, 1, 2, 3]);
    assert_eq!(subgraph.edge_mapping(), [1, 2, 3, 6]);
    assert_eq!(subgraph.flow_offsets(), [0, 1, 4]);
}

fn random_ids(rng: &mut StdRng, count: usize, nodes: usize) -> Vec<i64> {
    (0..count).map(|_| rng.random_range(0..nodes as i64)).collect()
}

fn random_graph(seed: u64, nodes: usize, edges: usize) -> Graph {
    let rng = &mut StdRng::seed_from_u64(seed);
    Graph::from_edges(nodes, &random_ids(rng, edges, nodes), &random_ids(rng, edges, nodes))
        .unwrap()
}

/// A store name that no other run of the tests on this host has.
fn unique(name: &str) -> String {
    format!("test-{name}-{:x}", rand::random::<u64>())
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.as_slice().unwrap().to_vec()
}
