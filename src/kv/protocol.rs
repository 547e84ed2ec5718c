//! The calls between a KV client and its servers. `docs/protocol.md` describes them.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    rule::{OptimizerSettings, Setting},
    snapshot::{Manifest, SnapshotVersion},
    spec::{Definition, Init, MAX_BATCH_BYTES, is_default},
};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorSpec,
    barrier::CallNumber,
    rpc::{Method, StreamingMethod},
};

/// What a server says that it speaks. The first release says nothing, which is read as 0.
pub(super) const REVISION: u32 = 1;

/// A client's random name for itself.
pub(crate) type ClientId = [u64; 2];

/// Opens a client's ordered stream of pushes. While it lasts, the client holds its rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Session {
    pub(crate) client: ClientId,
    pub(crate) rank: Option<u32>,
    /// `None` the first time.
    pub(crate) incarnation: Option<u64>,
    /// The client has an outcome for every step up to this one, so none of them may run now.
    pub(crate) settled: u64,
}

/// One step of a session. Steps are numbered from 1, with no gaps.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) number: u64,
    pub(crate) settled: u64,
    pub(crate) push: Option<Push>,
    /// A step has at most one of these two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) change: Option<Change>,
}

/// What a step does to a table.
#[derive(Debug, Clone)]
pub(crate) enum Update {
    Push(Push),
    Change(Change),
}

impl Step {
    pub(super) fn new(number: u64, settled: u64, update: Option<Update>) -> Self {
        let (push, change) = match update {
            Some(Update::Push(push)) => (Some(push), None),
            Some(Update::Change(change)) => (None, Some(change)),
            None => (None, None),
        };
        Self { number, settled, push, change }
    }

    pub(super) fn into_update(self) -> Result<Option<Update>> {
        match (self.push, self.change) {
            (Some(_), Some(_)) => Err(Error::protocol("a step has both a push and a change")),
            (push, change) => Ok(push.map(Update::Push).or(change.map(Update::Change))),
        }
    }
}

impl Update {
    pub(super) fn table(&self) -> &TableRef {
        match self {
            Self::Push(Push { table, .. }) | Self::Change(Change { table, .. }) => table,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) table: TableRef,
    pub(crate) setting: Setting,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Push {
    pub(crate) table: TableRef,
    pub(crate) ids: Tensor,
    pub(crate) rows: Tensor,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// `remembered` says whether the server still knows which steps it has applied.
    Welcome {
        incarnation: u64,
        remembered: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        revision: u32,
    },
    Done {
        number: u64,
        error: Option<Error>,
    },
}

impl StreamingMethod for Session {
    const NAME: &str = "session";
    type Input = Step;
    type Output = Answer;
    type Error = Error;
}

/// One life of one shard. A table that is created or restored gets a new generation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TableRef {
    pub(crate) name: String,
    pub(crate) generation: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ShardInfo {
    pub(crate) definition: Definition,
    pub(crate) rows: Range<usize>,
    pub(crate) generation: u64,
    /// Whether all the table's shards have existed, so that a missing one has been lost.
    pub(crate) complete: bool,
    /// How many pushes have held a NaN or an infinity, where that is looked for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) non_finite: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) origin: Option<Origin>,
}

/// The version that a shard was last saved as or restored from.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// Its manifest's.
    pub(crate) fingerprint: u32,
    /// True from a restore until the next save begins.
    pub(crate) restored: bool,
}

/// A request to one life of a server, to be handled once `client`'s step `after` is applied.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Addressed<T> {
    pub(crate) incarnation: u64,
    pub(crate) client: ClientId,
    pub(crate) after: u64,
    pub(crate) request: T,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Create {
    pub(crate) definition: Definition,
    pub(crate) rows: Range<usize>,
    /// Without it, the shard must exist, and is marked as part of a complete table.
    pub(crate) init: Option<Init>,
}

/// One table, or all.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Describe {
    pub(crate) name: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Delete {
    pub(crate) table: TableRef,
    /// Undoes a failed create, and so spares a table that another client has completed.
    pub(crate) unless_complete: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pull {
    pub(crate) table: TableRef,
    pub(crate) rows: Selection,
    /// The wire code of the reply's encoding.
    pub(crate) encoding: u8,
    /// A keyed table is to make no row.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) peek: bool,
}

/// Asks a shard of a keyed table which of `ids` have rows. The reply has a `bool` for each.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Contains {
    pub(crate) table: TableRef,
    pub(crate) ids: Tensor,
}

/// Asks a shard of a keyed table for some of its ids. `from` is 0, or what the last reply gave.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ListIds {
    pub(crate) table: TableRef,
    pub(crate) from: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CountRows {
    pub(crate) table: TableRef,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReadSettings {
    pub(crate) table: TableRef,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Selection {
    Ids(Tensor),
    Range(Range<usize>),
}

impl Selection {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Ids(ids) => ids.len(),
            Self::Range(rows) => rows.len(),
        }
    }
}

/// The size of `count` rows of a table of `spec`, if they may go to or from one server at once.
pub(super) fn check_batch(spec: &TensorSpec, count: usize) -> Result<usize> {
    let bytes = count.saturating_mul(spec.row_bytes());
    if bytes > MAX_BATCH_BYTES && count > 1 {
        let text = format!(
            "{count} rows are {bytes} bytes, over the {MAX_BATCH_BYTES} of one batch; split it"
        );
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(bytes)
}

/// Asks whether calls are waiting their turn for memory, or may be waiting for a save.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Busy {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Barrier {
    pub(crate) ranks: Option<BTreeSet<u32>>,
    pub(crate) timeout: Duration,
    pub(crate) fault: Option<Error>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) number: Option<CallNumber>,
}

/// Asks for a pass to a shard's shared memory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) table: TableRef,
}

/// Gets a segment from the Unix socket `door`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub(crate) door: String,
    pub(crate) token: [u64; 2],
}

/// A stage of saving the snapshot `name`. The reply is the version that is being saved.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Save {
    pub(crate) name: String,
    pub(crate) stage: Stage,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Stage {
    Begin,
    /// In format 1, as are the next two. With each table's index in the manifest.
    Write {
        version: u64,
        tables: Vec<(usize, TableRef)>,
    },
    Commit(Manifest),
    /// This version is committed, so older ones may go.
    Prune(u64),
    /// Removes a version that will never be committed.
    Discard(u64),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReadManifest {
    pub(crate) name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) version: Option<u64>,
}

/// As [`Stage::Write`], in format 2.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct WriteShards {
    pub(crate) name: String,
    pub(crate) version: u64,
    pub(crate) tables: Vec<(usize, TableRef)>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Written {
    pub(crate) files: Vec<WrittenFile>,
    /// The earlier versions that this server's rows came from.
    pub(crate) sources: BTreeSet<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct WrittenFile {
    pub(crate) checksum: u32,
    /// The shard's, if they are not those that the table was created with.
    pub(crate) settings: Option<OptimizerSettings>,
}

/// For server 0, which completes the manifest and returns it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) name: String,
    pub(crate) manifest: Manifest,
    /// The earlier versions that the rows of all servers came from.
    pub(crate) sources: BTreeSet<u64>,
}

/// Gives each server the committed manifest. The reply lists the older versions that the tables
/// did not come from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Finish {
    pub(crate) name: String,
    pub(crate) manifest: Manifest,
    /// As in [`Commit`].
    pub(crate) sources: BTreeSet<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ListSnapshots {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct DeleteSnapshot {
    pub(crate) name: String,
    pub(crate) version: u64,
}

/// Loads `rows` of each table of a snapshot. The server sends one output when they are loaded,
/// and puts them in place when it gets one input.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Restore {
    pub(crate) name: String,
    pub(crate) manifest: Manifest,
    pub(crate) rows: Vec<Range<usize>>,
}

impl StreamingMethod for Addressed<Restore> {
    const NAME: &str = "restore";
    type Input = ();
    type Output = ();
    type Error = Error;
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Shutdown {}

macro_rules! methods {
    ($($request:ty, $name:literal, $idempotent:literal, $reply:ty;)*) => {$(
        impl Method for Addressed<$request> {
            const NAME: &str = $name;
            const IDEMPOTENT: bool = $idempotent;
            type Reply = $reply;
            type Error = Error;
        }
    )*};
}

methods! {
    // The flag in the reply says whether this call made the shard.
    Create, "create", true, (ShardInfo, bool);
    Describe, "describe", true, Vec<ShardInfo>;
    Delete, "delete", true, ();
    Pull, "pull", true, Tensor;
    Barrier, "barrier", false, ();
    Share, "share", true, Pass;
    Save, "save", false, u64;
    ReadManifest, "manifest", true, Manifest;
    Shutdown, "shutdown", false, ();
    // From revision 1 on.
    Busy, "busy", true, bool;
    Contains, "contains", true, Tensor;
    ListIds, "ids", true, (Tensor, Option<usize>);
    CountRows, "count", true, u64;
    ReadSettings, "settings", true, OptimizerSettings;
    WriteShards, "write", false, Written;
    Commit, "commit", false, Manifest;
    Finish, "finish", true, Vec<u64>;
    ListSnapshots, "snapshots", true, Vec<SnapshotVersion>;
    DeleteSnapshot, "forget", false, ();
}
