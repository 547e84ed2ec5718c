//! Lossy encodings, from end to end.

use super::*;

/// Each encoding, its largest error for values within ±1, and its share of the bytes.
const LOSSY: [(Encoding, f32, f64); 3] =
    [(Encoding::F16, 2.5e-4, 0.5), (Encoding::BF16, 2e-3, 0.5), (Encoding::Int8, 4e-3, 0.26)];

fn wave(len: usize) -> Tensor {
    Vec::from_iter((0..len).map(|at| (at as f32).sin())).into()
}

fn worst_error(sent: &Tensor, got: &Tensor) -> f32 {
    assert_eq!(sent.spec(), got.spec());
    let pairs = sent.as_slice::<f32>().unwrap().iter().zip(got.as_slice::<f32>().unwrap());
    pairs.map(|(sent, got)| (sent - got).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

#[tokio::test(start_paused = true)]
async fn encoded_and_exact_tensors_share_a_message() {
    let (mut near, mut far) = pipe(&Cluster::simulated(1, 0.02), Config::default().lanes(2)).await;
    for (encoding, error, _) in LOSSY {
        for len in [0, 1, 127, 129, 32_767, 400_001] {
            let (odd, lossy) =
                (Tensor::from(vec![9_u8; 131_069]), wave(len).with_encoding(encoding).unwrap());
            let sent = Message::from_iter([
                ("a", odd.clone()),
                ("b", lossy.clone()),
                ("c", odd),
                ("d", lossy),
                ("e", wave(50)),
            ]);
            near.send(sent.clone()).await.unwrap();
            let got = far.recv().await.unwrap().unwrap();
            assert_eq!(got.descriptor(), sent.descriptor());
            for ((name, sent), (_, got)) in sent.tensors().zip(got.tensors()) {
                assert_eq!(got.encoding(), Encoding::Exact);
                let close = if sent.encoding() == Encoding::Exact {
                    sent == got
                } else {
                    worst_error(sent, got) <= error
                };
                assert!(close, "{name} of {len} in {encoding}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn fewer_bytes_cross_the_link() {
    let (mut near, mut far) = pipe(&Cluster::simulated(2, 0.0), Config::default()).await;
    for (encoding, _, part) in LOSSY {
        let before = near.stats().bytes_sent();
        near.send(Message::new().with_tensor("x", wave(500_000).with_encoding(encoding).unwrap()))
            .await
            .unwrap();
        far.recv().await.unwrap();
        let sent = (near.stats().bytes_sent() - before) as f64 / 2e6;
        assert!((part * 0.98..part * 1.1).contains(&sent), "{encoding}: {sent}");
    }
}

#[test]
fn only_f32_can_be_encoded() {
    fails(
        Tensor::from(vec![1_i64]).with_encoding(Encoding::Int8),
        ErrorKind::InvalidInput,
        &["int8", "i64"],
    );
    fails("fp8".parse::<Encoding>(), ErrorKind::InvalidInput, &["\"fp8\"", "bf16"]);
}

#[cfg(feature = "kv")]
#[tokio::test(start_paused = true)]
async fn a_table_encodes_only_what_it_is_asked_to() {
    use tensorduct::{DType, kv};

    let cluster = Cluster::simulated(3, 0.0);
    let mut servers = Vec::new();
    for host in 1..3 {
        servers.push(
            kv::Server::serve(
                &cluster.endpoint(host),
                cluster.any_port(host),
                kv::ServerConfig::new(1),
            )
            .await
            .unwrap(),
        );
    }
    let client =
        kv::Client::connect(&cluster.endpoint(9), 0, servers.iter().map(kv::Server::local_addr))
            .await
            .unwrap();
    let exact = client
        .create(kv::TableSpec::new("t", DType::F32, &[4, 100]).rule(kv::Rule::Assign))
        .await
        .unwrap();
    let (ids, rows) = ([3, 0, 2, 1], wave(400).reshape(&[4, 100]).unwrap());
    let is_lossy = |got: Tensor| (1e-4..4e-3).contains(&worst_error(&rows, &got));

    exact.clone().with_push_encoding(Encoding::Int8).unwrap().push(&ids, &rows).await.unwrap();
    assert!(is_lossy(exact.pull(&ids).await.unwrap()));
    exact.push(&ids, &rows.clone().with_encoding(Encoding::Int8).unwrap()).await.unwrap();
    assert!(is_lossy(exact.pull(&ids).await.unwrap()));
    exact.push(&ids, &rows).await.unwrap();
    assert!(is_lossy(
        exact.clone().with_pull_encoding(Encoding::BF16).unwrap().pull(&ids).await.unwrap()
    ));
    assert_eq!(exact.pull(&ids).await.unwrap(), rows);

    let counts = client.create(kv::TableSpec::new("n", DType::I64, &[4])).await.unwrap();
    fails(counts.with_push_encoding(Encoding::F16), ErrorKind::InvalidInput, &["\"n\"", "f32"]);
}
