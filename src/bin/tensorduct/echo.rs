//! `tensorduct echo`.

use futures::StreamExt;
use tensorduct::{Listener, Result};
use tokio::task::JoinSet;

use crate::common::{Node, Serving};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let endpoint = args.node.endpoint()?;
    let listener = endpoint.listen(&args.serving.listen).await?;
    let stop = args.serving.announce(listener.local_addr())?;
    let mut pipes = JoinSet::new();
    let result = tokio::select! {
        result = echo_pipes(listener, &mut pipes) => result,
        () = stop => Ok(()),
    };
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
