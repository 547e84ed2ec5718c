//! `tensorduct graph`: reading a graph from files, and serving it.

use std::path::PathBuf;

use serde_json::json;
use tensorduct::{
    Result, Tensor,
    graph::{Domain, EdgeList, EdgeListOptions, StoreServer, StoreSpec},
    safetensors,
};

use crate::{
    common::{blocking, interrupted, invalid, say},
    log::tell,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Share a graph with this user's processes on this host, until its workers have gone
    Serve(ServeArgs),
    /// Show how an edge list is read
    Info {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        edges: EdgeArgs,
    },
}

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The name that workers attach to
    #[arg(long)]
    name: String,
    /// How many workers will attach
    #[arg(long, value_name = "N")]
    workers: u32,
    /// A safetensors file whose tensors have a row for each node
    #[arg(long, value_name = "FILE")]
    node_features: Option<PathBuf>,
    /// A safetensors file whose tensors have a row for each edge
    #[arg(long, value_name = "FILE")]
    edge_features: Option<PathBuf>,
    #[command(flatten)]
    edges: EdgeArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Edge list")]
pub(crate) struct EdgeArgs {
    /// Text with one edge on each line, Matrix Market or .npy, gzipped or not
    #[arg(long, value_name = "FILE")]
    edges: PathBuf,
    /// The number of nodes [default: the node features' rows, or else the largest id plus 1]
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// The columns of the source and the destination: names in the header, or numbers from 0
    #[arg(long, value_name = "SRC,DST")]
    columns: Option<String>,
    /// Ignore the first N lines
    #[arg(long, value_name = "N")]
    skip_lines: Option<usize>,
    /// One row holds all the sources and the next all the destinations, as in PyG's edge_index
    #[arg(long)]
    row_per_end: bool,
    /// Add the reverse of each edge whose reverse is not listed
    #[arg(long)]
    undirected: bool,
    /// Add no reverses, even if the file says that it is undirected
    #[arg(long, conflicts_with = "undirected")]
    directed: bool,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => serve(args).await,
        Command::Info { json, edges } => info(&edges, json),
    }
}

async fn serve(args: ServeArgs) -> Result<()> {
    let name = args.name.escape_debug().to_string();
    let (spec, summary) = blocking(|| read(args)).await?;
    let server = StoreServer::publish(spec).await?;
    let stop = interrupted()?;
    tell(summary);
    say(format!("listening on {name}"))?;
    tokio::select! {
        outcome = server.wait() => outcome,
        () = stop => Ok(()),
    }
}

fn info(args: &EdgeArgs, json: bool) -> Result<()> {
    let list = args.read(None)?;
    let graph = list.to_graph()?;
    let first: Vec<_> = list.sources().iter().zip(list.destinations()).take(3).collect();
    if json {
        return say(json!({
            "nodes": graph.num_nodes(),
            "edges": graph.num_edges(),
            "reverses": list.num_reverses(),
            "read_as": list.description(),
            "first_edges": first,
        }));
    }
    say(summary(&list))?;
    first.iter().enumerate().try_for_each(|(id, (source, destination))| {
        say(format!("edge {id}: {source} -> {destination}"))
    })
}

/// The store's contents, and a line about its graph.
fn read(args: ServeArgs) -> Result<(StoreSpec, String)> {
    let of_nodes = features(args.node_features)?;
    let of_edges = features(args.edge_features)?;
    let list = args.edges.read(rows(&of_nodes))?;
    let listed = list.sources().len() - list.num_reverses();
    if list.num_reverses() > 0 && rows(&of_edges) == Some(listed) {
        return Err(invalid(format!(
            "the edge features have rows for the {listed} listed edges, but not for the {} reverses after them; \
             add those rows, or pass --directed",
            list.num_reverses()
        )));
    }
    let mut spec = StoreSpec::new(args.name, list.to_graph()?, args.workers);
    for (domain, features) in [(Domain::Node, of_nodes), (Domain::Edge, of_edges)] {
        for (name, values) in features {
            spec = spec.with_feature(domain, name, values);
        }
    }
    Ok((spec, summary(&list)))
}

fn summary(list: &EdgeList) -> String {
    let reverses = match list.num_reverses() {
        0 => String::new(),
        count => format!(" ({count} of them added, as reverses)"),
    };
    format!(
        "{} nodes and {} edges{reverses}, read as {}",
        list.num_nodes(),
        list.sources().len(),
        list.description()
    )
}

impl EdgeArgs {
    fn read(&self, default_nodes: Option<usize>) -> Result<EdgeList> {
        let mut options = EdgeListOptions::new().row_per_end(self.row_per_end);
        if let Some(count) = self.nodes.or(default_nodes) {
            options = options.nodes(count);
        }
        if let Some(count) = self.skip_lines {
            options = options.skip_lines(count);
        }
        if self.undirected || self.directed {
            options = options.undirected(self.undirected);
        }
        if let Some(columns) = &self.columns {
            let [source, destination] = columns.split(',').map(str::trim).collect::<Vec<_>>()[..]
            else {
                return Err(invalid(format!(
                    "--columns takes two, as in 0,2 or head,tail, and not {columns:?}"
                )));
            };
            options = match (source.parse(), destination.parse()) {
                (Ok(source), Ok(destination)) => options.columns(source, destination),
                _ => options.named_columns(source, destination),
            };
        }
        EdgeList::read(&self.edges, &options)
    }
}

fn features(file: Option<PathBuf>) -> Result<Vec<(String, Tensor)>> {
    file.map_or(Ok(Vec::new()), |file| Ok(safetensors::load(file)?.0))
}

fn rows(features: &[(String, Tensor)]) -> Option<usize> {
    features.first()?.1.shape().first().copied()
}
