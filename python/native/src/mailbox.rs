//! What network threads leave for a Python thread to do.

use std::sync::{
    Arc, LazyLock, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use arc_swap::ArcSwap;
use dlpark::python::ImportedDlpack;
use pyo3::prelude::*;

use crate::{lock, log::Log};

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

/// How many networks have a thread, and how many of those are still in use.
#[pyfunction]
pub fn running_networks() -> (usize, usize) {
    let mailbox = mailbox();
    (mailbox.running.load(SeqCst), mailbox.in_use.load(SeqCst))
}

/// For a forked child. A thread of the parent's may have been using the mailbox that it inherits.
#[pyfunction]
pub fn forget_parent() {
    std::mem::forget(MAILBOX.swap(Arc::default()));
}
