//! `tensorduct kv`: running a server, and managing a store.

mod bench;
mod serve;
mod snapshots;
mod store;

use serde_json::json;
use tensorduct::{
    Result,
    kv::{Client, Table},
};

use self::store::Store;
use crate::{common::say, log::tell};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a KV server
    Serve(serve::Args),
    /// Time pulls and pushes against a server of its own
    Bench(bench::Args),
    /// List the tables
    List {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        store: Store,
    },
    /// Save every table as a new version of a snapshot, in the servers' snapshot directory
    Save {
        /// The snapshot's name
        name: String,
        #[command(flatten)]
        store: Store,
    },
    /// Load a snapshot, in place of any tables of the same names
    Restore {
        /// The snapshot's name
        name: String,
        /// The version to load [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
        #[command(flatten)]
        store: Store,
    },
    /// List, verify or delete versions of snapshots
    #[command(subcommand)]
    Snapshots(snapshots::Command),
    /// Ask the servers to shut down
    Shutdown(Store),
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => serve::run(args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::List { json, store } => list(&store.with(tables).await?, json),
        Command::Save { name, store } => save(&name, &store).await,
        Command::Restore { name, version, store } => {
            say(store.with(async |kv| restore(kv, &name, version).await).await?)
        }
        Command::Snapshots(command) => snapshots::run(command).await,
        Command::Shutdown(store) => store.with(async |kv| kv.shutdown_servers().await).await,
    }
}

async fn save(name: &str, store: &Store) -> Result<()> {
    let report = store.with(async |kv| kv.save_with_report(name).await).await?;
    if !report.unrelated_versions().is_empty() {
        tell(format!(
            "warning: these tables did not come from versions {:?} of the snapshot {name:?}, so those are kept; if a \
             restore was missed, run `tensorduct kv restore` with --version, and if you no longer need them, \
             `tensorduct kv snapshots delete`",
            report.unrelated_versions()
        ));
    }
    say(format!("saved the snapshot {name:?} as version {}", report.version()))
}

/// Returns what to say.
async fn restore(kv: &Client, name: &str, version: Option<u64>) -> Result<String> {
    let tables = match version {
        Some(version) => kv.restore_version(name, version).await?,
        None => kv.restore(name).await?,
    };
    // Servers of the first release cannot list versions.
    let versions = kv.snapshots().await.unwrap_or_default();
    Ok(format!(
        "restored {} tables from {}",
        tables.len(),
        snapshots::describe(&versions, name, version)
    ))
}

/// Each table, with how many of its pushes held a NaN or an infinity.
async fn tables(kv: &Client) -> Result<Vec<(Table, u64)>> {
    let mut counted = Vec::new();
    for table in kv.tables().await? {
        let non_finite = table.non_finite_pushes().await?;
        counted.push((table, non_finite));
    }
    Ok(counted)
}

fn list(tables: &[(Table, u64)], json: bool) -> Result<()> {
    if json {
        let describe = |(table, non_finite): &(Table, u64)| {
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
                "non_finite_pushes": non_finite,
            })
        };
        return say(json!({"tables": tables.iter().map(describe).collect::<Vec<_>>()}));
    }
    if tables.is_empty() {
        return say("there are no tables");
    }
    tables.iter().try_for_each(|(table, non_finite)| {
        let shards: Vec<_> =
            table.shards().map(|(server, rows)| format!("{rows:?} on {server}")).collect();
        let poison = match non_finite {
            0 => String::new(),
            count => format!("; {count} pushes held a NaN or an infinity"),
        };
        say(format!(
            "{:?} {}{:?} {:?}, rows {}{poison}",
            table.name(),
            table.dtype(),
            table.shape(),
            table.rule(),
            shards.join(", ")
        ))
    })
}
