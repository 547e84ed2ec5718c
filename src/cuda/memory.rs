//! A GPU's memory, which lives for as long as a tensor or a copy refers to it.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{
    device::{Device, Stream},
    driver::{BUFFER_BYTES, Mark},
};
use crate::{Error, Result, sync::lock};

/// Some bytes of a GPU's memory. Clones share them.
#[derive(Debug, Clone)]
pub(crate) struct DeviceBytes {
    allocation: Arc<Allocation>,
    addresses: Range<u64>,
}

struct Allocation {
    device: Device,
    /// The work that must be done before it is read or written.
    marks: Mutex<Vec<Arc<dyn Mark>>>,
    /// False if it stands for memory that another allocation shares.
    is_exclusive: bool,
    /// Only dropped. The lock makes it `Sync`.
    _owner: Mutex<Box<dyn Send>>,
}

/// Frees memory of our own.
struct Owned(Device, u64);

impl DeviceBytes {
    /// New memory, all zero.
    pub(crate) fn allocate(device: &Device, len: usize) -> Result<Self> {
        // The driver refuses to allocate nothing.
        let address = device.driver().allocate(len.max(1))?;
        Ok(Self::borrow(device, address..address + len as u64, Owned(device.clone(), address)))
    }

    /// Memory that `owner` keeps allocated.
    pub(crate) fn borrow(
        device: &Device,
        addresses: Range<u64>,
        owner: impl Send + 'static,
    ) -> Self {
        let allocation = Allocation {
            device: device.clone(),
            marks: Mutex::default(),
            is_exclusive: true,
            _owner: Mutex::new(Box::new(owner)),
        };
        Self { allocation: Arc::new(allocation), addresses }
    }

    /// The same bytes. `guard` is dropped after the last that is made from the result.
    pub(crate) fn keeping(self, guard: impl Send + 'static) -> Self {
        let addresses = self.addresses.clone();
        let marks = lock(&self.allocation.marks).clone();
        let allocation = Allocation {
            device: self.device().clone(),
            marks: Mutex::new(marks),
            is_exclusive: false,
            _owner: Mutex::new(Box::new((self, guard))),
        };
        Self { allocation: Arc::new(allocation), addresses }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.allocation.device
    }

    pub(crate) fn address(&self) -> u64 {
        self.addresses.start
    }

    pub(crate) fn len(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    /// Panics unless `range` lies within these bytes.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len(),
            "the range is within the bytes"
        );
        let addresses = self.address() + range.start as u64..self.address() + range.end as u64;
        Self { allocation: self.allocation.clone(), addresses }
    }

    /// Gives away the first `len` bytes, and keeps the rest.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        let head = self.slice(0..len);
        self.addresses.start = head.addresses.end;
        head
    }

    /// These bytes in pieces that one copy can move, each with its place among them.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Self)> {
        (0..self.len()).step_by(BUFFER_BYTES).map(|start| {
            let place = start..self.len().min(start + BUFFER_BYTES);
            (place.clone(), self.slice(place))
        })
    }

    /// Whether nothing else refers to its allocation, not even a copy.
    pub(crate) fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.allocation).is_some_and(|allocation| allocation.is_exclusive)
    }

    /// Has later copies wait for the work that `stream` has now.
    pub(crate) fn order_after(&self, stream: &Stream) -> Result<()> {
        let mark = stream.mark()?;
        // This forgets earlier marks, which would pile up on memory that is seldom copied.
        self.is_ready()?;
        lock(&self.allocation.marks).push(mark.into());
        Ok(())
    }

    /// What asking for them as host memory fails with.
    pub(crate) fn not_on_host(&self) -> Error {
        Error::invalid(format!(
            "the tensor is in the memory of the CUDA device {:?}; copy it to the host first",
            self.device()
        ))
    }

    /// Whether a copy may start.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let mut marks = lock(&self.allocation.marks);
        while let Some(mark) = marks.last() {
            if !mark.is_reached()? {
                return Ok(false);
            }
            marks.pop();
        }
        Ok(true)
    }

    /// The same for all bytes that wait for the same work.
    pub(super) fn allocation_id(&self) -> usize {
        Arc::as_ptr(&self.allocation).addr()
    }
}

/// Equal if they are the same memory.
impl PartialEq for DeviceBytes {
    fn eq(&self, other: &Self) -> bool {
        self.addresses == other.addresses && self.device().ordinal() == other.device().ordinal()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.driver().free(self.1);
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device.fmt(f)
    }
}
