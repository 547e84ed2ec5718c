//! Lending a tensor's memory in parts, for several threads to write at once.

#![allow(unsafe_code)]

use std::{fmt, ptr::NonNull, sync::Arc};

use super::TensorMut;
use crate::cuda::DeviceBytes;

/// A tensor whose bytes are lent out. It cannot be read or written until every part is dropped.
pub(crate) struct Loan(Arc<TensorMut>);

/// Sole access to some of a lent tensor's bytes, which it keeps alive.
pub(crate) struct LentBytes {
    /// Never used to reach the bytes.
    tensor: Arc<TensorMut>,
    bytes: NonNull<[u8]>,
}

/// The same, wherever the tensor lies.
#[derive(Debug)]
pub(crate) enum Lent {
    Host(LentBytes),
    Device(DeviceBytes),
}

// SAFETY: It stands for a `&mut [u8]` and an `Arc<TensorMut>`, which are both `Send`.
unsafe impl Send for LentBytes {}

impl Loan {
    /// The loan, and all the bytes of a tensor that is on the host.
    pub(crate) fn new(tensor: TensorMut) -> (Self, LentBytes) {
        let mut tensor = Arc::new(tensor);
        let unique = Arc::get_mut(&mut tensor).expect("the Arc is new");
        let bytes = NonNull::from(unique.bytes_mut());
        (Self(tensor.clone()), LentBytes { tensor, bytes })
    }

    /// The same for any tensor. One on a GPU can be reclaimed while its parts are still in use.
    pub(crate) fn anywhere(tensor: TensorMut) -> (Self, Lent) {
        if let Some(bytes) = tensor.device_bytes().cloned() {
            return (Self(Arc::new(tensor)), Lent::Device(bytes));
        }
        let (loan, bytes) = Self::new(tensor);
        (loan, Lent::Host(bytes))
    }

    /// Whether `other` stands for the tensor's memory, none of which is still lent.
    pub(crate) fn is_same_memory(&self, other: &TensorMut) -> bool {
        Arc::strong_count(&self.0) == 1 && self.0.is_same_memory(other)
    }

    /// The tensor, unless some part of it is still lent.
    pub(crate) fn reclaim(self) -> Option<TensorMut> {
        // This also makes the writes of the threads that dropped the parts visible here.
        Arc::into_inner(self.0)
    }
}

impl Lent {
    /// As [`LentBytes::split_to`].
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.split_to(len)),
            Self::Device(bytes) => Self::Device(bytes.split_to(len)),
        }
    }
}

impl LentBytes {
    /// Gives away the first `len` bytes, and keeps the rest. Panics if there are fewer.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        let (head, rest) = self.bytes_mut().split_at_mut(len);
        let head = NonNull::from(head);
        self.bytes = NonNull::from(rest);
        Self { tensor: self.tensor.clone(), bytes: head }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: The bytes live as long as the tensor, which `self` keeps alive and which nothing
        // touches while it is shared. Parts come only from `split_to`, so no two overlap.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for LentBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: As in `bytes_mut`.
        unsafe { self.bytes.as_ref() }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(self.0.spec()).finish()
    }
}

impl fmt::Debug for LentBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LentBytes({})", self.bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn threads_write_their_parts_at_once_and_the_tensor_comes_back() {
        let (loan, mut rest) = Loan::new(TensorMut::zeros(DType::U8, &[6]).unwrap());
        std::thread::scope(|scope| {
            for value in 1..=3 {
                let mut part = rest.split_to(value);
                scope.spawn(move || part.bytes_mut().fill(value as u8));
            }
        });
        drop(rest);
        assert_eq!(loan.reclaim().unwrap().freeze().as_bytes().unwrap(), [1, 2, 2, 3, 3, 3]);
    }

    #[test]
    fn a_part_that_is_still_lent_withholds_the_tensor_and_stays_writable() {
        let (loan, mut part) = Loan::new(TensorMut::zeros(DType::U8, &[4]).unwrap());
        assert!(loan.reclaim().is_none());
        part.bytes_mut().fill(7);
        assert_eq!(part.bytes_mut(), [7; 4]);
    }
}
