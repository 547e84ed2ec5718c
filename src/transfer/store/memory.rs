//! Tensors that are arriving.

use std::sync::{Arc, Mutex};

use super::{Contents, Staging};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorMut, TensorSpec,
    sync::lock,
    tensor::Reservation,
    transfer::format::{Content, Manifest},
};

pub(in crate::transfer) struct MemoryStaging {
    manifest: Arc<Manifest>,
    slots: Vec<Mutex<Slot>>,
}

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Filling(TensorMut),
    Whole(Tensor),
}

impl MemoryStaging {
    /// `manifest` lists tensors.
    pub(in crate::transfer) fn new(manifest: Arc<Manifest>) -> Result<Self> {
        let bytes = manifest.byte_len();
        Reservation::new(bytes).map_err(|_| {
            let text =
                format!("the tensors need {bytes} bytes, and this host has less free memory");
            Error::new(ErrorKind::OutOfMemory, text)
        })?;
        let slots = manifest.entries().iter().map(|_| Mutex::default()).collect();
        Ok(Self { manifest, slots })
    }

    /// Takes the tensors out, once every block has been written.
    pub(in crate::transfer) fn commit(&self) -> Result<Vec<(String, Tensor)>> {
        let tensors = self.slots.iter().enumerate().map(|(entry, slot)| {
            let tensor = match std::mem::take(&mut *lock(slot)) {
                Slot::Empty => TensorMut::zeroed(self.spec(entry).clone())?.freeze(),
                Slot::Filling(tensor) => tensor.freeze(),
                Slot::Whole(tensor) => tensor,
            };
            Ok((String::from_utf8_lossy(&self.manifest.entries()[entry].name).into_owned(), tensor))
        });
        tensors.collect()
    }

    fn spec(&self, entry: usize) -> &TensorSpec {
        match &self.manifest.entries()[entry].content {
            Content::Tensor(spec) => spec,
            _ => unreachable!("the manifest lists tensors"),
        }
    }
}

impl Staging for MemoryStaging {
    fn has_leftovers(&self, _: usize) -> bool {
        false
    }

    fn read(&self, entry: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        let slot = lock(&self.slots[entry]);
        let bytes = match &*slot {
            Slot::Empty => return Err(Error::new(ErrorKind::NotFound, "the tensor has not come")),
            Slot::Filling(tensor) => tensor.bytes(),
            Slot::Whole(tensor) => tensor.as_bytes()?,
        };
        out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
        Ok(())
    }

    fn write(&self, entry: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut slot = lock(&self.slots[entry]);
        if matches!(*slot, Slot::Empty) {
            // Zeros, since another receiver may be sent a block before it is written.
            *slot = Slot::Filling(TensorMut::zeroed(self.spec(entry).clone())?);
        }
        if let Slot::Filling(tensor) = &mut *slot {
            tensor.bytes_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(())
    }

    fn keep(&self, entry: usize, earlier: &Contents, old: usize) -> bool {
        let Contents::Memory(_, tensors) = earlier else { return false };
        let is_alike = tensors[old].spec() == self.spec(entry);
        if is_alike {
            *lock(&self.slots[entry]) = Slot::Whole(tensors[old].clone());
        }
        is_alike
    }
}
