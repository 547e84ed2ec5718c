//! The writable tensor.

use std::fmt;

use super::{
    DType, Element, Tensor, TensorSpec, buffer::Buffer, element, foreign::Foreign, storage::Storage,
};
use crate::{Error, Result, cuda::DeviceBytes};

/// A tensor with one owner, who can write to it and then [`freeze`](Self::freeze) it.
///
/// ```
/// use tensorduct::{DType, TensorMut};
///
/// let mut tensor = TensorMut::zeros(DType::I32, &[3])?;
/// tensor.as_mut_slice::<i32>()?[1] = 7;
/// assert_eq!(tensor.freeze().as_slice::<i32>()?, [0, 7, 0]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
pub struct TensorMut {
    spec: TensorSpec,
    buffer: Buffer,
    offset: usize,
}

impl TensorMut {
    /// `buffer` holds at least `spec.byte_len()` bytes from `offset`, aligned for the dtype.
    pub(super) fn from_parts(spec: TensorSpec, buffer: Buffer, offset: usize) -> Self {
        Self { spec, buffer, offset }
    }

    /// Makes a tensor whose bytes are all zero.
    ///
    /// Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the system refuses the memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::zeroed(TensorSpec::new(dtype, shape)?)
    }

    pub(crate) fn zeroed(spec: TensorSpec) -> Result<Self> {
        Ok(Self { buffer: Buffer::new(spec.byte_len(), false)?, spec, offset: 0 })
    }

    /// Memory that may hold an earlier tensor's bytes, for a caller that writes all of it.
    pub(crate) fn to_overwrite(spec: TensorSpec) -> Result<Self> {
        Ok(Self { buffer: Buffer::new(spec.byte_len(), true)?, spec, offset: 0 })
    }

    /// For memory that this crate allocated, which is always the host's.
    #[cfg(any(feature = "group", feature = "kv", feature = "transfer"))]
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer.bytes()[self.offset..][..self.spec.byte_len()]
    }

    /// Gives its memory back to the system a piece at a time, so that no other thread waits long.
    #[cfg(feature = "kv")]
    pub(crate) fn free_gradually(self) {
        if let Buffer::Reusable(memory) = self.buffer {
            memory.free_gradually();
        }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer.bytes_mut()[self.offset..][..self.spec.byte_len()]
    }

    /// Gives `elements` a shape, without copying them.
    pub fn from_vec<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        let spec = TensorSpec::new(T::DTYPE, shape)?;
        spec.check_len(elements.len())?;
        Ok(Self { spec, buffer: Buffer::from_vec(elements), offset: 0 })
    }

    /// Uses the memory of `owner`, such as a mapped file, pinned memory or another library's array.
    ///
    /// It never copies: memory that is not aligned for `dtype`, or is of another length than the
    /// shape needs, is an error. `as_mut` is called once. The owner is dropped with the last tensor
    /// that shares its memory, on any thread, but never under one of this crate's locks.
    ///
    /// ```
    /// use tensorduct::{DType, TensorMut};
    ///
    /// let owner: Box<[u8]> = vec![0; 6].into();
    /// let mut tensor = TensorMut::from_owner(DType::U8, &[2, 3], owner)?;
    /// tensor.as_mut_slice::<u8>()?[4] = 7;
    /// assert_eq!(tensor.freeze().as_slice::<u8>()?, [0, 0, 0, 0, 7, 0]);
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_owner(
        dtype: DType,
        shape: &[usize],
        owner: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Self> {
        let spec = TensorSpec::new(dtype, shape)?;
        let memory = Foreign::new(owner);
        spec.check_byte_len(memory.bytes().len())?;
        if !element::is_aligned(memory.bytes(), dtype) {
            let size = dtype.size();
            let text = format!("the memory for {spec} is not aligned to {size} bytes; align it");
            return Err(Error::invalid(text));
        }
        Ok(Self { spec, buffer: Buffer::Foreign(memory), offset: 0 })
    }

    /// The dtype and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Borrows the data, unless it is on a GPU. Any bytes may be written, whatever the dtype.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        if let Some(bytes) = self.device_bytes() {
            return Err(bytes.not_on_host());
        }
        Ok(self.bytes_mut())
    }

    /// Its bytes, if they are in a GPU's memory.
    #[inline]
    pub(crate) fn device_bytes(&self) -> Option<&DeviceBytes> {
        if let Buffer::Device(bytes) = &self.buffer { Some(bytes) } else { None }
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.device_bytes().is_some()
    }

    /// Whether both stand for the same memory, as two that borrow it from another library can.
    pub(super) fn is_same_memory(&self, other: &Self) -> bool {
        let start = |tensor: &Self| tensor.buffer.bytes()[tensor.offset..].as_ptr();
        match (self.device_bytes(), other.device_bytes()) {
            (None, None) => start(self) == start(other),
            (ours, theirs) => ours == theirs,
        }
    }

    /// A tensor to leave in the place of another.
    #[cfg(feature = "group")]
    pub(crate) fn empty() -> Self {
        Self::from_vec::<u8>(&[0], Vec::new()).expect("the shape fits")
    }

    /// Borrows the elements in row-major order. Fails as [`Tensor::as_slice`] does.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        element::cast_mut(self.spec.dtype(), self.as_bytes_mut()?)
    }

    /// Makes the tensor immutable and cheap to clone, without copying it.
    pub fn freeze(self) -> Tensor {
        let range = self.offset..self.offset + self.spec.byte_len();
        Tensor::from_parts(self.spec, Storage::new(self.buffer, range))
    }
}

impl fmt::Debug for TensorMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({})", self.spec)
    }
}
