//! `tensorduct kv`: running a server, and managing a store.

mod bench;
mod list;
mod serve;
mod snapshots;
mod store;

use tensorduct::{Result, kv::Client};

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
        Command::List { json, store } => list::print(&store.with(list::tables).await?, json),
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
