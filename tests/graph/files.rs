//! Edge lists as people save them.

use super::*;

fn load(text: impl AsRef<[u8]>, nodes: Option<usize>) -> tensorduct::Result<Graph> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Graph::load(&file, nodes)
}

#[test]
fn every_common_form_gives_the_same_graph() {
    let expected = Graph::from_edges(13, &[3, 12, 3], &[1, 0, 1]).unwrap();
    let forms = [
        "3,1\n12,0\n3,1",
        "\u{feff}src,dst\r\n3,1\r\n12,0\r\n3,1\r\n\r\n",
        "source;target\r3;1\r12;0\r3;1\r",
        "# Nodes: 13 Edges: 3\n# FromNodeId\tToNodeId\n3\t1\n12\t0\n3\t1\n",
        "% a comment\n  3   1\n 12   0  # another\n\n  3   1\n",
        "\"a\",\"b\"\n\"3\",\"1\"\n\"12\",\"0\"\n\"3\",\"1\"\n",
        "dst, src\n1, 3\n0, 12\n1, 3\n",
        ",src,dst,weight\n0,3,1,0.5\n1,12,0,0.25\n2,3,1,\n",
        "3 1 {'weight': 2}\n12 0 {}\n3 1 {}\n",
        "3.000e+00 1.000e+00\n1.200e+01 0.000e+00\n3.0 1.0\n",
        "# source -> target\n3 1 7\n12 0 7\n3 1 7\n",
        "# dst,src\n1 3\n0 12\n1 3\n",
        "# edges from papers to the papers they cite\n3 1\n12 0\n3 1\n",
        "start,end,src,dst\n5,6,3,1\n5,7,12,0\n6,9,3,1\n",
        "sep=;\nfrom;to;weight\n3;1;0,5\n12;0;1,5\n3;1;2\n;;\n",
    ];
    for text in forms {
        assert_eq!(load(text, None).unwrap(), expected, "{text:?}");
    }
    let wide: Vec<u8> = forms[1].encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load(wide, None).unwrap(), expected);
}

#[test]
fn nodes_without_edges_are_kept_when_counted() {
    assert_eq!(load("0,1\n", Some(5)).unwrap().num_nodes(), 5);
    assert_eq!(load("src,dst\n", Some(5)).unwrap().num_edges(), 0);
    fails(load("0,1\n5,0\n", Some(5)), ErrorKind::InvalidInput, &["line 2", "0..5"]);
}

#[test]
fn no_edge_vanishes_and_none_is_guessed() {
    let cases = [
        ("0,1\n2,x\n", "line 2"),
        ("0,x\n2,3\n", "line 1"),
        ("0,1\n2\n", "line 2"),
        ("0,1\n2,3,4\n", "line 2"),
        ("0 1 2 3\n1 2\n2 3\n", "line 2"),
        ("0 1 0.5\n12 3", "line 2"),
        ("0,1,\"a\n2,x,b\n3,4,c\n", "not closed"),
        ("0,1\n-2,3\n", "\"-2\" is not a node id"),
        ("0,1\n2.5,3\n", "line 2"),
        ("0;1\n1.000;3\n", "line 2"),
        ("0,5,6\n1,7,8\n2,5,8\n", "counts the lines"),
        ("a,b\nc,d\n", "not an edge"),
        (",node1,node2\n0,3,1\n2,12,0\n", "which columns"),
        ("# dst src\n1 3 0.5\n", "which columns"),
        ("src,dst\n#REF!,1\n2,3\n", "line 2"),
        ("0,1\n#N/A,1\n", "line 2"),
        ("", "no edges"),
        ("%%MatrixMarket matrix\n3 3 1\n1 2\n", "Matrix Market"),
    ];
    for (text, cause) in cases {
        fails(load(text, None), ErrorKind::InvalidInput, &["cannot read the edge list", cause]);
    }
    fails(load("0,99999999999999\n", None), ErrorKind::OutOfMemory, &["nodes"]);
}

#[test]
fn the_reading_names_the_line_of_the_first_edge() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "# a comment\nsrc,dst\n3,1\n12,0\n").unwrap();
    let list = tensorduct::graph::EdgeList::read(&file, &Default::default()).unwrap();
    assert!(list.description().contains("from line 3,"), "{}", list.description());
}
