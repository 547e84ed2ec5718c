//! A caller's tensors while an operation has them.

use std::sync::{Arc, Mutex, Weak};

use super::{
    data::{ReadTensors, SharedTensors, Source},
    mirrors::Mirrors,
};
use crate::{Result, Tensor, TensorMut, TensorSpec, sync::lock};

/// How much of a result is copied before other tasks get a turn: about a millisecond's worth.
const COPY_STEP: usize = 8 << 20;

/// Dropping it gives the caller its own memory back, wholly changed or not changed by a staged result.
#[derive(Default)]
pub(super) struct Loan<'a> {
    /// Each holds an empty tensor until its own is given back. One on a GPU stays in its place.
    places: Vec<&'a mut TensorMut>,
    lent: Option<SharedTensors>,
    read: Weak<ReadTensors>,
    /// The results yet to be copied, for the first so many places, and how much of the last has been.
    staged: Vec<TensorMut>,
    copied: usize,
    pub(super) mirrors: Mirrors,
}

impl<'a> Loan<'a> {
    pub(super) fn new(mut places: Vec<&'a mut TensorMut>) -> (Self, Source) {
        let mut mirrors = Mirrors::default();
        let lend = |(index, place): (usize, &mut &mut TensorMut)| match place.device_bytes() {
            Some(bytes) => mirrors.add(index, place.spec(), bytes),
            None => std::mem::replace(*place, TensorMut::empty()),
        };
        let tensors = places.iter_mut().enumerate().map(lend).collect();
        let lent = mirrors.share(tensors);
        let source = Source::lent(lent.clone());
        let read = Weak::new();
        (Self { places, lent: Some(lent), read, staged: Vec::new(), copied: 0, mirrors }, source)
    }

    /// For tensors that are only read. Their memory may have an owner that wants it back too.
    pub(super) fn reading(tensors: Vec<Tensor>) -> (Self, Source) {
        let mut loan = Self::default();
        if tensors.iter().any(Tensor::is_on_device) {
            let mirrors = &mut loan.mirrors;
            let mirror = |(index, tensor): (usize, &Tensor)| match tensor.device_bytes() {
                Some(bytes) => mirrors.add(index, tensor.spec(), bytes),
                None => {
                    mirrors.or_empty(tensor.as_bytes().and_then(|it| copy_of(tensor.spec(), it)))
                }
            };
            let copies = tensors.iter().enumerate().map(mirror).collect();
            let source = Source::lent(mirrors.share(copies));
            return (loan, source);
        }
        let tensors = Arc::new(Mutex::new(tensors));
        loan.read = Arc::downgrade(&tensors);
        (loan, Source::frozen(tensors))
    }

    /// Takes the tensors back from an operation that is over, and begins to fill them from `staged`.
    /// If it `wrote_in_place`, those on a GPU are filled from their mirrors.
    pub(super) fn end(&mut self, staged: Vec<TensorMut>, wrote_in_place: bool) {
        if let Some(lent) = self.lent.take() {
            let tensors = std::mem::take(&mut *lock(&lent));
            self.put_back(tensors, wrote_in_place);
        }
        self.read = Weak::new();
        self.staged = staged;
    }

    /// Copies some of the staged result. Returns whether more is left.
    pub(super) fn copy_some(&mut self) -> bool {
        let mut budget = COPY_STEP;
        while let Some(result) = self.staged.last().filter(|_| budget > 0) {
            let place = &mut self.places[self.staged.len() - 1];
            if let Some(bytes) = place.device_bytes() {
                self.mirrors.upload(self.staged.pop().expect("it was just seen"), bytes);
                continue;
            }
            let rest = &result.bytes()[self.copied..];
            let len = rest.len().min(budget);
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

    fn put_back(&mut self, tensors: Vec<TensorMut>, is_result: bool) {
        for (place, tensor) in self.places.iter_mut().zip(tensors) {
            match place.device_bytes() {
                None => **place = tensor,
                Some(bytes) if is_result => self.mirrors.upload(tensor, bytes),
                Some(_) => {}
            }
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        while self.copy_some() {}
        self.mirrors.end_copies();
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
        self.put_back(own, false);
    }
}

fn copy_of(spec: &TensorSpec, bytes: &[u8]) -> Result<TensorMut> {
    let mut copy = TensorMut::to_overwrite(spec.clone())?;
    copy.bytes_mut().copy_from_slice(bytes);
    Ok(copy)
}
