//! `tensorduct echo`.

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tensorduct::{
    Error, Listener, Result, Tensor,
    rpc::{Method, Router},
};
use tokio::task::JoinSet;

use crate::common::{Node, Serving};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    serving: Serving,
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
    let endpoint = args.node.endpoint()?;
    let listener = endpoint.listen(&args.serving.listen).await?;
    let router = Router::new(()).method(|_, Echo { tensor, encoding }: Echo| async move {
        tensor.with_encoding(encoding.parse()?)
    });
    let server = router.serve(&endpoint, listener.local_addr()).await?;
    let stop = args.serving.announce(listener.local_addr())?;
    let mut pipes = JoinSet::new();
    let result = tokio::select! {
        result = echo_pipes(listener, &mut pipes) => result,
        () = stop => Ok(()),
    };
    if let Err(error) = server.shutdown().await {
        tracing::info!(%error, "shutting down");
    }
    endpoint.shutdown().await;
    result
}

async fn echo_pipes(mut listener: Listener, pipes: &mut JoinSet<()>) -> Result<()> {
    loop {
        let (send, recv) = listener.accept().await?.split();
        while pipes.try_join_next().is_some() {}
        pipes.spawn(async {
            if let Err(error) = recv.forward(send).await {
                tracing::info!(%error, "an echo ended");
            }
        });
    }
}
