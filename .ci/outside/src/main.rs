//! Uses RPC, the KV store and a subgraph queue as a dependent crate would.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorduct::{ClusterKey, Credentials, DType, Endpoint, Tensor, graph, kv, rpc};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const LOOPBACK: &str = "127.0.0.1:0";

#[derive(Serialize, Deserialize)]
struct Scale {
    values: Tensor,
}

impl rpc::Method for Scale {
    const NAME: &str = "scale";
    type Reply = Tensor;
    type Error = tensorduct::Error;
}

async fn scale(context: rpc::Context<f32>, request: Scale) -> tensorduct::Result<Tensor> {
    let factor = **context.state();
    let scaled = request.values.as_slice::<f32>()?.iter().map(|value| value * factor).collect();
    Tensor::from_vec(request.values.shape(), scaled)
}

async fn call(serving: &Endpoint, calling: &Endpoint) -> Result {
    let server = rpc::Router::new(2.0).method(scale).serve(serving, LOOPBACK).await?;
    let client = rpc::Client::new(calling, server.local_addr())?;

    let values = Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
    let reply = client.call(Scale { values }).await?;
    assert_eq!(reply, Tensor::from_vec(&[2, 2], vec![2.0f32, 4.0, 6.0, 8.0])?);

    Ok(server.shutdown().await?)
}

async fn push_and_pull(serving: &Endpoint, calling: &Endpoint) -> Result {
    let server = kv::Server::serve(serving, LOOPBACK, kv::ServerConfig::new(1)).await?;
    let client = kv::Client::connect(calling, 0, [server.local_addr()]).await?;
    let table = client.create(kv::TableSpec::new("embed", DType::F32, &[4, 2])).await?;

    let rows = Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
    table.push(&[1, 3], &rows).await?.await?;
    table.push(&[3, 0], &rows).await?;
    client.barrier().await?;
    let pulled = table.pull(&[3, 2, 1]).await?;
    assert_eq!(pulled, Tensor::from_vec(&[3, 2], vec![4.0f32, 6.0, 0.0, 0.0, 1.0, 2.0])?);

    client.close().await?;
    Ok(server.shutdown().await?)
}

async fn sample(serving: &Endpoint, calling: &Endpoint) -> Result {
    let parent = graph::Graph::from_edges(4, &[0, 0, 1, 2], &[1, 2, 3, 3])?;
    let mut receiver = graph::Receiver::listen(serving, LOOPBACK, 1)
        .await?
        .expect_parent(parent.num_nodes(), parent.num_edges());
    let mut sender = graph::Sender::connect(calling, 0, [(0, receiver.local_addr())]).await?;
    let mut sampler = graph::Sampler::new(&parent, &[graph::Sampler::ALL; 2], 7);

    // `close` waits for the receiver to take everything, so the two must run together.
    let sending = async {
        sender.send(0, &sampler.sample(&[3])?).await?;
        sender.end_epoch().await?;
        sender.close().await
    };
    let receiving = async {
        let Some(graph::Event::Subgraph { sender: 0, subgraph, .. }) = receiver.recv().await?
        else {
            panic!("expected a subgraph from sender 0");
        };
        assert_eq!(subgraph.seeds(), [3]);
        assert_eq!(subgraph.inputs(), [0]);
        assert_eq!(subgraph.num_edges(), 4);
        assert!(matches!(receiver.recv().await?, Some(graph::Event::EndOfEpoch { epoch: 0, .. })));
        assert!(receiver.recv().await?.is_none());
        Ok(())
    };
    tokio::try_join!(sending, receiving)?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let serving = Endpoint::new(credentials.clone())?;
    let calling = Endpoint::new(credentials)?;

    let checks = async {
        call(&serving, &calling).await?;
        push_and_pull(&serving, &calling).await?;
        sample(&serving, &calling).await
    };
    tokio::time::timeout(Duration::from_secs(60), checks).await??;

    calling.shutdown().await;
    serving.shutdown().await;
    println!("RPC, the KV store and the subgraph queue work");
    Ok(())
}
