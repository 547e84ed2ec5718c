//! A peer of the first release, written out as literal messages. Later releases must serve it.
#![cfg(all(feature = "graph", feature = "rpc", feature = "sim"))]

pub mod common;

use common::Cluster;
use serde::{Deserialize, Serialize};
use tensorduct::{Error, ErrorKind, Message, Tensor, graph, rpc};

#[derive(Serialize, Deserialize)]
struct Pick {
    x: Tensor,
    row: usize,
}

impl rpc::Method for Pick {
    const NAME: &str = "pick";
    type Reply = Tensor;
    type Error = Error;
}

#[tokio::test]
async fn a_call_and_its_answers() {
    let endpoint = Cluster::loopback().endpoint(1);
    let pick = |_, Pick { x, row }| async move {
        x.rows(row..row + 1).map_err(|_| Error::new(ErrorKind::NotFound, "no"))
    };
    let server = rpc::Router::new(()).method(pick).serve(&endpoint, "127.0.0.1:0").await.unwrap();
    let reply = Message::new()
        .with_metadata(&b"\0\0\x81\xa7$tensor\0"[..])
        .with_tensor("", vec![6_u8].into());
    let error = Message::new().with_metadata(&b"\x01\0\x93\xa8NotFound\xa2no\xc0"[..]);
    for (row, expected) in [(1, reply), (2, error)] {
        let request =
            [&b"\0\0\0\0\x10\0\0\0\0\x04pick\0\x82\xa1x\x81\xa7$tensor\0\xa3row"[..], &[row]]
                .concat();
        let mut pipe =
            endpoint.connect_service(server.local_addr(), "tensorduct.rpc").await.unwrap();
        pipe.send(Message::new().with_metadata(request).with_tensor("", vec![5_u8, 6].into()))
            .await
            .unwrap();
        pipe.finish();
        assert_eq!(pipe.recv().await.unwrap(), Some(expected));
    }
}

#[tokio::test]
async fn a_claim_a_subgraph_and_the_end_of_an_epoch() {
    let endpoint = Cluster::loopback().endpoint(1);
    let mut receiver = graph::Receiver::listen(&endpoint, "127.0.0.1:0", 1).await.unwrap();
    let mut pipe =
        endpoint.connect_service(receiver.local_addr(), "tensorduct.graph").await.unwrap();
    pipe.send(Message::new().with_metadata(&b"\0\0\0\0"[..])).await.unwrap();
    assert_eq!(pipe.recv().await.unwrap(), Some(Message::new()));

    let arrays: [(_, &[i64]); 8] = [
        ("indptr", &[0, 0, 1]),
        ("indices", &[0]),
        ("edge_ids", &[0]),
        ("node_mapping", &[7, 9]),
        ("edge_mapping", &[4]),
        ("layer_offsets", &[0, 1, 2]),
        ("flow_offsets", &[0, 1]),
        ("feature/label", &[3]),
    ];
    let subgraph = Message::from_iter(arrays.map(|(name, ids)| (name, ids.to_vec().into())));
    pipe.send(subgraph.with_metadata(&b"\0\x02\0\0\0\0\0\0\0"[..])).await.unwrap();
    pipe.send(Message::new().with_metadata(&b"\x01\x02\0\0\0\0\0\0\0"[..])).await.unwrap();
    let Some(graph::Event::Subgraph { subgraph, .. }) = receiver.recv().await.unwrap() else {
        panic!("no subgraph")
    };
    assert_eq!((subgraph.seeds(), subgraph.feature("label").unwrap().len()), (&[9][..], 1));
    assert!(matches!(receiver.recv().await, Ok(Some(graph::Event::EndOfEpoch { epoch: 2, .. }))));
}
