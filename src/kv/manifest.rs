//! What a snapshot holds. `docs/kv.md` gives the layout on disk.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::spec::Definition;
use crate::{Error, Result};

/// The version of the manifest and of the files that it lists.
pub(super) const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) format: u32,
    /// Which save this is. Its files are in a directory of that name.
    pub(super) version: u64,
    pub(super) servers: usize,
    pub(super) tables: Vec<SavedTable>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct SavedTable {
    #[serde(flatten)]
    pub(super) definition: Definition,
    /// In the order of their rows.
    pub(super) shards: Vec<SavedShard>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct SavedShard {
    pub(super) server: usize,
    pub(super) rows: Range<usize>,
    /// For other programs. A server builds its paths from numbers alone.
    pub(super) file: String,
}

impl Manifest {
    /// Reads a manifest file, looking at its format first.
    pub(super) fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Start {
            format: u32,
        }
        let damaged =
            |error| Error::caused(crate::ErrorKind::InvalidInput, "the manifest is damaged", error);
        let Start { format } = serde_json::from_str(json).map_err(damaged)?;
        if format != FORMAT {
            return Err(Error::invalid(format!(
                "the snapshot has format {format}, and this program reads {FORMAT}; upgrade it"
            )));
        }
        let manifest: Self = serde_json::from_str(json).map_err(damaged)?;
        manifest.check().map(|()| manifest)
    }

    pub(super) fn check(&self) -> Result<()> {
        for SavedTable { definition, shards } in &self.tables {
            definition.check()?;
            check_tiling(definition, shards.iter().map(|shard| &shard.rows))?;
            if let Some(shard) = shards.iter().find(|shard| shard.server >= self.servers) {
                return Err(Error::invalid(format!("the manifest has no server {}", shard.server)));
            }
        }
        Ok(())
    }
}

/// The file of the table at `index`, relative to its snapshot.
pub(super) fn file_name(version: u64, index: usize, rows: &Range<usize>) -> String {
    format!("{version}/table{index}-rows{}-{}.safetensors", rows.start, rows.end)
}

/// Checks that `shards`, in order, hold each of a table's rows once.
pub(super) fn check_tiling<'a>(
    definition: &Definition,
    shards: impl IntoIterator<Item = &'a Range<usize>>,
) -> Result<()> {
    let (mut next, total) = (0, definition.shape[0]);
    for rows in shards.into_iter().cloned().chain(std::iter::once(total..total)) {
        if rows.start != next || rows.end < rows.start {
            let (name, row) = (&definition.name, next.min(rows.start));
            return Err(Error::invalid(format!(
                "the shards of table {name:?} do not hold row {row} exactly once"
            )));
        }
        next = rows.end;
    }
    Ok(())
}
