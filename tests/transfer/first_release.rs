//! One safetensors file, to and from a peer that speaks as the first release's command does.

use tensorduct::Message;

use super::*;

const SERVICE: &str = "tensorduct.file";

#[tokio::test]
async fn it_is_sent_a_safetensors_file_and_nothing_else() {
    let host = Host::new();
    write_model(&host.path("model"), random(1, 5 * MB), "");
    let mut listener = host.endpoint.listen_service("127.0.0.1:0", SERVICE).await.unwrap();
    let address = listener.local_addr();
    let send = async |name| Sender::dial(&host.endpoint, host.source(name).await, address).unwrap();
    for name in ["model", "model/config.json"] {
        fails(send(name).await.finish().await, ErrorKind::Refused, &["first release", "upgrade"]);
    }

    let sender = send("model/model.safetensors").await;
    let mut pipe = listener.accept().await.unwrap();
    let header = pipe.recv().await.unwrap().unwrap().tensor("header").unwrap().to_bytes().unwrap();
    let mut file = safetensors::Header::parse(header).unwrap().as_bytes().to_vec();
    while let Some(message) = pipe.recv().await.unwrap() {
        file.extend(message.tensor("data").unwrap().as_bytes().unwrap());
    }
    assert!(file == fs::read(host.path("model/model.safetensors")).unwrap());
    pipe.send(Message::new()).await.unwrap();
    sender.finish().await.unwrap();
}

#[tokio::test]
async fn its_file_is_taken_if_it_is_whole() {
    let host = Host::new();
    write_model(&host.path("model"), random(1, 100), "");
    let file = fs::read(host.path("model/model.safetensors")).unwrap();
    let (header, data) = file.split_at(file.len() - 100);
    let mut receiver = Receiver::listen(&host.endpoint, "127.0.0.1:0").await.unwrap();
    for blocks in [&[&data[..99]][..], &[data, b"!"], &[&data[..1], &data[1..]]] {
        let mut pipe =
            host.endpoint.connect_service(receiver.local_addr().unwrap(), SERVICE).await.unwrap();
        pipe.send(Message::new().with_tensor("header", header.to_vec().into())).await.unwrap();
        for block in blocks {
            pipe.send(Message::new().with_tensor("data", block.to_vec().into())).await.unwrap();
        }
        pipe.finish();
        let saved = receiver.accept().await.unwrap().save(host.path("copy")).await;
        let is_whole = blocks.concat() == data;
        assert_eq!(
            [saved.is_ok(), pipe.recv().await.is_ok(), host.path("copy").exists()],
            [is_whole; 3]
        );
    }
    host.assert_same("model/model.safetensors", "copy");
}
