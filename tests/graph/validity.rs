//! The rules that graphs and subgraphs must keep.

use super::*;

/// The small sample, with one array replaced.
pub(super) fn with_array(name: &str, array: impl Into<Tensor>) -> Message {
    let (sample, array) = (small_sample().to_message(), array.into());
    let choose = |(key, tensor)| (key, Tensor::clone(if key == name { &array } else { tensor }));
    sample
        .tensors()
        .map(choose)
        .fold(Message::new(), |message, (key, tensor)| message.with_tensor(key, tensor))
}

#[test]
fn a_broken_subgraph_is_refused_with_its_rule() {
    let cases: [(&str, &[i64], &str); 13] = [
        ("indptr", &[0, 0, 0, 3, 1, 4], "indptr"),
        ("indptr", &[0, 0, 0, 1, 4], "one more than node_mapping"),
        ("indptr", &[0, 0, 0, 1, 3, 9], "indptr"),
        ("layer_offsets", &[0, 3, 1, 5], "layer_offsets"),
        ("layer_offsets", &[], "layer_offsets"),
        ("flow_offsets", &[0, 2, 4], "flow_offsets[1] must be indptr[layer_offsets[2]]"),
        ("indices", &[0, 1, 2, 9], "the layer before"),
        ("indices", &[0, 0, 2, 2], "the layer before"),
        ("edge_ids", &[0, 1, 1, 3], "edge_ids"),
        ("edge_ids", &[1, 0, 2, 3], "an edge of its hop"),
        ("node_mapping", &[0, 0, -2, 3, 5], "a node of the parent"),
        ("edge_mapping", &[1, 2, -2, 6], "-1 or an edge"),
        ("edge_mapping", &[1, 2, -1, 6], "must mark a self-loop"),
    ];
    for (name, ids, rule) in cases {
        fails(
            Subgraph::from_message(&with_array(name, ids.to_vec())),
            ErrorKind::InvalidInput,
            &["invalid subgraph", rule],
        );
    }
    let narrow = with_array("indices", vec![0_i32, 1, 2, 2]);
    fails(Subgraph::from_message(&narrow), ErrorKind::InvalidInput, &["indices must be i64"]);
    fails(Subgraph::from_message(&Message::new()), ErrorKind::InvalidInput, &["is missing"]);
}

#[test]
fn a_graph_lists_its_edges_in_id_order() {
    let graph =
        Graph::from_csr(vec![0_i64, 1, 1, 3], vec![2_i64, 1, 0], vec![1_i64, 2, 0]).unwrap();
    assert_eq!(graph.edges(), (vec![0, 2, 1], vec![2, 0, 2]));
    assert_eq!(Graph::from_edges(0, &[], &[]).unwrap().edges(), (vec![], vec![]));
    fails(graph.in_edges(3), ErrorKind::InvalidInput, &["3"]);
}

#[test]
fn a_broken_graph_is_refused_with_its_rule() {
    let csr = |arrays: [&[i64]; 3]| {
        let [indptr, indices, edge_ids] = arrays.map(<[i64]>::to_vec);
        Graph::from_csr(indptr, indices, edge_ids)
    };
    let cases = [
        (csr([&[], &[], &[]]), "indptr"),
        (csr([&[0, 2, 1, 2], &[0, 1], &[0, 1]]), "indptr"),
        (csr([&[0, 1, 2], &[0, 2], &[0, 1]]), "indices[1]"),
        (csr([&[0, 1, 2], &[0, 1], &[1, 1]]), "edge_ids"),
        (csr([&[0, 1, 2], &[0, 1], &[0]]), "edge_ids"),
        (Graph::from_edges(2, &[0, 1], &[1]), "2 sources but 1"),
        (Graph::from_edges(2, &[0], &[-1]), "destinations[0]"),
    ];
    for (result, rule) in cases {
        fails(result, ErrorKind::InvalidInput, &[rule]);
    }
    fails(Graph::from_edges(1 << 50, &[], &[]), ErrorKind::OutOfMemory, &["bytes"]);
}
