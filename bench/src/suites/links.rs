//! Sampling by weight and from edges against DGL's, on the work of `peers/dgl_sampler.py`.

use std::time::Instant;

use anyhow::Result;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::index};
use tensorduct::graph::{Graph, Sampler, Subgraph, WeightedGraph};

use super::dgl::{Options, best, median, millions};
use super::graph::{BATCH, EDGES, FANOUTS, NODES};
use crate::report::{self, at_least};

const WARM_UP: usize = 3;
const BATCHES: usize = 10;

pub fn run(options: &Options) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    // Every edge has its reverse.
    let [a, b] =
        [(); 2].map(|()| Vec::from_iter((0..EDGES / 2).map(|_| rng.random_range(0..NODES as i64))));
    let (sources, destinations) = ([&a[..], &b].concat(), [&b[..], &a].concat());
    let graph = Graph::from_edges(NODES, &sources, &destinations)?;
    let weights: Vec<f32> = rng.random_iter().take(EDGES).collect();
    let mut weighted =
        Sampler::weighted(&WeightedGraph::new(&graph, &weights)?, &FANOUTS, 0).keep_nodes(true);
    let mut uniform = Sampler::new(&graph, &FANOUTS, 0).keep_nodes(true).negatives(1);

    let mut sample = |mode: &str| match mode {
        "weighted" => {
            let seeds = index::sample(rng, NODES, BATCH).into_iter().map(|node| node as i64);
            weighted.sample(&Vec::from_iter(seeds))
        }
        _ => {
            let edges = index::sample(rng, EDGES, BATCH);
            let ends = |ends: &[i64]| Vec::from_iter(edges.iter().map(|edge| ends[edge]));
            uniform.sample_edges(&ends(&sources), &ends(&destinations))
        }
    };
    let (mut figures, mut bars) = (Vec::new(), Vec::new());
    for mode in ["weighted", "edges"] {
        let mut runs = Vec::new();
        for _ in 0..options.repeats.get() {
            let flags = format!("--mode {mode} --batches {BATCHES} --repeats 1");
            let dgl = best(&options.script("dgl_sampler.py", &flags)?, "edges_per_s");
            runs.push([Some(rate(|| sample(mode))?), dgl]);
        }
        let [ours, dgl] = [0, 1].map(|column| median(runs.iter().map(|run| run[column])));
        let (ours, dgl) = (ours?, dgl?);
        figures.push([mode.to_owned(), millions(ours), millions(dgl)]);
        bars.push(at_least(mode, "tensorduct ÷ DGL", ours / dgl, 2.0));
    }
    let table = report::table(["Million edges/s", "tensorduct", "DGL"], &figures);
    println!("{table}\n{}", report::bars(&bars));
    Ok(())
}

/// Sampled edges a second.
fn rate(mut sample: impl FnMut() -> tensorduct::Result<Subgraph>) -> Result<f64> {
    for _ in 0..WARM_UP {
        sample()?;
    }
    let (start, mut edges) = (Instant::now(), 0);
    for _ in 0..BATCHES {
        edges += sample()?.num_edges();
    }
    Ok(edges as f64 / start.elapsed().as_secs_f64())
}
