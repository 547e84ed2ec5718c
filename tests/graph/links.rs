//! Sampling by weight and from edges. `dgl_draws.json` has what DGL draws from one small graph.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tensorduct::graph::WeightedGraph;

use super::*;

const DRAWS: usize = 20_000;

fn from_dgl<T: DeserializeOwned>(key: &str) -> T {
    let mut all: Value = serde_json::from_str(include_str!("dgl_draws.json")).unwrap();
    serde_json::from_value(all[key].take()).unwrap()
}

fn dgl_graph() -> (Graph, WeightedGraph) {
    let [sources, destinations] = ["sources", "destinations"].map(from_dgl::<Vec<i64>>);
    let graph = Graph::from_edges(10, &sources, &destinations).unwrap();
    let weighted = WeightedGraph::new(&graph, &from_dgl::<Vec<f32>>("weights")).unwrap();
    (graph, weighted)
}

fn dgl_seed_edges() -> [Vec<i64>; 2] {
    let edges: Vec<usize> = from_dgl("seed_edges");
    let ends = ["sources", "destinations"].map(from_dgl::<Vec<i64>>);
    ends.map(|ends| edges.iter().map(|&edge| ends[edge]).collect())
}

/// A chi-squared test of whether `ours` and as many of DGL's draws have one distribution.
#[track_caller]
fn assert_drawn_as_by_dgl(key: &str, ours: impl Iterator<Item = Vec<i64>>) {
    let mut counts = BTreeMap::<Vec<i64>, [f64; 2]>::new();
    for entry in from_dgl::<Vec<Value>>(key) {
        let drawn = serde_json::from_value(entry["drawn"].clone()).unwrap();
        counts.insert(drawn, [entry["count"].as_f64().unwrap(), 0.0]);
    }
    for drawn in ours {
        counts.entry(drawn).or_default()[1] += 1.0;
    }
    let chi_squared: f64 = counts.values().map(|[a, b]| (a - b).powi(2) / (a + b)).sum();
    let freedom = (counts.len() - 1) as f64;
    assert!(chi_squared <= freedom + 4.0 * (2.0 * freedom).sqrt(), "{key}: {counts:?}");
}

/// The ids of the last hop's edges into node 0.
fn into_node_0(subgraph: &Subgraph) -> Vec<i64> {
    let block = subgraph.blocks().next_back().unwrap();
    let edges = block.edges().filter(|&(_, to, _)| block.destinations()[to] == 0);
    edges.map(|(.., id)| id).collect()
}

#[test]
fn edges_are_drawn_by_weight_as_by_dgl() {
    for (key, fanout) in [("three_by_weight", 3), ("all_by_weight", Sampler::ALL)] {
        let mut sampler = Sampler::weighted(&dgl_graph().1, &[fanout], 1);
        assert_drawn_as_by_dgl(
            key,
            (0..DRAWS).map(|_| into_node_0(&sampler.sample(&[0]).unwrap())),
        );
    }
}

#[test]
fn from_edges_a_node_draws_as_dgl_does_in_the_graph_without_them() {
    let ((graph, weighted), [sources, destinations]) = (dgl_graph(), dgl_seed_edges());
    for (key, mut sampler) in [
        ("three_without_seed_edges", Sampler::new(&graph, &[3], 1)),
        ("three_by_weight_without_seed_edges", Sampler::weighted(&weighted, &[3], 1)),
    ] {
        let draw = |_| into_node_0(&sampler.sample_edges(&sources, &destinations).unwrap());
        assert_drawn_as_by_dgl(key, (0..DRAWS).map(draw));
    }
}

#[test]
fn whole_blocks_and_negative_pairs_are_those_of_dgls_edge_sampler() {
    let ((graph, _), [sources, destinations]) = (dgl_graph(), dgl_seed_edges());
    let mut sampler = Sampler::new(&graph, &[Sampler::ALL; 2], 1).keep_nodes(true).negatives(0);
    let subgraph = sampler.sample_edges(&sources, &destinations).unwrap();
    let blocks =
        subgraph.blocks().map(|block| BTreeSet::from_iter(block.edges().map(|(.., id)| id)));
    assert_eq!(Vec::from_iter(blocks), from_dgl::<Vec<BTreeSet<i64>>>("whole_blocks"));

    let subgraph = sampler.negatives(DRAWS / 2).sample_edges(&sources, &destinations).unwrap();
    let (from, to) = subgraph.negative_pairs().unwrap();
    let node = |place: &i64| subgraph.seeds()[*place as usize];
    assert_drawn_as_by_dgl("negatives", from.iter().zip(to).map(|(a, b)| vec![node(a), node(b)]));
}

/// Small graphs have loops and repeated edges, and dense ones rows too long for a mask.
#[test]
fn no_hop_has_an_edge_to_predict_and_every_node_fills_its_fanout_from_the_rest() {
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (nodes, edges) = [(4, 12), (12, 60), (5, 600)][seed as usize % 3];
        let graph = random_graph(seed, nodes, edges);
        let weights =
            Vec::from_iter((0..edges).map(|_| [0.0, 1e-44, 1.0, 3e38][rng.random_range(0..4)]));
        let (is_weighted, fanout) = (rng.random(), [0, 1, 3, Sampler::ALL][rng.random_range(0..4)]);
        let sampler = match is_weighted {
            true => {
                Sampler::weighted(&WeightedGraph::new(&graph, &weights).unwrap(), &[fanout; 2], 1)
            }
            false => Sampler::new(&graph, &[fanout; 2], 1),
        };
        let count = rng.random_range(0..4);
        let [sources, destinations] = [(); 2].map(|()| random_ids(rng, count, nodes));
        let mut sampler = sampler.keep_nodes(rng.random()).negatives(2).negatives_from(1..3);
        let sent = sampler.sample_edges(&sources, &destinations).unwrap();
        let subgraph = Subgraph::from_message(&sent.to_message()).unwrap();

        let seeds = subgraph.seeds();
        let at = |places: &[i64]| Vec::from_iter(places.iter().map(|&place| seeds[place as usize]));
        let (from, to) = subgraph.positive_pairs().unwrap();
        assert_eq!((&at(from), &at(to)), (&sources, &destinations));
        let (from, to) = subgraph.negative_pairs().unwrap();
        assert_eq!(at(from), Vec::from_iter(sources.iter().flat_map(|&source| [source; 2])));
        assert!(at(to).iter().all(|node| (1..3).contains(node)));
        assert_eq!(BTreeSet::from_iter(seeds).len(), seeds.len());

        let pairs = Vec::from_iter(sources.iter().copied().zip(destinations.iter().copied()));
        for block in subgraph.blocks() {
            for (row, &node) in block.destinations().iter().enumerate() {
                let allowed = graph.in_edges(node).unwrap().filter(|&(source, id)| {
                    !(pairs.contains(&(source, node)) || pairs.contains(&(node, source)))
                        && (!is_weighted || weights[id as usize] > 0.0)
                });
                let allowed = BTreeSet::from_iter(allowed.map(|(_, id)| id));
                let drawn = block.edges().filter(|edge| edge.1 == row).map(|(.., id)| id);
                let drawn = BTreeSet::from_iter(drawn);
                assert!(drawn.is_subset(&allowed), "seed {seed}");
                assert_eq!(drawn.len(), allowed.len().min(fanout), "seed {seed}");
            }
        }
    }
}

#[tokio::test]
async fn sampling_edges_in_the_background_gives_the_same() {
    let sampler = || Sampler::weighted(&dgl_graph().1, &[2, 2], 7).negatives(3);
    let (mut plain, mut background) = (sampler(), sampler());
    for _ in 0..3 {
        let subgraph = background.sample_edges_in_background(&[1, 8], &[0, 9]).await.unwrap();
        assert_eq!(subgraph, plain.sample_edges(&[1, 8], &[0, 9]).unwrap());
    }
}

#[test]
fn wrong_weights_edges_and_pairs_are_named() {
    let (graph, invalid) = (small_graph(), ErrorKind::InvalidInput);
    fails(WeightedGraph::new(&graph, &[1.0; 6]), invalid, &["7 edges", "6 weights"]);
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        let weights = [1.0, 1.0, bad, 1.0, 1.0, 1.0, 1.0];
        fails(WeightedGraph::new(&graph, &weights), invalid, &["weights[2]"]);
    }
    let sampler = || Sampler::new(&graph, &[2], 0);
    fails(sampler().sample_edges(&[0], &[]), invalid, &["1 sources", "0 destinations"]);
    fails(sampler().sample_edges(&[0], &[6]), invalid, &["destinations[0]"]);
    for nodes in [-1..2, 3..3, 0..7] {
        fails(sampler().negatives_from(nodes).sample_edges(&[0], &[1]), invalid, &["0..6"]);
    }
    let too_many = sampler().negatives(usize::MAX).sample_edges(&[0], &[1]);
    fails(too_many, ErrorKind::TooLarge, &["negatives"]);

    fails(small_sample().positive_pairs(), ErrorKind::NotFound, &["positive_pairs"]);
    let with = |pairs| small_sample().with_feature("negative_pairs", pairs);
    fails(with(vec![0_i64, 1].into()).negative_pairs(), invalid, &["two rows"]);
    let past_the_seeds = Tensor::from_vec(&[2, 1], vec![0_i64, 2]).unwrap();
    fails(with(past_the_seeds).negative_pairs(), invalid, &["negative_pairs[1]"]);
}
