//! Wakes an event loop from another thread, without the GIL.

use std::{
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::{Arc, Mutex},
};

use pyo3::prelude::*;

use crate::lock;

/// A file descriptor that is readable while some futures are worth polling again.
#[pyclass(frozen)]
#[derive(Clone)]
pub struct Bell(Arc<Inner>);

struct Inner {
    /// The socket holds one byte while this is not empty.
    keys: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Inner { keys: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> i32 {
        self.0.reader.as_raw_fd()
    }

    pub fn ring(&self, key: u64) {
        let mut keys = lock(&self.0.keys);
        if keys.is_empty() {
            let _ = (&self.0.writer).write_all(&[0]);
        }
        keys.push(key);
    }

    /// The keys that it has been rung with since the last call.
    fn take(&self) -> Vec<u64> {
        let mut keys = lock(&self.0.keys);
        let _ = (&self.0.reader).read(&mut [0]);
        std::mem::take(&mut keys)
    }
}
