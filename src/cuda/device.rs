//! The handles of a GPU and of a stream.

#![allow(unsafe_code)]

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, mpsc},
};

use super::{
    driver::{Driver, Mark},
    engine::{self, Job},
};
use crate::Result;

/// One GPU, in the primary context that PyTorch and the CUDA runtime use too. Clones are cheap.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    ordinal: usize,
    driver: Box<dyn Driver>,
    jobs: mpsc::Sender<Job>,
}

/// A CUDA stream: a queue of work on a [`Device`]. See
/// [`TensorMut::order_after`](crate::TensorMut::order_after).
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: usize,
    is_owned: bool,
}

// No panic leaves a driver or the channel half changed.
impl UnwindSafe for Device {}
impl RefUnwindSafe for Device {}

impl Device {
    pub(super) fn new(ordinal: usize, driver: Box<dyn Driver>) -> Result<Self> {
        let jobs = engine::start(&*driver)?;
        Ok(Self(Arc::new(Inner { ordinal, driver, jobs })))
    }

    /// Its number, as in PyTorch's `cuda:0`.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Makes a stream, which does not wait for the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        Ok(Stream { device: self.clone(), handle: self.driver().new_stream()?, is_owned: true })
    }

    /// Refers to a stream that another library has made. The default stream's `handle` is 0.
    ///
    /// # Safety
    ///
    /// `handle` is a `CUstream` or `cudaStream_t` of this GPU's primary context, and outlives the result.
    pub unsafe fn borrow_stream(&self, handle: usize) -> Stream {
        Stream { device: self.clone(), handle, is_owned: false }
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// It neither waits nor runs any of the job, so it may be called under a lock.
    pub(super) fn submit(&self, job: Job) {
        assert!(self.0.jobs.send(job).is_ok(), "the engine runs for as long as its device lives");
    }
}

impl Stream {
    /// Its `CUstream`, to launch kernels on.
    pub fn handle(&self) -> usize {
        self.handle
    }

    pub(super) fn mark(&self) -> Result<Box<dyn Mark>> {
        self.device.driver().mark(self.handle)
    }
}

impl Drop for Stream {
    /// Work that it has been given still runs.
    fn drop(&mut self) {
        if self.is_owned {
            self.device.driver().destroy_stream(self.handle);
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}
