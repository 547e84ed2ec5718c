//! The steps of a program's exit, which `tensorduct._exit` takes in order.

use std::{cell::Cell, sync::atomic::Ordering::SeqCst};

use pyo3::{exceptions::PySystemExit, prelude::*};

use crate::mailbox::mailbox;

thread_local! {
    /// The last stage of the exit in which this thread may wait.
    static LAST_STAGE: Cell<u8> = const { Cell::new(0) };
}

/// Lets this thread's waits go on until the exit has passed `stage`.
#[pyfunction]
pub fn outlast_exit_stage(stage: u8) {
    LAST_STAGE.set(stage);
}

/// From now on, a wait ends its thread quietly unless that outlasts `stage`. The first is 1.
#[pyfunction]
pub fn begin_exit_stage(stage: u8) {
    mailbox().exit_stage.store(stage, SeqCst);
}

/// Whether a group or a KV client that was dropped has yet to close.
#[pyfunction]
pub fn is_closing_dropped() -> bool {
    mailbox().closing.load(SeqCst) > 0
}

/// Begins to close every endpoint, also those that only their pipes keep alive.
#[pyfunction]
pub fn close_endpoints() {
    mailbox().close_endpoints.notify_waiters();
}

/// Whether any endpoint is open, or is still sending its last messages.
#[pyfunction]
pub fn has_open_endpoints() -> bool {
    let mailbox = mailbox();
    mailbox.open_endpoints.load(SeqCst) > 0
        || mailbox.running.load(SeqCst) > mailbox.in_use.load(SeqCst)
}

/// Fails if this thread must end.
pub fn check() -> PyResult<()> {
    if mailbox().exit_stage.load(SeqCst) > LAST_STAGE.get() {
        return Err(PySystemExit::new_err(()));
    }
    Ok(())
}
