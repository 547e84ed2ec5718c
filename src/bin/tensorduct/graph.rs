//! `tensorduct graph`: serving a graph from files.

use std::path::PathBuf;

use tensorduct::{
    Result, Tensor,
    graph::{Domain, Graph, StoreServer, StoreSpec},
    safetensors,
};

use crate::common::{blocking, interrupted, say};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Share a graph with this user's processes on this host, until its workers have gone
    Serve(ServeArgs),
}

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The name that workers attach to
    #[arg(long)]
    name: String,
    /// A text file with one edge on each line, such as 0,1
    #[arg(long, value_name = "FILE")]
    edges: PathBuf,
    /// How many workers will attach
    #[arg(long, value_name = "N")]
    workers: u32,
    /// The number of nodes [default: the node features' rows, or else the largest id plus 1]
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// A safetensors file whose tensors have a row for each node
    #[arg(long, value_name = "FILE")]
    node_features: Option<PathBuf>,
    /// A safetensors file whose tensors have a row for each edge
    #[arg(long, value_name = "FILE")]
    edge_features: Option<PathBuf>,
}

pub(crate) async fn run(Command::Serve(args): Command) -> Result<()> {
    let name = args.name.escape_debug().to_string();
    let server = StoreServer::publish(blocking(|| read(args)).await?).await?;
    let stop = interrupted()?;
    say(format!("listening on {name}"))?;
    tokio::select! {
        outcome = server.wait() => outcome,
        () = stop => Ok(()),
    }
}

fn read(args: ServeArgs) -> Result<StoreSpec> {
    let (of_nodes, of_edges) = (features(args.node_features)?, features(args.edge_features)?);
    let rows = of_nodes.first().and_then(|(_, values)| values.shape().first().copied());
    let mut spec =
        StoreSpec::new(args.name, Graph::load(args.edges, args.nodes.or(rows))?, args.workers);
    for (domain, features) in [(Domain::Node, of_nodes), (Domain::Edge, of_edges)] {
        for (name, values) in features {
            spec = spec.with_feature(domain, name, values);
        }
    }
    Ok(spec)
}

fn features(file: Option<PathBuf>) -> Result<Vec<(String, Tensor)>> {
    file.map_or(Ok(Vec::new()), |file| Ok(safetensors::load(file)?.0))
}
