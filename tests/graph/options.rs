//! Edge lists that say what they are, and options for those that do not.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tensorduct::graph::{EdgeList, EdgeListOptions};

use super::*;

type Edges = Vec<(i64, i64)>;

fn read(bytes: impl AsRef<[u8]>, options: EdgeListOptions) -> tensorduct::Result<(usize, Edges)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let list = EdgeList::read(&file, &options)?;
    let edges = list.sources().iter().copied().zip(list.destinations().iter().copied());
    Ok((list.num_nodes(), edges.collect()))
}

fn plain() -> EdgeListOptions {
    EdgeListOptions::new()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A file as `numpy.save` writes it.
fn npy(dtype: &str, fortran: bool, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': {shape}, }}");
    let start = b"\x93NUMPY\x01\x00\x76\x00".iter().copied();
    start.chain(format!("{header:117}\n").into_bytes()).chain(data).collect()
}

fn longs(values: &[i64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn a_file_that_says_what_it_is_is_read_as_that() {
    let path: &[_] = &[(1, 0), (2, 1)];
    let both_ways: &[_] = &[(1, 0), (2, 1), (0, 1), (1, 2)];
    let cases = [
        ("%%MatrixMarket matrix coordinate real general\n% c\n5 5 2\n2 1 0.5\n3 2 -1\n", 5, path),
        ("%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n", 3, both_ways),
        ("% sym unweighted\n% 2 3 3\n1 0\n2 1\n", 3, both_ways),
        ("% asym unweighted\n1 0\n2 1\n", 3, path),
        ("# Undirected graph: a.txt\n# FromNodeId\tToNodeId\n1\t0\n2\t1\n", 3, both_ways),
        ("Source,Target,Type\n1,0,Undirected\n2,1,Undirected\n", 3, both_ways),
        ("Source,Target,Type\n1,0,Directed\n2,1,Undirected\n", 3, &[(1, 0), (2, 1), (1, 2)]),
        ("Source,Target,Type,Label\n1,0,Undirected\n2,1,Undirected\n", 3, both_ways),
        ("1\t0\t\"Hello\n\n2\t1\tbye\"\n", 3, path),
        ("1,0,x\n2,1,\"a\\\"\"", 3, path),
        ("a,b,weight\n2,1,7\n1,0,7\n", 3, &[(2, 1), (1, 0)]),
        ("1.0e6,0\n2,1.0E5\n", 1_000_001, &[(1_000_000, 0), (2, 100_000)]),
        ("head,relation,tail\n1,7,0\n2,7,1\n", 3, path),
        ("subject\tpredicate\tobject\n1\tcites\t0\n2\tcites\t1\n", 3, path),
        ("Source,Target,When\n1,0,Mon Jan 06 09:30 2020\n2,1,Tue Jan 07 10:15 2020\n", 3, path),
        ("src,dst,note\n1,0,\"a, b\nc\"\n2,1,\"say \"\"d\"\"\"\n", 3, path),
        ("\"from\",\"to\"\n1e+05,0\n2,2e+05\n", 200_001, &[(100_000, 0), (2, 200_000)]),
    ];
    for (text, nodes, edges) in cases {
        for bytes in [text.as_bytes().to_vec(), gzip(text), text.replace('\n', "\r\n").into()] {
            assert_eq!(read(bytes, plain()).unwrap(), (nodes, edges.to_vec()), "{text:?}");
        }
    }
}

#[test]
fn an_ambiguous_file_is_refused_and_the_option_that_is_named_settles_it() {
    let rows = "4,4,1,2,3\n2,1,3,3,0\n";
    let counted = "4 3\n0 1\n1 2\n2 3\n";
    let indexed = "0,5,6\n1,7,8\n2,5,8\n";
    let cases: [(_, _, _, &[_]); 16] = [
        (",0,1\n0,5,1\n1,3,2\n", "columns", plain().columns(1, 2), &[(5, 1), (3, 2)]),
        ("rating,user,item\n4,1,5\n", "columns", plain().columns(1, 2), &[(1, 5)]),
        (
            "V1,V2,V3\n4,4,1\n2,1,3\n",
            "row_per_end",
            plain().row_per_end(true),
            &[(4, 2), (4, 1), (1, 3)],
        ),
        (
            "edge_index\n4,4,1\n2,1,3\n",
            "row_per_end",
            plain().row_per_end(true),
            &[(4, 2), (4, 1), (1, 3)],
        ),
        (
            "0,1,2,3\n4,4,1,0\n2,1,3,1\n",
            "row_per_end",
            plain().row_per_end(true).skip_lines(1),
            &[(4, 2), (4, 1), (1, 3), (0, 1)],
        ),
        ("nodes edges\n3 2\n0 1\n1 2\n", "skip_lines", plain().skip_lines(2), &[(0, 1), (1, 2)]),
        ("2 1\n0 1\n1 0\n", "skip_lines", plain().skip_lines(1), &[(0, 1), (1, 0)]),
        ("e1,relation_type,e2\n4,0,5\n", "columns", plain().columns(0, 2), &[(4, 5)]),
        (rows, "row_per_end", plain().row_per_end(true), &[(4, 2), (4, 1), (1, 3), (2, 3), (3, 0)]),
        (rows, "columns", plain().columns(0, 1), &[(4, 4), (2, 1)]),
        (counted, "skip_lines", plain().skip_lines(1), &[(0, 1), (1, 2), (2, 3)]),
        (counted, "skip_lines", plain().skip_lines(0), &[(4, 3), (0, 1), (1, 2), (2, 3)]),
        (indexed, "columns", plain().columns(1, 2), &[(5, 6), (7, 8), (5, 8)]),
        ("3\n0 1\n1 2\n", "skip_lines", plain().skip_lines(1), &[(0, 1), (1, 2)]),
        ("year,a,b\n1999,4,5\n", "columns", plain().named_columns("B", "a"), &[(5, 4)]),
        ("% bip unweighted\n1 1\n2 1\n", "columns", plain().columns(0, 1), &[(1, 1), (2, 1)]),
    ];
    for (text, option, stated, edges) in cases {
        let option = format!("EdgeListOptions::{option}");
        fails(read(text, plain()), ErrorKind::InvalidInput, &[&option]);
        assert_eq!(read(text, stated).unwrap().1, edges, "{text:?}");
    }
}

#[test]
fn quoted_text_whose_lines_look_like_edges_is_refused() {
    for text in ["0,1,\"see\n7,8,9 here\"\n2,3,c\n", "0;1;\"see\n7;8;9\n5;6;x\"\n"] {
        fails(read(text, plain()), ErrorKind::InvalidInput, &["opens on line 1 and closes"]);
    }
    assert_eq!(read("0,1,\"see\n7,8,x\n", plain()).unwrap().1, [(0, 1), (7, 8)]);
}

#[test]
fn undirected_adds_only_the_reverses_that_are_missing() {
    let edges = read("0,1\n1,0\n2,2\n0,1\n3,1\n", plain().undirected(true)).unwrap().1;
    assert_eq!(edges, [(0, 1), (1, 0), (2, 2), (0, 1), (3, 1), (1, 0), (1, 3)]);
    assert_eq!(read("% sym unweighted\n1 2\n", plain().undirected(false)).unwrap().1, [(1, 2)]);
}

#[test]
fn a_numpy_array_is_read_in_either_layout_and_order() {
    let (by_edge, by_end) = ([3, 1, 12, 0, 4, 2], [3, 12, 4, 1, 0, 2]);
    let files = [
        npy("<i8", false, "(3, 2)", longs(&by_edge)),
        npy("<i8", false, "(2, 3)", longs(&by_end)),
        npy("<i8", true, "(3, 2)", longs(&by_end)),
        npy("<i8", true, "(2, 3)", longs(&by_edge)),
        npy(">i4", false, "(3, 2)", by_edge.into_iter().flat_map(|id| (id as i32).to_be_bytes())),
        npy("<f8", false, "(3, 2)", by_edge.into_iter().flat_map(|id| (id as f64).to_le_bytes())),
        gzip(npy("|u1", false, "(2, 3)", by_end.map(|id| id as u8))),
    ];
    for file in files {
        assert_eq!(read(file, plain()).unwrap(), (13, vec![(3, 1), (12, 0), (4, 2)]));
    }
    let by_rows = npy("<i8", false, "(2, 3)", longs(&by_end));
    assert_eq!(read(by_rows, plain().columns(1, 0)).unwrap().1, [(1, 3), (0, 12), (2, 4)]);
    let square = npy("<i8", false, "(2, 2)", longs(&[1, 2, 3, 4]));
    fails(read(&square, plain()), ErrorKind::InvalidInput, &["row_per_end"]);
    assert_eq!(read(&square, plain().row_per_end(true)).unwrap().1, [(1, 3), (2, 4)]);
}

#[test]
fn a_file_that_is_cut_short_or_an_option_that_does_not_fit_is_refused() {
    let zipped = gzip("0,1\n".repeat(1000));
    let market = "%%MatrixMarket matrix coordinate pattern general\n";
    let cases = [
        (zipped[..zipped.len() - 3].to_vec(), plain(), "gzip"),
        (npy("<i8", false, "(3, 2)", longs(&[1; 5])), plain(), "cut short"),
        (npy("<i8", false, "(9999999999999, 2)", []), plain(), "cut short"),
        (npy("<i8", false, "(3, 2)", longs(&[0, 1, 2, -1, 3, 4])), plain(), "edge 1"),
        (npy("<i8", false, "(3,)", longs(&[1; 3])), plain(), "shape"),
        (format!("{market}3 3 2\n1 2\n").into(), plain(), "promise 2 entries"),
        (format!("{market}3 3 1\n0 2\n").into(), plain(), "line 3"),
        (format!("{market}3 4 1\n1 4\n").into(), plain(), "3 by 4"),
        ("0,1\n1.23457e+06,2\n".into(), plain(), "line 2"),
        ("0,1,2\n3,4\n".into(), plain().row_per_end(true), "3 sources"),
        ("0,1\n".into(), plain().columns(0, 2), "only 2 columns"),
        ("0,1\n".into(), plain().columns(1, 1), "twice"),
        ("a,b\n0,1\n".into(), plain().named_columns("a", "c"), "\"c\""),
    ];
    for (bytes, options, cause) in cases {
        fails(read(bytes, options), ErrorKind::InvalidInput, &[cause]);
    }
}
