//! `tensorduct kv snapshots`: the saved versions, through the servers or on the disk.

use std::{path::PathBuf, time::SystemTime};

use serde_json::json;
use tensorduct::{
    Result,
    kv::{SnapshotDirectory, SnapshotVersion},
};

use super::store::Store;
use crate::common::say;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List every version of every snapshot
    List {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Read all of one version and check it, with no server
    Verify {
        /// The snapshot's name
        name: String,
        /// The version to check [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
        /// The directory that the servers keep snapshots in
        #[arg(long, value_name = "DIR")]
        snapshot_dir: PathBuf,
        /// Check only this server's files, where each server has a disk of its own
        #[arg(long, value_name = "ID")]
        server_id: Option<u32>,
    },
    /// Delete one version
    Delete {
        /// The snapshot's name
        name: String,
        /// The version to delete
        #[arg(long, value_name = "N")]
        version: u64,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(clap::Args)]
pub(crate) struct Place {
    /// Use this directory of snapshots, and no server
    #[arg(long, value_name = "DIR", group = "place")]
    snapshot_dir: Option<PathBuf>,
    #[command(flatten)]
    store: Store,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::List { json, place } => {
            let versions = match place.snapshot_dir {
                Some(directory) => SnapshotDirectory::open(directory)?.list()?,
                None => place.store.with(async |kv| kv.snapshots().await).await?,
            };
            list(&versions, json)
        }
        Command::Verify { name, version, snapshot_dir, server_id } => {
            let mut directory = SnapshotDirectory::open(snapshot_dir)?;
            if let Some(id) = server_id {
                directory = directory.server_id(id);
            }
            let found = directory.verify(&name, version)?;
            let verdict = match found.has_checksums() {
                true => "is whole",
                false => "has the right files and shapes, but no checksums to check its values by",
            };
            say(format!("version {} of the snapshot {name:?} {verdict}", found.version()))
        }
        Command::Delete { name, version, place } => {
            match place.snapshot_dir {
                Some(directory) => SnapshotDirectory::open(directory)?.delete(&name, version)?,
                None => {
                    place.store.with(async |kv| kv.delete_snapshot(&name, version).await).await?
                }
            }
            say(format!("deleted version {version} of the snapshot {name:?}"))
        }
    }
}

fn list(versions: &[SnapshotVersion], json: bool) -> Result<()> {
    if json {
        let describe = |version: &SnapshotVersion| {
            let since_1970 = version
                .saved_at()
                .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
            json!({
                "name": version.name(),
                "version": version.version(),
                "newest": version.is_newest(),
                "saved_at": since_1970.map(|time| time.as_secs()),
                "tables": version.tables(),
                "problem": version.problem().map(ToString::to_string),
            })
        };
        return say(json!({"versions": versions.iter().map(describe).collect::<Vec<_>>()}));
    }
    if versions.is_empty() {
        return say("there are no snapshots");
    }
    for version in versions {
        let newest = if version.is_newest() { " (newest)" } else { "" };
        let age = age(version);
        let contents = match version.problem() {
            Some(problem) => format!("cannot be restored: {problem}"),
            None => format!("tables {:?}", version.tables()),
        };
        say(format!(
            "{:?} version {}{newest}{age}: {contents}",
            version.name(),
            version.version()
        ))?;
    }
    Ok(())
}

/// Says which of `versions` a restore of `name` takes, given the `wanted` number or none.
pub(super) fn describe(versions: &[SnapshotVersion], name: &str, wanted: Option<u64>) -> String {
    let is_taken = |found: &&SnapshotVersion| {
        found.name() == name && wanted.map_or(found.is_newest(), |wanted| wanted == found.version())
    };
    let which = versions.iter().find(is_taken);
    let which = which.map(|found| format!(", version {}{}", found.version(), age(found)));
    format!("the snapshot {name:?}{}", which.unwrap_or_default())
}

fn age(version: &SnapshotVersion) -> String {
    let age = version.saved_at().and_then(|time| time.elapsed().ok());
    age.map_or(String::new(), |age| format!(", saved {} ago", indicatif::HumanDuration(age)))
}
