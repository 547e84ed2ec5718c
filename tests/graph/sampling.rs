//! What the sampler draws.

use std::collections::{BTreeSet, HashMap};

use super::*;

#[test]
fn a_small_sample_has_the_nodeflow_layout() {
    let subgraph = small_sample();
    assert_is_small_sample(&subgraph);
    let blocks: Vec<Vec<_>> = subgraph.blocks().map(|block| block.edges().collect()).collect();
    assert_eq!(blocks, [vec![(0, 1, 1)], vec![(0, 0, 2), (1, 0, 3), (1, 1, 6)]]);
}

/// Small graphs have isolated nodes, loops, repeated edges and repeated seeds. Large ones with few
/// seeds take the sampler's other way of numbering nodes, and dense ones its other way of drawing.
#[test]
fn every_sample_agrees_with_the_edge_list() {
    for seed in 0..400 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (nodes, most) = [(3, 2), (12, 40), (5, 600), (4000, 9000)][seed as usize % 4];
        let graph = random_graph(seed, nodes, rng.random_range(0..most));
        let (sources, destinations) = graph.edges();
        let fanouts: Vec<_> = (0..rng.random_range(0..4))
            .map(|_| [0, 1, 3, 40, Sampler::ALL][rng.random_range(0..5)])
            .collect();
        let (loops, keep, count) = (rng.random(), rng.random(), rng.random_range(0..6));
        let seeds = random_ids(rng, count, nodes);
        let mut sampler = Sampler::new(&graph, &fanouts, seed).self_loops(loops).keep_nodes(keep);
        let subgraph = sampler.sample(&seeds).unwrap();
        assert_eq!(Subgraph::from_message(&subgraph.to_message()).unwrap(), subgraph);
        assert_eq!((subgraph.seeds(), subgraph.blocks().len()), (&*seeds, fanouts.len()));

        for (block, fanout) in subgraph.blocks().zip(fanouts) {
            let kept = if keep { block.destinations() } else { &[] };
            let mut layer = kept.to_vec();
            for (row, &node) in block.destinations().iter().enumerate() {
                let (mut drawn, mut self_edges) = (BTreeSet::new(), 0);
                for (source, _, id) in block.edges().filter(|edge| edge.1 == row) {
                    let source = block.sources()[source];
                    if id == -1 {
                        assert!(loops && source == node && self_edges == 0, "seed {seed}");
                    } else {
                        assert_eq!(
                            (sources[id as usize], destinations[id as usize]),
                            (source, node)
                        );
                        assert!(drawn.insert(id), "seed {seed} drew an edge twice");
                    }
                    self_edges += usize::from(source == node);
                    if !layer.contains(&source) {
                        layer.push(source);
                    }
                }
                let degree = destinations.iter().filter(|&&other| other == node).count();
                assert_eq!(drawn.len(), degree.min(fanout), "seed {seed}");
                assert!(!loops || self_edges > 0, "seed {seed}");
            }
            assert_eq!(block.sources(), layer, "seed {seed}");
        }
    }
}

#[test]
fn a_seed_fixes_the_samples() {
    let graph = random_graph(1, 200, 4000);
    let run = |seed| {
        let mut sampler = Sampler::new(&graph, &[3, 3], seed);
        [(); 2].map(|()| sampler.sample(&[5, 6]).unwrap())
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
    assert_ne!(run(7)[0], run(7)[1]);
}

#[tokio::test]
async fn sampling_in_the_background_gives_the_same_and_a_dropped_call_draws_nothing() {
    let graph = random_graph(1, 20_000, 400_000);
    let sampler = || Sampler::new(&graph, &[9, 9, 9], 7).self_loops(true).keep_nodes(true);
    let (mut plain, mut background, seeds) = (sampler(), sampler(), Vec::from_iter(0..500));
    for _ in 0..3 {
        let first_poll = futures::FutureExt::now_or_never(background.sample_in_background(&seeds));
        if let Some(subgraph) = first_poll {
            assert!(subgraph.unwrap() == plain.sample(&seeds).unwrap());
        }
        fails(background.sample_in_background(&[-1]).await, ErrorKind::InvalidInput, &["seeds[0]"]);
        let subgraph = background.sample_in_background(&seeds).await.unwrap();
        assert!(subgraph == plain.sample(&seeds).unwrap());
    }
}

#[test]
fn a_seed_that_is_no_node_is_refused() {
    let mut sampler = Sampler::new(&small_graph(), &[Sampler::ALL; 2], 0);
    fails(sampler.sample(&[1, 6]), ErrorKind::InvalidInput, &["seeds[1]", "6"]);
    fails(sampler.sample(&[-1]), ErrorKind::InvalidInput, &["seeds[0]"]);
    assert_is_small_sample(&sampler.sample(&[3, 5]).unwrap());
}

/// Counts whole sets, so that neighbours which are drawn together too often are noticed too.
#[test]
fn every_set_of_neighbours_is_as_likely() {
    for (degree, fanout, sets) in [(7, 3, 35), (7, 5, 21), (64, 2, 2016), (70, 2, 2415)] {
        let sources: Vec<_> = (0..degree as i64).collect();
        let graph = Graph::from_edges(degree, &sources, &vec![0; degree]).unwrap();
        let each = 60;
        let subgraph = Sampler::new(&graph, &[fanout], 3).sample(&vec![0; sets * each]).unwrap();
        let mut counts = HashMap::<_, f64>::new();
        for set in subgraph.edge_mapping().chunks(fanout) {
            *counts.entry(BTreeSet::from_iter(set)).or_default() += 1.0;
        }
        assert_eq!(counts.len(), sets);
        let chi_squared: f64 =
            counts.values().map(|count| (count - each as f64).powi(2) / each as f64).sum();
        let freedom = (sets - 1) as f64;
        let deviations = (chi_squared - freedom) / (2.0 * freedom).sqrt();
        assert!(deviations.abs() < 4.0, "{fanout} of {degree}: {deviations} deviations");
    }
}

/// `cora_blocks.json` has what DGL samples. The data set is not ours to ship.
#[test]
#[ignore = "needs TENSORDUCT_CORA, a directory with Cora's edges.csv"]
fn full_samples_of_cora_match_dgl() {
    let directory = std::path::PathBuf::from(std::env::var_os("TENSORDUCT_CORA").unwrap());
    let graph = Graph::load(directory.join("edges.csv"), None).unwrap();
    let reference: serde_json::Value =
        serde_json::from_str(include_str!("cora_blocks.json")).unwrap();
    let ids = |list: &serde_json::Value| serde_json::from_value::<Vec<i64>>(list.clone()).unwrap();
    let sorted = |mut ids: Vec<i64>| {
        ids.sort_unstable();
        ids
    };
    for case in reference["cases"].as_array().unwrap() {
        let mut sampler = Sampler::new(&graph, &[Sampler::ALL; 2], 0).keep_nodes(true);
        let subgraph = sampler.sample(&ids(&case["seeds"])).unwrap();
        for (hop, block) in subgraph.blocks().rev().enumerate() {
            let expected = &case["hops"][hop];
            assert_eq!(sorted(block.destinations().into()), sorted(ids(&expected["dst_nodes"])));
            assert_eq!(sorted(block.sources().into()), ids(&expected["src_nodes"]));
            assert_eq!(
                sorted(block.edges().map(|edge| edge.2).collect()),
                ids(&expected["edge_ids"])
            );
        }
    }
}
