//! A caller's tensors while an operation has them.

use std::sync::{Arc, Mutex, Weak};

use super::data::{ReadTensors, SharedTensors, Source};
use crate::{Result, Tensor, TensorMut, TensorSpec, sync::lock};

/// How much of a result is copied before other tasks get a turn: about a millisecond's worth.
const COPY_STEP: usize = 8 << 20;

/// Dropping it gives the caller its own memory back, wholly changed or not changed by a staged result.
#[derive(Default)]
pub(super) struct Loan<'a> {
    /// Each holds an empty tensor until its own is given back.
    places: Vec<&'a mut TensorMut>,
    lent: Option<SharedTensors>,
    read: Weak<ReadTensors>,
    /// The results yet to be copied, for the first so many places, and how much of the last has been.
    staged: Vec<TensorMut>,
    copied: usize,
}

impl<'a> Loan<'a> {
    pub(super) fn new(mut places: Vec<&'a mut TensorMut>) -> (Self, Source) {
        let empty = || TensorMut::from_vec::<u8>(&[0], Vec::new()).expect("the shape fits");
        let tensors = places.iter_mut().map(|place| std::mem::replace(*place, empty())).collect();
        let lent = Arc::new(Mutex::new(tensors));
        let source = Source::lent(lent.clone());
        let read = Weak::new();
        (Self { places, lent: Some(lent), read, staged: Vec::new(), copied: 0 }, source)
    }

    /// For tensors that are only read. Their memory may have an owner that wants it back too.
    pub(super) fn reading(tensors: Vec<Tensor>) -> (Self, Source) {
        let tensors = Arc::new(Mutex::new(tensors));
        let mut loan = Self::default();
        loan.read = Arc::downgrade(&tensors);
        (loan, Source::frozen(tensors))
    }

    /// Takes the tensors back from an operation that is over, and begins to fill them from `staged`.
    pub(super) fn end(&mut self, staged: Vec<TensorMut>) {
        if let Some(lent) = self.lent.take() {
            let tensors = std::mem::take(&mut *lock(&lent));
            self.put_back(tensors);
        }
        self.read = Weak::new();
        self.staged = staged;
    }

    /// Copies some of the staged result. Returns whether more is left.
    pub(super) fn copy_some(&mut self) -> bool {
        let mut budget = COPY_STEP;
        while let Some(result) = self.staged.last().filter(|_| budget > 0) {
            let rest = &result.bytes()[self.copied..];
            let len = rest.len().min(budget);
            let place = &mut self.places[self.staged.len() - 1];
            place.bytes_mut()[self.copied..][..len].copy_from_slice(&rest[..len]);
            budget -= len;
            self.copied += len;
            if len == rest.len() {
                self.staged.pop();
                self.copied = 0;
            }
        }
        !self.staged.is_empty()
    }

    fn put_back(&mut self, tensors: Vec<TensorMut>) {
        for (place, tensor) in self.places.iter_mut().zip(tensors) {
            **place = tensor;
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        while self.copy_some() {}
        if let Some(read) = self.read.upgrade() {
            for tensor in lock(&read).iter_mut() {
                if let Ok(copy) = tensor.as_bytes().and_then(|bytes| copy_of(tensor.spec(), bytes))
                {
                    *tensor = copy.freeze();
                }
            }
        }
        let Some(lent) = self.lent.take() else { return };
        let mut tensors = lock(&lent);
        // The other members count on this one's part, so the operation goes on with copies.
        let is_running = Arc::strong_count(&lent) > 1;
        let needed = tensors.iter().filter(|_| is_running);
        let copies = needed.map(|own| copy_of(own.spec(), own.bytes())).collect::<Result<_>>();
        let own = std::mem::replace(&mut *tensors, copies.unwrap_or_default());
        drop(tensors);
        self.put_back(own);
    }
}

fn copy_of(spec: &TensorSpec, bytes: &[u8]) -> Result<TensorMut> {
    let mut copy = TensorMut::to_overwrite(spec.clone())?;
    copy.bytes_mut().copy_from_slice(bytes);
    Ok(copy)
}
