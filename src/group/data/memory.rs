//! The tensors that an operation reads and writes.
//!
//! Chunks are copied out of them and into them, so no pipe ever refers to a caller's memory. That
//! lets a caller take its tensors back at any moment, whatever has become of the peers.

use std::sync::{Arc, Mutex};

use super::flattened::{Chunk, Flattened};
use crate::{
    Error, ErrorKind, Result, Tensor, TensorMut, TensorSpec, sync::lock, tensor::Reservation,
};

/// Tensors that a caller has lent. It may put copies in their place, or leave none if it cannot
/// make those.
pub(in crate::group) type SharedTensors = Arc<Mutex<Vec<TensorMut>>>;

/// Tensors that an operation only reads. The caller may put copies in their place.
pub(in crate::group) type ReadTensors = Mutex<Vec<Tensor>>;

#[derive(Clone)]
pub(in crate::group) struct Source {
    pub(in crate::group) flattened: Arc<Flattened>,
    memory: Memory,
}

#[derive(Clone)]
enum Memory {
    Lent(SharedTensors),
    Frozen(Arc<ReadTensors>),
}

pub(in crate::group) struct Destination {
    pub(in crate::group) flattened: Arc<Flattened>,
    tensors: SharedTensors,
}

impl Source {
    pub(in crate::group) fn lent(tensors: SharedTensors) -> Self {
        let specs = lock(&tensors).iter().map(|tensor| tensor.spec().clone()).collect();
        Self { flattened: Arc::new(Flattened::new(specs)), memory: Memory::Lent(tensors) }
    }

    pub(in crate::group) fn frozen(tensors: Arc<ReadTensors>) -> Self {
        let specs = lock(&tensors).iter().map(|tensor| tensor.spec().clone()).collect();
        Self { flattened: Arc::new(Flattened::new(specs)), memory: Memory::Frozen(tensors) }
    }

    /// A copy of the elements of `chunk`.
    pub(in crate::group) fn read(&self, chunk: &Chunk) -> Result<Tensor> {
        let mut copy = TensorMut::to_overwrite(chunk.spec())?;
        let mut rest = copy.bytes_mut();
        let mut append = |bytes: &[u8]| {
            rest.split_off_mut(..bytes.len()).expect("the pieces add up").copy_from_slice(bytes);
        };
        let pieces = self.flattened.pieces(chunk.elements.clone());
        match &self.memory {
            Memory::Lent(tensors) => {
                let tensors = lock(tensors);
                for (tensor, bytes) in pieces {
                    append(&tensors.get(tensor).ok_or_else(taken_back)?.bytes()[bytes]);
                }
            }
            Memory::Frozen(tensors) => {
                let tensors = lock(tensors);
                for (tensor, bytes) in pieces {
                    append(&tensors[tensor].as_bytes()?[bytes]);
                }
            }
        }
        Ok(copy.freeze())
    }

    /// The same memory as a destination, if it is writable.
    pub(super) fn in_place(&self) -> Option<Destination> {
        let Memory::Lent(tensors) = &self.memory else { return None };
        Some(Destination { flattened: self.flattened.clone(), tensors: tensors.clone() })
    }
}

impl Destination {
    /// New tensors, all of whose elements must be written.
    pub(in crate::group) fn allocate(specs: Vec<TensorSpec>) -> Result<Self> {
        let sizes = specs.iter().map(|spec| spec.byte_len() as u64);
        let _room = Reservation::new(sizes.fold(0, u64::saturating_add))?;
        let tensors = specs.iter().cloned().map(TensorMut::to_overwrite).collect::<Result<_>>()?;
        Ok(Self {
            flattened: Arc::new(Flattened::new(specs)),
            tensors: Arc::new(Mutex::new(tensors)),
        })
    }

    /// `values` are the elements of `chunk`.
    pub(in crate::group) fn write(&self, chunk: &Chunk, values: &Tensor) -> Result<()> {
        let mut rest = values.as_bytes()?;
        let mut tensors = lock(&self.tensors);
        for (tensor, bytes) in self.flattened.pieces(chunk.elements.clone()) {
            let piece = rest.split_off(..bytes.len()).expect("the pieces add up");
            let tensor = tensors.get_mut(tensor).ok_or_else(taken_back)?;
            tensor.bytes_mut()[bytes].copy_from_slice(piece);
        }
        Ok(())
    }

    pub(in crate::group) fn take_tensors(&self) -> Vec<TensorMut> {
        std::mem::take(&mut lock(&self.tensors))
    }
}

fn taken_back() -> Error {
    let text = "an operation was dropped, and there is no memory for a copy to finish it with";
    Error::new(ErrorKind::OutOfMemory, text)
}
