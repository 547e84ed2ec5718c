//! Snapshots as they lie on disk. `docs/kv.md` gives the layout. Everything here blocks.

mod directory;
mod folder;
mod manifest;
mod shard_file;

pub use directory::{SnapshotDirectory, SnapshotVersion};
pub(super) use folder::Folder;
pub(crate) use manifest::Manifest;
pub(super) use manifest::{Format, Parent, SavedShard, SavedTable, file_name};
pub(super) use shard_file::{BLOCK_BYTES, ShardWriter, Span, read_shard};
