//! Named tensors in memory.

use super::*;

#[tokio::test]
async fn a_server_gets_new_weights_from_the_values_that_changed_and_keeps_its_own_meanwhile() {
    let host = Host::new();
    let named =
        |all: [(&str, Tensor); 5]| Vec::from(all.map(|(name, tensor)| (name.to_owned(), tensor)));
    let frozen = bf16(random(2, MB));
    let old = named([
        ("trained", bf16(random(1, 4 * MB))),
        ("frozen", frozen.clone()),
        ("reshaped", bf16(random(3, 100))),
        ("step", vec![9_i64].into()),
        ("dropped", vec![1_u8].into()),
    ]);
    let new = named([
        ("frozen", bf16(random(2, MB))),
        ("trained", bf16(stepped(random(1, 4 * MB)))),
        ("reshaped", bf16(random(3, 100)).reshape(&[5, 10]).unwrap()),
        ("step", vec![10_i64].into()),
        ("empty", Tensor::zeros(DType::C64, &[0, 3]).unwrap()),
    ]);
    let base = Source::from_tensors(old.clone()).unwrap();
    let source = Source::from_tensors(new.clone()).unwrap().with_base(base).unwrap();
    for (held, most) in [(Vec::new(), 5 * MB + 200), (old, 80_000)] {
        let holds = !held.is_empty();
        let (sender, mut receiver) = host.start(source.clone()).await;
        let (mut got, summary) = receiver.accept().await.unwrap().into_tensors(held).await.unwrap();
        assert!(got == new && summary.bytes_sent() < most as u64, "{summary:?}");
        assert_eq!(
            got[0].1.as_bytes().unwrap().as_ptr() == frozen.as_bytes().unwrap().as_ptr(),
            holds
        );
        assert!(got.remove(1).1.try_into_mut().is_ok());
        assert_eq!(sender.finish().await.unwrap(), [summary]);
    }
}

#[tokio::test]
async fn tensors_and_files_are_not_taken_for_each_other() {
    let host = Host::new();
    let twice = [("x", bf16(vec![])), ("x", bf16(vec![]))];
    fails(Source::from_tensors(twice), ErrorKind::InvalidInput, &["used twice"]);
    let tensors = Source::from_tensors([("../x", bf16(vec![0; 2]))]).unwrap();
    fails(host.try_send(tensors, "copy").await, ErrorKind::Refused, &["takes files"]);

    let (sender, mut receiver) = host.start(host.source("cluster.key").await).await;
    let taken = receiver.accept().await.unwrap().into_tensors([]).await;
    fails(taken, ErrorKind::InvalidInput, &["is sent a file"]);
    fails(sender.finish().await, ErrorKind::Refused, &["is sent a file"]);
}
