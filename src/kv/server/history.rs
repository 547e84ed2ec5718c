//! Which versions of which snapshots the present tables came from. No I/O.
//!
//! The tables *came from* a version if they were saved as it or restored from it, or if that
//! version's tables came from it in turn. Only such a version is ever deleted unasked. Any other
//! may be the only copy of something: of the weights before a restart, say, which the tables now
//! hold zeros in place of.

use std::collections::{BTreeMap, BTreeSet};

use crate::kv::snapshot::Parent;

/// The versions that the tables came from, by snapshot and number.
#[derive(Debug, Default)]
pub(super) struct History(BTreeMap<String, BTreeMap<u64, Source>>);

#[derive(Debug)]
struct Source {
    /// The names of its tables. It is forgotten when another table is made under one of them.
    tables: BTreeSet<String>,
    /// Those of them that have not been deleted. It is forgotten when none is left.
    live: BTreeSet<String>,
    /// Whether it is known to have been committed, and then its manifest's fingerprint if known.
    committed: bool,
    fingerprint: Option<u32>,
}

impl History {
    /// `tables` are being written as `version`.
    pub(super) fn note_written(&mut self, name: &str, version: u64, tables: BTreeSet<String>) {
        let source = Source { live: tables.clone(), tables, committed: false, fingerprint: None };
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
        tables: &BTreeSet<String>,
    ) {
        for Parent { version, fingerprint } in versions {
            self.note_written(name, version, tables.clone());
            self.note_committed(name, version, fingerprint);
        }
    }

    /// A table was deleted on purpose. Its versions may still go, if another table came from them.
    pub(super) fn note_deleted(&mut self, table: &str) {
        self.retain(|source| !(source.live.remove(table) && source.live.is_empty()));
    }

    /// A table was created or restored, and so did not come from any that had its name.
    pub(super) fn note_made(&mut self, table: &str) {
        self.retain(|source| !source.tables.contains(table));
    }

    /// The versions before `version`, committed or not.
    pub(super) fn before(&self, name: &str, version: u64) -> BTreeSet<u64> {
        let earlier = self.0.get(name).into_iter().flat_map(|sources| sources.range(..version));
        earlier.map(|(&version, _)| version).collect()
    }

    /// Forgets the versions before `version` that are not `common` to all servers. Another server's
    /// rows did not come from those.
    pub(super) fn keep_common(&mut self, name: &str, version: u64, common: &BTreeSet<u64>) {
        if let Some(sources) = self.0.get_mut(name) {
            sources.retain(|other, _| *other >= version || common.contains(other));
        }
    }

    /// The tables of `version` that are still live, if they came from it.
    pub(super) fn live_tables(&self, name: &str, version: u64) -> Option<&BTreeSet<String>> {
        Some(&self.0.get(name)?.get(&version)?.live)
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

    /// The versions, committed or not, that are older than the last `keep` committed ones up to
    /// `newest`. Higher numbers do not count, since numbers start again if the files are moved away.
    pub(super) fn expired(&self, name: &str, newest: u64, keep: usize) -> Vec<Parent> {
        let Some(sources) = self.0.get(name) else { return Vec::new() };
        let mut committed = sources.range(..=newest).rev().filter(|(_, source)| source.committed);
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
