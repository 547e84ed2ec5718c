//! Which versions of which snapshots the present tables came from. No I/O.
//!
//! The tables *came from* a version if they were saved as it or restored from it, or if that
//! version's tables came from it in turn. Only such a version is ever deleted unasked. Any other
//! may be the only copy of something: of the weights before a restart, say, which the tables now
//! hold zeros in place of.

use std::collections::{BTreeMap, BTreeSet};

use crate::kv::snapshot::Parent;

/// The generations of some tables. A table that is created or restored gets a new one.
pub(super) type Generations = BTreeSet<u64>;

/// The versions that the tables came from, by snapshot and number.
#[derive(Debug, Default)]
pub(super) struct History(BTreeMap<String, BTreeMap<u64, Source>>);

#[derive(Debug)]
struct Source {
    /// The tables that it stands for. It is forgotten when one of them is replaced.
    tables: Generations,
    /// Whether it is known to have been committed, and then its manifest's fingerprint if known.
    committed: bool,
    fingerprint: Option<u32>,
}

impl History {
    /// `tables` are being written as `version`.
    pub(super) fn note_written(&mut self, name: &str, version: u64, tables: Generations) {
        let source = Source { tables, committed: false, fingerprint: None };
        self.0.entry(name.to_owned()).or_default().insert(version, source);
    }

    pub(super) fn note_committed(&mut self, name: &str, version: u64, fingerprint: Option<u32>) {
        if let Some(source) = self.0.get_mut(name).and_then(|sources| sources.get_mut(&version)) {
            source.committed = true;
            source.fingerprint = source.fingerprint.or(fingerprint);
        }
    }

    /// `tables` were restored from the last of `versions`, and that came from the others.
    pub(super) fn note_restored(
        &mut self,
        name: &str,
        versions: Vec<Parent>,
        tables: &Generations,
    ) {
        for Parent { version, fingerprint } in versions {
            self.note_written(name, version, tables.clone());
            self.note_committed(name, version, fingerprint);
        }
    }

    /// A table was deleted on purpose. Its versions may still go, if another table came from them.
    pub(super) fn note_deleted(&mut self, generation: u64) {
        self.retain(|source| !(source.tables.remove(&generation) && source.tables.is_empty()));
    }

    /// A table was replaced by a restore.
    pub(super) fn note_replaced(&mut self, generation: u64) {
        self.retain(|source| !source.tables.contains(&generation));
    }

    pub(super) fn contains(&self, name: &str, version: u64) -> bool {
        self.0.get(name).is_some_and(|sources| sources.contains_key(&version))
    }

    /// Forgets `version`. Returns whether it was written here and is not known to be committed.
    pub(super) fn forget(&mut self, name: &str, version: u64) -> bool {
        let source = self.0.get_mut(name).and_then(|sources| sources.remove(&version));
        source.is_some_and(|source| !source.committed)
    }

    /// The committed versions before `version`.
    pub(super) fn parents(&self, name: &str, version: u64) -> Vec<Parent> {
        let earlier = self.0.get(name).into_iter().flat_map(|sources| sources.range(..version));
        earlier.filter(|(_, source)| source.committed).map(to_parent).collect()
    }

    /// The versions, committed or not, that are older than the last `keep` that are committed.
    pub(super) fn expired(&self, name: &str, keep: usize) -> Vec<Parent> {
        let Some(sources) = self.0.get(name) else { return Vec::new() };
        let mut committed = sources.iter().rev().filter(|(_, source)| source.committed);
        let oldest_kept = committed.nth(keep - 1).map_or(0, |(&version, _)| version);
        sources.range(..oldest_kept).map(to_parent).collect()
    }

    fn retain(&mut self, mut keep: impl FnMut(&mut Source) -> bool) {
        self.0.retain(|_, sources| {
            sources.retain(|_, source| keep(source));
            !sources.is_empty()
        });
    }
}

fn to_parent((&version, source): (&u64, &Source)) -> Parent {
    Parent { version, fingerprint: source.fingerprint }
}
