//! Sends a matrix through an encrypted pipe and gets it back.

use tensorduct::ndarray::{Array2, ArrayView2};
use tensorduct::{ClusterKey, Credentials, Endpoint, Message, Result, Tensor};

#[tokio::main]
async fn main() -> Result<()> {
    // Real nodes share a key file: `Credentials::from_key_file("cluster.key")`.
    let credentials = Credentials::from_key(ClusterKey::generate()?);

    let server = Endpoint::new(credentials.clone())?;
    let mut listener = server.listen("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(async move {
        let mut pipe = listener.accept().await?;
        while let Some(message) = pipe.recv().await? {
            pipe.send(message).await?;
        }
        pipe.close().await
    });

    let client = Endpoint::new(credentials)?;
    let mut pipe = client.connect(address).await?;
    let matrix = Array2::from_shape_fn((2, 3), |(row, column)| (row * 3 + column) as f32);
    let message =
        Message::new().with_metadata("step 7").with_tensor("w", Tensor::try_from(matrix)?);
    pipe.send(message).await?;

    let reply = pipe.recv().await?.expect("the server echoes before it finishes");
    let matrix: ArrayView2<f32> = reply.tensor("w")?.view()?;
    println!("{} echoed\n{matrix}", pipe.peer());

    pipe.close().await?;
    client.shutdown().await;
    Ok(())
}
