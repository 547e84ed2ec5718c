//! `tensorduct kv`: running a server, and managing a store.

use std::path::PathBuf;

use serde_json::json;
use tensorduct::{
    Address, Hosts, Result,
    kv::{Client, Server, ServerConfig, Table},
};

use crate::{
    common::{Node, Serving, as_client, say},
    kv_bench,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a KV server
    Serve(ServeArgs),
    /// Time pulls and pushes against a server of its own
    Bench(kv_bench::Args),
    /// List the tables
    List {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        store: Store,
    },
    /// Save every table as a snapshot, in the servers' snapshot directory
    Save(SnapshotArgs),
    /// Load a snapshot, in place of any tables of the same names
    Restore(SnapshotArgs),
    /// Ask the servers to shut down
    Shutdown(Store),
}

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    #[command(flatten)]
    serving: Serving,
    /// How many ranks take part in barriers
    #[arg(long, value_name = "N")]
    clients: u32,
    /// Where to keep snapshots [default: refuse them]
    #[arg(long, value_name = "DIR")]
    snapshot_dir: Option<PathBuf>,
    /// The most bytes of tables [default: nine tenths of what is available]
    #[arg(long, value_name = "BYTES")]
    memory_limit: Option<u64>,
    /// Let a client shut this server down
    #[arg(long)]
    allow_shutdown: bool,
    #[command(flatten)]
    node: Node,
}

#[derive(clap::Args)]
pub(crate) struct SnapshotArgs {
    /// The snapshot's name
    name: String,
    #[command(flatten)]
    store: Store,
}

/// The servers of a store.
#[derive(clap::Args)]
pub(crate) struct Store {
    /// The servers, in the order of their ids
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', required_unless_present = "hosts")]
    connect: Vec<Address>,
    /// A host file that lists the servers
    #[arg(long, value_name = "FILE", conflicts_with = "connect")]
    hosts: Option<PathBuf>,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => serve(args).await,
        Command::Bench(args) => kv_bench::run(args).await,
        Command::List { json, store } => {
            list(&store.with(async |kv| kv.tables().await).await?, json)
        }
        Command::Save(SnapshotArgs { name, store }) => {
            store.with(async |kv| kv.save(&name).await).await?;
            say(format!("saved the snapshot {name:?}"))
        }
        Command::Restore(SnapshotArgs { name, store }) => {
            let tables = store.with(async |kv| kv.restore(&name).await).await?;
            say(format!("restored {} tables from the snapshot {name:?}", tables.len()))
        }
        Command::Shutdown(store) => store.with(async |kv| kv.shutdown_servers().await).await,
    }
}

async fn serve(args: ServeArgs) -> Result<()> {
    let mut config = ServerConfig::new(args.clients).allow_shutdown(args.allow_shutdown);
    if let Some(directory) = args.snapshot_dir {
        config = config.snapshot_directory(directory);
    }
    if let Some(bytes) = args.memory_limit {
        config = config.memory_limit(bytes);
    }
    let endpoint = args.node.endpoint()?;
    let server = Server::serve(&endpoint, &args.serving.listen, config).await?;
    tokio::select! {
        () = args.serving.announce(server.local_addr())? => {}
        () = server.shutdown_requested() => {}
    }
    if let Err(error) = server.shutdown().await {
        tracing::info!(%error, "shutting down");
    }
    endpoint.shutdown().await;
    Ok(())
}

impl Store {
    async fn with<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let hosts = self.hosts.as_ref().map(Hosts::load).transpose()?;
        let listed = hosts.as_ref().map_or(&self.connect[..], Hosts::servers);
        let servers =
            listed.iter().map(|address| self.node.server(address)).collect::<Result<Vec<_>>>()?;
        let endpoint = self.node.endpoint()?;
        as_client(&endpoint, async {
            let kv = Client::connect_unranked(&endpoint, servers).await?;
            let done = work(&kv).await?;
            kv.close().await?;
            Ok(done)
        })
        .await
    }
}

fn list(tables: &[Table], json: bool) -> Result<()> {
    if json {
        let describe = |table: &Table| {
            let shards: Vec<_> = table
                .shards()
                .map(|(server, rows)| json!({"server": server, "rows": rows}))
                .collect();
            json!({
                "name": table.name(),
                "dtype": table.dtype(),
                "shape": table.shape(),
                "rule": table.rule(),
                "shared": table.is_shared(),
                "shards": shards,
            })
        };
        return say(json!({"tables": tables.iter().map(describe).collect::<Vec<_>>()}));
    }
    if tables.is_empty() {
        return say("there are no tables");
    }
    tables.iter().try_for_each(|table| {
        let shards: Vec<_> =
            table.shards().map(|(server, rows)| format!("{rows:?} on {server}")).collect();
        say(format!(
            "{:?} {}{:?} {:?}, rows {}",
            table.name(),
            table.dtype(),
            table.shape(),
            table.rule(),
            shards.join(", ")
        ))
    })
}
