//! Properties of the subgraph decoder and the edge-list reader.

use std::collections::BTreeSet;

use arbitrary::Unstructured;

use crate::{
    Message, Tensor,
    graph::{EdgeList, EdgeListOptions, Graph, Sampler, Subgraph},
};

/// A sample is valid. With a few entries changed, it is refused or can be walked without a panic.
pub(super) fn subgraph(data: &[u8]) {
    let _ = damage(&mut Unstructured::new(data));
}

fn damage(input: &mut Unstructured) -> arbitrary::Result<()> {
    let nodes = input.int_in_range(1..=12)?;
    let (edges, seeds, hops) =
        (input.int_in_range(0..=24)?, input.int_in_range(0..=4)?, input.int_in_range(0..=3)?);
    let mut ids = |count| {
        (0..count).map(|_| input.int_in_range(0..=nodes - 1)).collect::<Result<Vec<i64>, _>>()
    };
    let graph = Graph::from_edges(nodes as usize, &ids(edges)?, &ids(edges)?).unwrap();
    let (seeds, fanouts) =
        (ids(seeds)?, ids(hops)?.into_iter().map(|id| id as usize).collect::<Vec<_>>());
    let sampler = Sampler::new(&graph, &fanouts, 0).self_loops(input.arbitrary()?);
    let sample = sampler.keep_nodes(input.arbitrary()?).sample(&seeds).unwrap();
    let message = sample.to_message();
    assert_eq!(Subgraph::from_message(&message).unwrap(), sample);

    let mut arrays: Vec<_> = message
        .tensors()
        .map(|(name, ids)| (name, ids.as_slice::<i64>().unwrap().to_vec()))
        .collect();
    while !input.is_empty() {
        let which = input.choose_index(arrays.len())?;
        let array = &mut arrays[which].1;
        let at = input.int_in_range(0..=array.len())?;
        match input.int_in_range(0..=3)? {
            0 => array.truncate(at),
            1 if at < array.len() => array[at] = input.arbitrary()?,
            2 if at < array.len() => array[at] = input.arbitrary::<i8>()?.into(),
            _ => array.insert(at, input.arbitrary::<i8>()?.into()),
        }
    }
    let message = arrays
        .into_iter()
        .fold(Message::new(), |message, (name, ids)| message.with_tensor(name, Tensor::from(ids)));
    match Subgraph::from_message(&message) {
        Ok(subgraph) => walk(&subgraph),
        Err(error) => assert!(error.to_string().starts_with("invalid subgraph: ")),
    }
    Ok(())
}

fn walk(subgraph: &Subgraph) {
    assert_eq!(subgraph.layers().map(<[i64]>::len).sum::<usize>(), subgraph.num_nodes());
    assert_eq!(subgraph.layers().next_back(), Some(subgraph.seeds()));
    assert_eq!(subgraph.edge_ids().iter().collect::<BTreeSet<_>>().len(), subgraph.num_edges());
    let mut edges = 0;
    for block in subgraph.blocks() {
        for (source, destination, id) in block.edges() {
            let ends = [block.sources()[source], block.destinations()[destination]];
            assert!(ends[0] >= 0 && ends[1] >= 0 && (id >= 0 || id == -1 && ends[0] == ends[1]));
            edges += 1;
        }
    }
    assert_eq!(edges, subgraph.num_edges());
}

/// A text file is refused in one line, or lists edges between its nodes that survive being written
/// out. Its length picks the options.
pub(super) fn edge_list(data: &[u8]) {
    // The .npy parser is a library's, and takes exponential time over nested brackets.
    if data.starts_with(b"\x93NUMPY") {
        return;
    }
    let plain = EdgeListOptions::new();
    let options = match data.len() % 8 {
        0 => plain.clone().row_per_end(true),
        1 => plain.clone().skip_lines(1).undirected(true),
        2 => plain.clone().columns(2, 0),
        3 => plain.clone().named_columns("a", "b"),
        _ => plain.clone(),
    };
    let list = match EdgeList::parse(data, &options) {
        Ok(list) => list,
        Err(error) => return assert!(!error.to_string().contains(char::is_control)),
    };
    assert_eq!(list.sources().len(), list.destinations().len());
    let mut text = String::from("\u{feff}dst;src\r\n");
    for (source, destination) in list.sources().iter().zip(list.destinations()) {
        assert!([source, destination].iter().all(|id| (0..list.num_nodes() as i64).contains(id)));
        text += &format!("{destination};{source}\r\n");
    }
    let again = EdgeList::parse(text.as_bytes(), &plain).unwrap();
    assert_eq!((again.sources(), again.destinations()), (list.sources(), list.destinations()));
}
