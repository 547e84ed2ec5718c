//! What network threads and Python threads leave for each other. Each process has its own.

use std::sync::{
    Arc, LazyLock, Mutex,
    atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst},
};

use arc_swap::ArcSwap;
use dlpark::python::ImportedDlpack;
use pyo3::prelude::*;
use tokio::sync::Notify;

use crate::lock;

static MAILBOX: LazyLock<ArcSwap<Mailbox>> = LazyLock::new(ArcSwap::default);

#[derive(Default)]
pub struct Mailbox {
    /// Python's tensors that are no longer needed. To free one takes the GIL.
    discarded: Mutex<Vec<ImportedDlpack>>,
    pub log: Mutex<Log>,
    /// How many networks have a thread.
    pub running: AtomicUsize,
    /// How many of those still have a handle. The others are finishing their work.
    pub in_use: AtomicUsize,
    /// How many groups and KV clients have been dropped, and have yet to close.
    pub closing: AtomicUsize,
    pub open_endpoints: AtomicUsize,
    pub close_endpoints: Arc<Notify>,
    /// 0 until the exit begins.
    pub exit_stage: AtomicU8,
}

/// An event's level, its time in seconds since 1970, and its text.
pub type Line = (i32, f64, String);

#[derive(Default)]
pub struct Log {
    pub lines: Vec<Line>,
    pub dropped: u64,
}

pub fn mailbox() -> Arc<Mailbox> {
    MAILBOX.load_full()
}

pub fn discard(tensor: ImportedDlpack) {
    lock(&MAILBOX.load().discarded).push(tensor);
}

#[pyfunction]
pub fn free_discarded(_attached: Python<'_>) {
    let discarded = std::mem::take(&mut *lock(&MAILBOX.load().discarded));
    drop(discarded);
}

/// How many networks have a thread.
#[pyfunction]
pub fn running_networks() -> usize {
    mailbox().running.load(SeqCst)
}

/// For a forked child. A thread of the parent's may have been using the mailbox that it inherits.
#[pyfunction]
pub fn forget_parent() {
    std::mem::forget(MAILBOX.swap(Arc::default()));
}
