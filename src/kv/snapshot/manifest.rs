//! What one version of a snapshot holds.

use std::{collections::BTreeSet, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind, Result,
    kv::{
        OptimizerSettings,
        spec::{Definition, Placement},
    },
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(in crate::kv) format: Format,
    /// Which save this is. Its files are in a directory of that name.
    pub(in crate::kv) version: u64,
    pub(in crate::kv) servers: usize,
    pub(in crate::kv) tables: Vec<SavedTable>,
    /// In seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::kv) saved_at: Option<u64>,
    /// The earlier versions that these tables came from, of those that were left at the time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::kv) parents: Vec<Parent>,
    /// Its [`fingerprint`](Self::fingerprint) when it was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::kv) checksum: Option<u32>,
}

/// The version of a manifest and of the files that it lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(in crate::kv) struct Format(pub(in crate::kv) u32);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::kv) struct SavedTable {
    #[serde(flatten)]
    pub(in crate::kv) definition: Definition,
    /// In the order of their rows.
    pub(in crate::kv) shards: Vec<SavedShard>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::kv) struct SavedShard {
    pub(in crate::kv) server: usize,
    pub(in crate::kv) rows: Range<usize>,
    /// For other programs. A server builds its paths from numbers alone.
    pub(in crate::kv) file: String,
    /// The CRC-32 of the whole file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::kv) checksum: Option<u32>,
    /// The optimizer's, if they are not those that the table was created with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::kv) settings: Option<OptimizerSettings>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(in crate::kv) struct Parent {
    pub(in crate::kv) version: u64,
    /// Its manifest's fingerprint, where that was known.
    pub(in crate::kv) fingerprint: Option<u32>,
}

impl Format {
    /// With no checksums. It is still written when a client or a server is of the first release.
    pub(in crate::kv) const FIRST: Self = Self(1);
    pub(in crate::kv) const CHECKSUMMED: Self = Self(2);
}

impl Manifest {
    /// Reads a manifest file, looking at its format first.
    pub(in crate::kv) fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Start {
            format: Format,
        }
        let damaged =
            |error| Error::caused(ErrorKind::InvalidInput, "the manifest is damaged", error);
        let Start { format } = serde_json::from_str(json).map_err(damaged)?;
        if format != Format::FIRST && format != Format::CHECKSUMMED {
            return Err(Error::invalid(format!(
                "the snapshot has format {}, and this program reads 1 and 2; upgrade it",
                format.0
            )));
        }
        let manifest: Self = serde_json::from_str(json).map_err(damaged)?;
        manifest.check().map(|()| manifest)
    }

    /// Checks that it is as it was written, and describes whole tables.
    pub(in crate::kv) fn check(&self) -> Result<()> {
        let is_sealed = self.format == Format::CHECKSUMMED || self.checksum.is_some();
        if is_sealed && self.checksum != Some(self.fingerprint()) {
            return Err(Error::invalid("the manifest is damaged: it does not match its checksum"));
        }
        self.check_tables()
    }

    pub(in crate::kv) fn check_tables(&self) -> Result<()> {
        let mut names = BTreeSet::new();
        for SavedTable { definition, shards } in &self.tables {
            definition.check()?;
            definition.check_tiling(shards.iter().map(|shard| &shard.rows))?;
            for settings in shards.iter().filter_map(|shard| shard.settings.as_ref()) {
                let checked = definition.settings().check_next(settings, definition.dtype);
                checked.map_err(|error| error.context(format!("table {:?}", definition.name)))?;
            }
            if !names.insert(&definition.name) {
                return Err(Error::invalid(format!(
                    "the manifest lists table {:?} twice",
                    definition.name
                )));
            }
            if let Some(shard) = shards.iter().find(|shard| shard.server >= self.servers) {
                return Err(Error::invalid(format!("the manifest has no server {}", shard.server)));
            }
        }
        Ok(())
    }

    /// The CRC-32 of its compact JSON without `checksum`, which white space does not change.
    pub(in crate::kv) fn fingerprint(&self) -> u32 {
        let json = serde_json::to_vec(&Self { checksum: None, ..self.clone() });
        crc32fast::hash(&json.expect("every key of a manifest is a string"))
    }

    /// Each shard with its table, and the name of its file.
    pub(in crate::kv) fn files(&self) -> impl Iterator<Item = (&Definition, &SavedShard, String)> {
        self.tables.iter().enumerate().flat_map(move |(index, table)| {
            table.shards.iter().map(move |shard| {
                (&table.definition, shard, file_name(self.version, index, &shard.rows))
            })
        })
    }

    /// For each of `servers` that restore it, its rows of each table.
    pub(in crate::kv) fn place(&self, servers: usize) -> Result<Vec<Vec<Range<usize>>>> {
        let mut rows = vec![Vec::new(); servers];
        for table in &self.tables {
            for (rows, range) in rows.iter_mut().zip(table.place(self.servers, servers)?) {
                rows.push(range);
            }
        }
        Ok(rows)
    }
}

impl SavedTable {
    /// Each server's rows, given how many servers there were `before`.
    fn place(&self, before: usize, servers: usize) -> Result<Vec<Range<usize>>> {
        let rows = self.definition.span();
        match &self.shards[..] {
            [only] if before > 1 => {
                Placement::Server((only.server % servers) as u32).ranges(rows, servers)
            }
            shards if before == servers => {
                // A server with no rows gets the empty range that creating the table would give it.
                let mut end = 0;
                let rows_of = |server| {
                    let shard = shards.iter().find(|shard| shard.server == server);
                    let rows = shard.map_or(end..end, |shard| shard.rows.clone());
                    end = rows.end;
                    rows
                };
                let ranges: Vec<_> = (0..servers).map(rows_of).collect();
                if ranges.iter().map(Range::len).sum::<usize>() != rows {
                    let name = &self.definition.name;
                    return Err(Error::invalid(format!(
                        "the manifest puts two shards of table {name:?} on one server"
                    )));
                }
                Ok(ranges)
            }
            _ => Placement::Even.ranges(rows, servers),
        }
    }
}

/// The file of the table at `index`, relative to its snapshot.
pub(in crate::kv) fn file_name(version: u64, index: usize, rows: &Range<usize>) -> String {
    format!("{version}/table{index}-rows{}-{}.safetensors", rows.start, rows.end)
}
