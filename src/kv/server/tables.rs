//! A server's shards by name, within its memory limit.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::RwLock;

use super::{ServerConfig, heavy, shard::Shard};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        Init,
        protocol::{Create, Delete, ShardInfo, TableRef},
        spec::Definition,
    },
    sync::lock,
};

/// What a table costs beyond its rows, so that empty ones are bounded too.
const OVERHEAD: u64 = 1024;

pub(super) struct Tables {
    pub(super) config: ServerConfig,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// Held while a table is built, so that two clients do not build it twice.
    pub(super) building: tokio::sync::Mutex<()>,
    /// The names of the latest tables that were deleted, which a save may therefore leave out.
    deleted: Mutex<VecDeque<String>>,
    used: Arc<AtomicU64>,
    limit: u64,
}

pub(super) struct Entry {
    pub(super) info: ShardInfo,
    pub(super) shard: Arc<RwLock<Shard>>,
    /// A save shuts this. Pushes wait here, since one that waited for `shard` would block pulls.
    pub(super) gate: RwLock<()>,
    pub(super) complete: AtomicBool,
    _memory: Reservation,
}

impl Entry {
    pub(super) fn describe(&self) -> ShardInfo {
        ShardInfo { complete: self.complete.load(Relaxed), ..self.info.clone() }
    }
}

struct Reservation(Arc<AtomicU64>, u64);

impl Tables {
    pub(super) fn new(config: ServerConfig) -> Self {
        let available = || crate::tensor::available_memory().map(|bytes| bytes / 10 * 9);
        let limit = config.memory_limit.or_else(available).unwrap_or(u64::MAX);
        Self {
            config,
            entries: Mutex::default(),
            building: tokio::sync::Mutex::new(()),
            deleted: Mutex::default(),
            used: Arc::default(),
            limit,
        }
    }

    /// Makes a shard, unless an equal one exists. Returns it, and whether it is new.
    pub(super) async fn create(
        self: &Arc<Self>,
        Create { definition, rows, init }: Create,
    ) -> Result<(Arc<Entry>, bool)> {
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
            let show = |Definition { dtype, shape, rule, shared, .. }: &Definition,
                        rows: &Range<usize>| {
                format!(
                    "{dtype}{shape:?}{}, {rule:?}, rows {rows:?} here",
                    if *shared { ", shared" } else { "" }
                )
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
        let plan = Shard::plan(&definition, &rows)?;
        let bytes =
            plan.iter().fold(0, |sum: usize, (_, spec)| sum.saturating_add(spec.byte_len()));
        let entry = heavy(bytes, move || this.build(definition, rows, init, |_| Ok(()))).await?;
        self.insert([entry.clone()]);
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
        let plan = Shard::plan(&definition, &rows)?;
        let bytes =
            plan.iter().fold(OVERHEAD, |sum, (_, spec)| sum.saturating_add(spec.byte_len() as u64));
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.limit);
        if let Err(used) = self.used.fetch_update(Relaxed, Relaxed, add) {
            let (name, limit) = (&definition.name, self.limit);
            let text = format!(
                "table {name:?} needs {bytes} bytes here, and {used} of the memory limit of {limit} are in use"
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let memory = Reservation(self.used.clone(), bytes);
        let mut shard = Shard::new(&definition, rows.clone(), init, &self.config)?;
        load(&mut shard)?;
        let info = ShardInfo { definition, rows, generation: rand::random(), complete: false };
        Ok(Arc::new(Entry {
            info,
            gate: RwLock::new(()),
            complete: AtomicBool::new(false),
            shard: Arc::new(RwLock::new(shard)),
            _memory: memory,
        }))
    }

    /// Serves `entries`, in place of any of the same names.
    pub(super) fn insert(&self, entries: impl IntoIterator<Item = Arc<Entry>>) {
        let mut all = lock(&self.entries);
        let old: Vec<_> = entries
            .into_iter()
            .filter_map(|entry| all.insert(entry.info.definition.name.clone(), entry))
            .collect();
        drop(all);
        drop(old);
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

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
