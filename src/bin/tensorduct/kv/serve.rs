//! `tensorduct kv serve`.

use std::path::{Path, PathBuf};

use tensorduct::{
    Result,
    kv::{Server, ServerConfig, SnapshotDirectory, StartSnapshot},
};

use crate::{
    common::{Node, Serving},
    log::tell,
};

/// How many snapshots the note at the start names.
const NAMES_SHOWN: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many ranks take part in barriers
    #[arg(long, value_name = "N")]
    clients: u32,
    /// The most bytes of tables [default: nine tenths of what is available]
    #[arg(long, value_name = "BYTES")]
    memory_limit: Option<u64>,
    /// The most bytes of pushes and pulls in flight [default: 1 GiB, or a tenth of what is available]
    #[arg(long, value_name = "BYTES")]
    call_memory: Option<u64>,
    /// Let a client shut this server down
    #[arg(long)]
    allow_shutdown: bool,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    snapshots: SnapshotArgs,
    #[command(flatten)]
    node: Node,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Snapshots")]
struct SnapshotArgs {
    /// Where to keep snapshots [default: refuse them]
    #[arg(long, value_name = "DIR")]
    snapshot_dir: Option<PathBuf>,
    /// How many versions of a snapshot to keep. Those of another training run are always kept [default: 3]
    #[arg(long, value_name = "N", requires = "snapshot_dir", value_parser = clap::value_parser!(u32).range(1..))]
    keep_snapshots: Option<u32>,
    /// Start with the tables of this snapshot, or fail
    #[arg(long, value_name = "NAME", requires = "snapshot_dir")]
    restore: Option<String>,
    /// The version to restore [default: the newest]
    #[arg(long, value_name = "N", requires = "restore")]
    version: Option<u64>,
    /// Which of the store's servers this is, from 0; needed to restore unless there is only one
    #[arg(long, value_name = "ID", requires = "restore")]
    server_id: Option<u32>,
    /// How many servers the store has now [default: as many as saved the snapshot]
    #[arg(long, value_name = "N", requires = "restore")]
    servers: Option<u32>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let endpoint = args.node.endpoint()?;
    let server = Server::serve(&endpoint, &args.serving.listen, args.config()).await?;
    if let Some(directory) = &args.snapshots.snapshot_dir {
        tell_of_snapshots(directory, &args.snapshots);
    }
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

impl Args {
    fn config(&self) -> ServerConfig {
        let mut config = ServerConfig::new(self.clients).allow_shutdown(self.allow_shutdown);
        if let Some(bytes) = self.memory_limit {
            config = config.memory_limit(bytes);
        }
        if let Some(bytes) = self.call_memory {
            config = config.call_memory(bytes);
        }
        if let Some(directory) = &self.snapshots.snapshot_dir {
            config = config.snapshot_directory(directory);
        }
        if let Some(count) = self.snapshots.keep_snapshots {
            config = config.keep_snapshots(count as usize);
        }
        if let Some(start) = self.snapshots.start() {
            config = config.restore(start);
        }
        config
    }
}

impl SnapshotArgs {
    fn start(&self) -> Option<StartSnapshot> {
        let mut start = StartSnapshot::new(self.restore.as_ref()?);
        if let Some(version) = self.version {
            start = start.version(version);
        }
        if let Some(id) = self.server_id {
            start = start.server_id(id);
        }
        if let Some(count) = self.servers {
            start = start.servers(count);
        }
        Some(start)
    }
}

/// Says what was restored. A server that starts empty beside snapshots has often been restarted by mistake.
fn tell_of_snapshots(directory: &Path, args: &SnapshotArgs) {
    let versions = match SnapshotDirectory::open(directory).and_then(|snapshots| snapshots.list()) {
        Ok(versions) => versions,
        Err(error) => return tell(format!("warning: {error}")),
    };
    if let Some(name) = &args.restore {
        return tell(format!(
            "restored {}",
            super::snapshots::describe(&versions, name, args.version)
        ));
    }
    let mut names: Vec<_> =
        versions.iter().map(|version| format!("{:?}", version.name())).collect();
    names.dedup();
    if names.len() > NAMES_SHOWN {
        names.splice(NAMES_SHOWN.., ["and more".to_owned()]);
    }
    if !names.is_empty() {
        tell(format!(
            "note: this server starts with no tables, but {directory:?} holds snapshots: {}; to go on from one, \
             run `tensorduct kv restore NAME` or start with --restore NAME",
            names.join(", ")
        ));
    }
}
