//! Three workers feed gradients to one receiver, which replies to each with their sum.

use tensorduct::queue::{Event, Receiver, Sender};
use tensorduct::{ClusterKey, Credentials, Endpoint, Message, Result, Tensor};

const WORKERS: u32 = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let endpoint = Endpoint::new(credentials.clone())?;
    let mut receiver = Receiver::listen(&endpoint, "127.0.0.1:0", WORKERS).await?;

    let mut workers = tokio::task::JoinSet::new();
    for rank in 0..WORKERS {
        let (endpoint, address) = (Endpoint::new(credentials.clone())?, receiver.local_addr());
        workers.spawn(async move {
            let mut sender = Sender::connect(&endpoint, rank, [(0, address)]).await?;
            let grad = Tensor::from(vec![rank as f32; 4]);
            sender.send(0, Message::new().with_tensor("grad", grad)).await?;
            sender.finish();
            while let Some(reply) = sender.recv(0).await? {
                println!("worker {rank} got {:?}", reply.tensor("sum")?.as_slice::<f32>()?);
            }
            sender.close().await
        });
    }

    let mut sum = vec![0.0f32; 4];
    while let Some(event) = receiver.recv().await? {
        if let Event::Message { message, .. } = event {
            let grad = message.tensor("grad")?.as_slice::<f32>()?;
            sum.iter_mut().zip(grad).for_each(|(total, value)| *total += value);
        }
    }
    let reply = Message::new().with_tensor("sum", Tensor::from(sum));
    for rank in 0..WORKERS {
        receiver.reply(rank, reply.clone()).await?;
    }
    receiver.close().await?;
    workers.join_all().await.into_iter().collect()
}
