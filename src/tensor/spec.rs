//! A tensor's dtype and shape, without its data.

use std::fmt;

use smallvec::SmallVec;

use super::DType;
use crate::{Error, ErrorKind, Result};

/// A dtype and a shape whose size is known to fit in an address space.
///
/// ```
/// use tensorduct::{DType, TensorSpec};
///
/// let spec = TensorSpec::new(DType::F32, &[2, 3])?;
/// assert_eq!((spec.len(), spec.byte_len()), (6, 24));
/// assert_eq!(spec.to_string(), "f32[2, 3]");
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(PartialEq, Eq, Hash)]
pub struct TensorSpec {
    dtype: DType,
    // Four dimensions cover matrices, image batches and attention without an allocation.
    shape: SmallVec<[usize; 4]>,
    len: usize,
}

impl TensorSpec {
    /// The most dimensions that a tensor can have.
    pub const MAX_RANK: usize = 32;

    /// Checks a shape. The shape `[]` is a scalar, with one element.
    ///
    /// Fails with [`ErrorKind::TooLarge`] if the rank is over [`MAX_RANK`](Self::MAX_RANK), or if
    /// the non-zero dimensions come to more than `isize::MAX` bytes.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        if shape.len() > Self::MAX_RANK {
            let (rank, max) = (shape.len(), Self::MAX_RANK);
            let message = format!("a shape has {rank} dimensions; reshape it to at most {max}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        // Zeros are left out because an empty array's strides must be representable too.
        let extent = shape
            .iter()
            .try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok());
        if extent.is_none() {
            let message = format!(
                "the shape of {dtype}{shape:?} overflows: its non-zero dimensions may span at most {} bytes",
                isize::MAX
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Self { dtype, shape: SmallVec::from_slice(shape), len: shape.iter().product() })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, outermost first.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether some dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of bytes of data.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len * self.dtype.size()
    }

    pub(super) fn check_len(&self, given: usize) -> Result<()> {
        self.check_count(self.len, given, "elements")
    }

    pub(super) fn check_byte_len(&self, given: usize) -> Result<()> {
        self.check_count(self.byte_len(), given, "bytes")
    }

    fn check_count(&self, needed: usize, given: usize, unit: &str) -> Result<()> {
        if needed == given {
            return Ok(());
        }
        Err(Error::invalid(format!("{self} needs {needed} {unit}, but the data has {given}")))
    }
}

// `SmallVec`'s own `clone` goes element by element, which shows in the cost of a small message.
impl Clone for TensorSpec {
    #[inline]
    fn clone(&self) -> Self {
        Self { shape: SmallVec::from_slice(&self.shape), ..*self }
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

impl fmt::Debug for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}
