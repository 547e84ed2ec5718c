//! Getting a table's memory from the system, and giving it back, without harm to the server.
//!
//! The system maps any amount of memory, and finds pages only when they are first written. Left to
//! itself, a table would be accepted and later get the process killed, and its first pushes would
//! stall on page faults.

use std::{
    hint::black_box,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use super::column::Column;
use crate::{Error, ErrorKind, Result, TensorMut, tensor::available_memory};

/// Pages are claimed in steps of this size, since other processes may be claiming theirs. Less
/// than this is not worth a look at the system's counts, or a thread.
const STEP: usize = 32 << 20;

/// The smallest page of any system.
const PAGE: usize = 4096;

/// The bytes of tables that are gone, and that the system does not have back yet.
static BEING_FREED: AtomicU64 = AtomicU64::new(0);

/// Makes the system find every page of `buffers` now. Fails if it has too few.
pub(super) fn claim(buffers: Vec<&mut [u8]>) -> Result<()> {
    let total: usize = buffers.iter().map(|buffer| buffer.len()).sum();
    let mut left = total;
    for step in buffers.into_iter().flat_map(|buffer| buffer.chunks_mut(STEP)) {
        if total >= STEP
            && let Some(usable) = usable()
            && left as u64 > usable
        {
            let usable = usable + (total - left) as u64;
            let text = format!(
                "it needs {total} bytes here, and this host can spare {usable}; free memory or use more servers"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, text));
        }
        left -= step.len();
        if step.len() < STEP {
            touch(step);
            continue;
        }
        // The kernel zeroes each page as it is touched, which is most of the time of a restore.
        let (first, second) = step.split_at_mut(STEP / 2);
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || touch(second)).map(|_| touch(first))
        })?;
    }
    Ok(())
}

/// Fails if the host has too little memory left for a table to grow from `old` bytes to `new`.
/// It looks once in each step, and wants room for the next step and for the calls in flight.
pub(super) fn check_growth(old: u64, new: u64) -> Result<()> {
    let needed = new - old + 4 * STEP as u64;
    if old / STEP as u64 != new / STEP as u64
        && let Some(usable) = usable()
        && needed > usable
    {
        let text = format!("this host can spare only {usable} bytes");
        return Err(Error::new(ErrorKind::OutOfMemory, text));
    }
    Ok(())
}

/// A tenth is left for everything else, as by the default memory limit.
fn usable() -> Option<u64> {
    Some((available_memory()? + BEING_FREED.load(Relaxed)) / 10 * 9)
}

fn touch(memory: &mut [u8]) {
    for page in memory.chunks_mut(PAGE) {
        page[0] = black_box(0);
    }
}

/// Frees `columns` and `rest`, on a thread of their own if they have so many `bytes` that it takes long.
pub(super) fn free(columns: Vec<Column>, rest: impl Send + 'static, bytes: u64) {
    /// Counts in `BEING_FREED` while it lives.
    struct Pending(u64);

    impl Drop for Pending {
        fn drop(&mut self) {
            BEING_FREED.fetch_sub(self.0, Relaxed);
        }
    }

    if bytes < STEP as u64 {
        return;
    }
    BEING_FREED.fetch_add(bytes, Relaxed);
    let pending = Pending(bytes);
    // If no thread can be had, they are freed here after all.
    let _ = thread::Builder::new().name("tensorduct-free".into()).spawn(move || {
        for column in columns {
            match column {
                Column::Private(tensor) => tensor.free_gradually(),
                Column::Paged(pages) => {
                    pages.into_tensors().into_iter().for_each(TensorMut::free_gradually);
                }
                Column::Shared(_) => {}
            }
        }
        drop(rest);
        drop(pending);
    });
}
