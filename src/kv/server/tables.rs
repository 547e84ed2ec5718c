//! A server's shards by name, within its memory limit.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use super::{
    config::ServerConfig,
    heavy::{cost, heavy},
    history::History,
    shard::Shard,
};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorSpec,
    budget::{Budget, Share},
    kv::{
        Init,
        number::is_finite,
        protocol::{Create, Delete, Origin, ShardInfo, TableRef, Update},
        snapshot::Parent,
        spec::Definition,
    },
    per_process::random_id,
    sync::lock,
};

/// An optimizer's step takes about as long as copying its gradient this many times.
const OPTIMIZER_COST: usize = 8;

/// What a table costs beyond its rows, so that empty ones are bounded too.
const OVERHEAD: u64 = 1024;

/// The same, with an empty index and a first page of times.
const KEYED_OVERHEAD: u64 = 10 << 10;

pub(super) struct Tables {
    pub(super) config: ServerConfig,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// Held while a table is built, so that two clients do not build it twice.
    pub(super) building: tokio::sync::Mutex<()>,
    /// The names of the latest tables that were deleted, which a save may therefore leave out.
    deleted: Mutex<VecDeque<String>>,
    /// It is taken while `entries` is held, never before.
    pub(super) history: Mutex<History>,
    memory: Arc<Budget>,
}

pub(super) struct Entry {
    pub(super) info: ShardInfo,
    /// The whole table's.
    pub(super) spec: TensorSpec,
    pub(super) shard: Arc<RwLock<Shard>>,
    /// A save shuts this. Pushes wait here, since one that waited for `shard` would block pulls.
    pub(super) gate: RwLock<()>,
    /// These three are the fields of [`ShardInfo`] that change.
    complete: AtomicBool,
    non_finite: AtomicU64,
    pub(super) origin: Mutex<Option<Origin>>,
    _memory: Share,
}

impl Entry {
    pub(super) fn describe(&self) -> ShardInfo {
        ShardInfo {
            complete: self.complete.load(Relaxed),
            non_finite: self.non_finite.load(Relaxed),
            origin: *lock(&self.origin),
            ..self.info.clone()
        }
    }

    /// Waits for any save of it, and then for those who are using it.
    pub(super) async fn lock_to_change(&self) -> OwnedRwLockWriteGuard<Shard> {
        let _open = self.gate.read().await;
        self.shard.clone().write_owned().await
    }

    pub(super) fn cost_of(&self, update: &Update) -> usize {
        let Update::Push(push) = update else { return 0 };
        let factor = if self.info.definition.rule.is_optimizer() { OPTIMIZER_COST } else { 1 };
        cost(push.ids.len(), push.rows.byte_len().saturating_mul(factor))
    }

    /// Counts and logs pushed `rows` that hold a NaN or an infinity, and refuses them if it should.
    pub(super) fn check_finite(&self, rows: &Tensor) -> Result<()> {
        let Definition { name, rule, refuse_non_finite: refuses, .. } = &self.info.definition;
        if !(rule.is_optimizer() || *refuses) || is_finite(rows) {
            return Ok(());
        }
        let count = self.non_finite.fetch_add(1, Relaxed) + 1;
        // A run that has diverged pushes nothing else, and must not flood the log.
        if count.is_power_of_two() {
            tracing::warn!(
                table = name,
                count,
                refused = refuses,
                "a push holds a NaN or an infinity"
            );
        }
        if *refuses {
            return Err(Error::invalid(format!(
                "table {name:?} refuses a push that holds a NaN or an infinity"
            )));
        }
        Ok(())
    }
}

impl Tables {
    pub(super) fn new(config: ServerConfig) -> Self {
        let available = || crate::tensor::available_memory().map(|bytes| bytes / 10 * 9);
        let limit = config.memory_limit.or_else(available).unwrap_or(u64::MAX);
        Self {
            config,
            entries: Mutex::default(),
            building: tokio::sync::Mutex::new(()),
            deleted: Mutex::default(),
            history: Mutex::default(),
            memory: Budget::new(limit),
        }
    }

    /// Makes a shard, unless an equal one exists. Returns it, and whether it is new.
    pub(super) async fn create(
        self: &Arc<Self>,
        Create { definition, rows, init }: Create,
    ) -> Result<(Arc<Entry>, bool)> {
        definition.check()?;
        let _turn = self.building.lock().await;
        let found = lock(&self.entries).get(&definition.name).cloned();
        if let Some(entry) = found {
            let old = &entry.info;
            if old.definition == definition
                && (old.rows == rows || (old.rows.is_empty() && rows.is_empty()))
            {
                entry.complete.fetch_or(init.is_none(), Relaxed);
                return Ok((entry, false));
            }
            let unit =
                |definition: &Definition| if definition.is_keyed() { "buckets" } else { "rows" };
            let show = |definition: &Definition, rows: &Range<usize>| {
                format!("{definition}, {} {rows:?} here", unit(definition))
            };
            let (had, asked) = (show(&old.definition, &old.rows), show(&definition, &rows));
            let text = format!("table {:?} exists as ({had}), not ({asked})", definition.name);
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        let lost = || {
            let text = format!(
                "table {:?} has lost this server's rows, as in a restart; restore or delete it",
                definition.name
            );
            Error::new(ErrorKind::PeerLost, text)
        };
        let init = init.or(rows.is_empty().then_some(Init::Zeros)).ok_or_else(lost)?;
        let this = self.clone();
        let bytes = size_of_shard(&definition, &rows)?;
        let entry = heavy(bytes, move || this.build(definition, rows, init, |_| Ok(()))).await?;
        let name = &entry.info.definition.name;
        let mut entries = lock(&self.entries);
        entries.insert(name.clone(), entry.clone());
        lock(&self.history).note_made(name);
        drop(entries);
        Ok((entry, true))
    }

    /// Makes a shard that is not yet served, and lets `load` fill it. It blocks.
    pub(super) fn build(
        &self,
        definition: Definition,
        rows: Range<usize>,
        init: Init,
        load: impl FnOnce(&mut Shard) -> Result<()>,
    ) -> Result<Arc<Entry>> {
        let name = &definition.name;
        let overhead = if definition.is_keyed() { KEYED_OVERHEAD } else { OVERHEAD };
        let bytes = overhead.saturating_add(size_of_shard(&definition, &rows)? as u64);
        let memory = self.memory.try_take(bytes).map_err(|used| {
            let limit = self.memory.limit();
            let text = format!("table {name:?} needs {bytes} bytes here, and {used} of the memory limit of {limit} are in use");
            Error::new(ErrorKind::TooLarge, text)
        })?;
        let mut shard = Shard::new(&definition, rows.clone(), init, &self.config, &self.memory)
            .map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => error.context(format!("table {name:?}")),
                _ => error,
            })?;
        load(&mut shard)?;
        let spec = definition.check()?;
        let generation = random_id();
        Ok(Arc::new(Entry {
            info: ShardInfo {
                definition,
                rows,
                generation,
                complete: false,
                non_finite: 0,
                origin: None,
            },
            spec,
            shard: Arc::new(RwLock::new(shard)),
            gate: RwLock::new(()),
            complete: AtomicBool::new(false),
            non_finite: AtomicU64::new(0),
            origin: Mutex::new(None),
            _memory: memory,
        }))
    }

    /// Serves `restored`, in place of any of the same names. They came from `versions` of `snapshot`.
    pub(super) fn install_restored(
        &self,
        snapshot: &str,
        versions: Vec<Parent>,
        restored: Vec<Arc<Entry>>,
    ) {
        let names: BTreeSet<_> =
            restored.iter().map(|entry| entry.info.definition.name.clone()).collect();
        let mut replaced = Vec::new();
        let mut entries = lock(&self.entries);
        let mut history = lock(&self.history);
        for entry in restored {
            entry.complete.store(true, Relaxed);
            replaced.extend(entries.insert(entry.info.definition.name.clone(), entry));
        }
        for name in &names {
            history.note_made(name);
        }
        history.note_restored(snapshot, versions, &names);
        drop((history, entries));
    }

    /// The tables are about to be written as `version` of `snapshot`.
    pub(super) fn note_save(&self, snapshot: &str, version: u64) {
        let entries = lock(&self.entries);
        lock(&self.history).note_written(snapshot, version, entries.keys().cloned().collect());
        for entry in entries.values() {
            if let Some(origin) = &mut *lock(&entry.origin) {
                origin.restored = false;
            }
        }
    }

    /// That save has been committed, with a manifest of this `fingerprint` if it is known.
    pub(super) fn note_committed(&self, snapshot: &str, version: u64, fingerprint: Option<u32>) {
        let entries = lock(&self.entries);
        let mut history = lock(&self.history);
        history.note_committed(snapshot, version, fingerprint);
        let saved = history.live_tables(snapshot, version).into_iter().flatten();
        for entry in saved.filter_map(|name| entries.get(name)) {
            *lock(&entry.origin) =
                fingerprint.map(|fingerprint| Origin { fingerprint, restored: false });
        }
    }

    /// Whether a save holds up the pushes to a table, and the calls behind those.
    pub(super) fn is_saving(&self) -> bool {
        lock(&self.entries).values().any(|entry| entry.gate.try_read().is_err())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        lock(&self.entries).contains_key(name)
    }

    pub(super) fn get(&self, TableRef { name, generation }: &TableRef) -> Result<Arc<Entry>> {
        let why = match lock(&self.entries).get(name) {
            Some(entry) if entry.info.generation == *generation => return Ok(entry.clone()),
            Some(_) => "was replaced after it was opened; open it again",
            None => "was deleted",
        };
        Err(Error::new(ErrorKind::NotFound, format!("table {name:?} {why}")))
    }

    pub(super) fn describe(&self, name: Option<&str>) -> Vec<ShardInfo> {
        let entries = lock(&self.entries);
        match name {
            Some(name) => entries.get(name).map(|entry| entry.describe()).into_iter().collect(),
            None => entries.values().map(|entry| entry.describe()).collect(),
        }
    }

    pub(super) async fn delete(&self, Delete { table, unless_complete }: Delete) {
        let _turn = self.building.lock().await;
        let mut entries = lock(&self.entries);
        let same = entries.get(&table.name).is_some_and(|entry| {
            entry.info.generation == table.generation
                && !(unless_complete && entry.complete.load(Relaxed))
        });
        let old = same.then(|| entries.remove(&table.name));
        if same {
            lock(&self.history).note_deleted(&table.name);
        }
        drop(entries);
        if old.is_some() && !unless_complete {
            let mut deleted = lock(&self.deleted);
            deleted.truncate(4095);
            deleted.push_front(table.name);
        }
    }

    pub(super) fn was_deleted(&self, name: &str) -> bool {
        lock(&self.deleted).iter().any(|deleted| deleted == name)
    }
}

fn size_of_shard(definition: &Definition, rows: &Range<usize>) -> Result<usize> {
    let columns = definition.columns(rows)?;
    Ok(columns.iter().map(|(_, spec)| spec.byte_len()).fold(0, usize::saturating_add))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[tokio::test]
    async fn a_server_is_busy_while_a_save_shuts_a_table() {
        let tables = Arc::new(Tables::new(ServerConfig::new(1)));
        let definition = Definition::new("t".into(), DType::F32, &[1]);
        let create = Create { definition, rows: 0..1, init: Some(Init::Zeros) };
        let (entry, _) = tables.create(create).await.unwrap();
        assert!(!tables.is_saving());
        let _shut = entry.gate.write().await;
        assert!(tables.is_saving());
    }
}
