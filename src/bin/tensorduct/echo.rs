//! `tensorduct echo`.

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tensorduct::{
    Error, Listener, Pipe, Result, Tensor,
    rpc::{Method, Router},
};
use tokio::task::JoinSet;

use crate::{
    common::{Node, Serving},
    device::Memory,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    serving: Serving,
    /// Where the tensors lie: cpu, cuda or cuda:N
    #[arg(long, value_name = "D", default_value_t)]
    device: Memory,
    #[command(flatten)]
    node: Node,
}

/// The method that `bench --via rpc` calls. Only with replicas does it send a call again.
#[derive(Serialize, Deserialize)]
pub(crate) struct Echo<const IDEMPOTENT: bool = false> {
    pub(crate) tensor: Tensor,
    /// The name of the encoding to reply in.
    pub(crate) encoding: String,
}

impl<const IDEMPOTENT: bool> Method for Echo<IDEMPOTENT> {
    const NAME: &str = "echo";
    const IDEMPOTENT: bool = IDEMPOTENT;
    type Reply = Tensor;
    type Error = Error;
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let memory = args.device;
    memory.check().await?;
    let endpoint = args.node.endpoint()?;
    let listener = endpoint.listen(&args.serving.listen).await?;
    let router = Router::new(()).method(move |_, Echo { tensor, encoding }: Echo| async move {
        memory.take_in(tensor).await?.with_encoding(encoding.parse()?)
    });
    let server = router.serve(&endpoint, listener.local_addr()).await?;
    let stop = args.serving.announce(listener.local_addr())?;
    let mut pipes = JoinSet::new();
    let result = tokio::select! {
        result = echo_pipes(listener, memory, &mut pipes) => result,
        () = stop => Ok(()),
    };
    if let Err(error) = server.shutdown().await {
        tracing::info!(%error, "shutting down");
    }
    endpoint.shutdown().await;
    result
}

async fn echo_pipes(mut listener: Listener, memory: Memory, pipes: &mut JoinSet<()>) -> Result<()> {
    loop {
        let pipe = listener.accept().await?;
        while pipes.try_join_next().is_some() {}
        pipes.spawn(async move {
            if let Err(error) = echo(pipe, memory).await {
                tracing::info!(%error, "an echo ended");
            }
        });
    }
}

async fn echo(mut pipe: Pipe, memory: Memory) -> Result<()> {
    if !memory.is_gpu() {
        let (send, recv) = pipe.split();
        return recv.forward(send).await;
    }
    // The last message's memory is used again, if it fits and has left.
    let mut last: Vec<Tensor> = Vec::new();
    while let Some(offer) = pipe.recv_offer().await? {
        let mut spare = last.into_iter();
        let mut buffers = Vec::new();
        for (_, spec) in offer.descriptor().tensors() {
            match spare.next().filter(|it| it.spec() == spec).map(Tensor::try_into_mut) {
                Some(Ok(buffer)) => buffers.push(buffer),
                _ => buffers.push(memory.zeros(spec).await?),
            }
        }
        let message = offer.accept_into(buffers).await?;
        last = message.tensors().map(|(_, tensor)| tensor.clone()).collect();
        pipe.send(message).await?;
    }
    pipe.close().await
}
