//! The calls between a KV client and its servers. `docs/protocol.md` describes them.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Init, manifest::Manifest, spec::Definition};
use crate::{
    Error, Tensor,
    rpc::{Method, StreamingMethod},
};

/// The most bytes of rows in one push or pull, for each server.
pub(super) const MAX_BATCH_BYTES: usize = 1 << 30;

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
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Selection {
    Ids(Tensor),
    Range(Range<usize>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Barrier {
    pub(crate) ranks: Option<BTreeSet<u32>>,
    pub(crate) timeout: Duration,
    pub(crate) fault: Option<Error>,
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
    /// With each table's index in the manifest.
    Write {
        version: u64,
        tables: Vec<(usize, TableRef)>,
    },
    Commit(Manifest),
    /// Removes the versions before this one.
    Prune(u64),
    /// Removes a version that will never be committed.
    Discard(u64),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReadManifest {
    pub(crate) name: String,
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
}
