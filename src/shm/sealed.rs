//! The read-only shared tensor.

use std::{
    fmt,
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::fs::SealFlags;

use super::{mapping, segment::Segment};
use crate::{Result, Tensor, TensorSpec};

/// A tensor in shared memory that no process can change, and that is therefore safe to borrow.
#[derive(Clone)]
pub(crate) struct Sealed {
    segment: Arc<Segment>,
    tensor: Tensor,
}

impl Sealed {
    /// Copies `tensor` into a new segment and seals that against writing.
    pub(crate) fn new(tensor: &Tensor) -> Result<Self> {
        let spec = tensor.spec();
        Self::map(Segment::create(spec, tensor.as_bytes()?, SealFlags::WRITE)?, spec)
    }

    /// Maps another process's segment, if it has the size of `spec` and all its seals.
    pub(crate) fn attach(fd: OwnedFd, spec: TensorSpec) -> Result<Self> {
        Self::map(Segment::verify(fd, &spec)?, &spec)
    }

    fn map(segment: Segment, spec: &TensorSpec) -> Result<Self> {
        let map = mapping::immutable(&segment, spec)?;
        let tensor = Tensor::from_owner(spec.dtype(), spec.shape(), map)?;
        Ok(Self { segment: Arc::new(segment), tensor })
    }

    /// A tensor over the mapping itself. Its clones keep the mapping alive.
    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The descriptor to hand to another process.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.segment.fd()
    }
}

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sealed({})", self.tensor.spec())
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::{Errno, pwrite};

    use super::*;
    use crate::SharedTensor;

    #[test]
    fn a_tensor_outlives_every_handle_to_its_segment() {
        for original in [Tensor::from(vec![1_i64, 2, 3]), Tensor::from(Vec::<f32>::new())] {
            let owner = Sealed::new(&original).unwrap();
            let fd = owner.fd().try_clone_to_owned().unwrap();
            let tensor = Sealed::attach(fd, original.spec().clone()).unwrap().tensor().clone();
            drop(owner);
            assert_eq!(tensor, original);
            assert!(tensor.try_into_mut().is_err());
        }
    }

    #[test]
    fn a_sealed_segment_cannot_be_written() {
        let sealed = Sealed::new(&Tensor::from(vec![1_u8])).unwrap();
        assert_eq!(pwrite(sealed.fd(), &[2], 0), Err(Errno::PERM));
        let fd = sealed.fd().try_clone_to_owned().unwrap();
        let error = SharedTensor::attach(fd, sealed.tensor().spec().clone()).unwrap_err();
        assert!(error.to_string().contains("is sealed against writing"), "{error}");
    }

    #[test]
    fn a_writable_segment_is_refused() {
        let shared = SharedTensor::from_tensor(&Tensor::from(vec![1_u8])).unwrap();
        let fd = shared.fd().try_clone_to_owned().unwrap();
        let error = Sealed::attach(fd, shared.spec().clone()).unwrap_err();
        assert!(error.to_string().contains("not sealed against writing"), "{error}");
    }
}
