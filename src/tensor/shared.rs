//! The immutable tensor.

use std::{fmt, ops::Range};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{DType, Element, Encoding, Released, TensorMut, TensorSpec, element, storage::Storage};
use crate::{Error, Result, cuda::DeviceBytes};

/// A dtype, a shape and immutable, aligned bytes in row-major order. Clones share the bytes.
///
/// Tensors are equal when their specs and bits are, so a NaN equals itself and `0.0` differs from
/// `-0.0`. A tensor on a GPU equals only those that share its memory, and access to its data fails:
/// use [`to_host`](Self::to_host).
///
/// ```
/// use tensorduct::{Tensor, ndarray::{Ix2, array}};
///
/// let tensor = Tensor::try_from(array![[1.0f32, 2.0], [3.0, 4.0]])?;
/// assert_eq!(tensor.view::<f32, Ix2>()?[[1, 0]], 3.0);
/// assert_eq!(tensor.rows(1..2)?.as_slice::<f32>()?, [3.0, 4.0]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    spec: TensorSpec,
    storage: Storage,
    encoding: Encoding,
}

impl Tensor {
    /// `storage` holds `spec.byte_len()` bytes, aligned for the dtype.
    pub(super) fn from_parts(spec: TensorSpec, storage: Storage) -> Self {
        Self { spec, storage, encoding: Encoding::Exact }
    }

    /// Gives `elements` a shape, without copying them.
    pub fn from_vec<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        TensorMut::from_vec(shape, elements).map(TensorMut::freeze)
    }

    /// Makes a tensor whose bytes are all zero.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        TensorMut::zeros(dtype, shape).map(TensorMut::freeze)
    }

    /// Takes little-endian elements. Copies them only if they are not aligned for `dtype`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Self> {
        Self::from_spec(TensorSpec::new(dtype, shape)?, bytes)
    }

    #[inline]
    pub(crate) fn from_spec(spec: TensorSpec, bytes: Bytes) -> Result<Self> {
        let dtype = spec.dtype();
        spec.check_byte_len(bytes.len())?;
        if element::is_aligned(&bytes, dtype) {
            return Ok(Self::from_parts(spec, Storage::Foreign(bytes)));
        }
        let mut copy = TensorMut::zeroed(spec)?;
        copy.as_bytes_mut()?.copy_from_slice(&bytes);
        Ok(copy.freeze())
    }

    /// Uses the memory of `owner`, such as a mapped file, and drops it with the last clone.
    ///
    /// Never copies: memory that is not aligned for `dtype` is an error. `as_ref` is called once.
    pub fn from_owner(
        dtype: DType,
        shape: &[usize],
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let spec = TensorSpec::new(dtype, shape)?;
        let bytes = Bytes::from_owner(owner);
        spec.check_byte_len(bytes.len())?;
        if !element::is_aligned(&bytes, dtype) {
            return Err(Error::invalid(format!(
                "the memory for {spec} is not aligned to {} bytes; align it, or let Tensor::from_bytes copy it",
                dtype.size()
            )));
        }
        Ok(Self::from_parts(spec, Storage::Foreign(bytes)))
    }

    /// Makes the tensor travel in a lossy `encoding`, in any message, call or push. Fails unless
    /// it is `f32`. Its data here do not change, and the tensor that arrives is marked `Exact`.
    pub fn with_encoding(self, encoding: Encoding) -> Result<Self> {
        Ok(Self { encoding: encoding.check(self.dtype())?, ..self })
    }

    /// How it will travel.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The dtype and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.spec.shape()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.spec.len()
    }

    /// Whether some dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.spec.is_empty()
    }

    /// The number of bytes of data.
    pub fn byte_len(&self) -> usize {
        self.spec.byte_len()
    }

    /// Borrows the data.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        Ok(self.on_host()?.bytes())
    }

    /// Shares the data, without copying it.
    pub fn to_bytes(&self) -> Result<Bytes> {
        Ok(self.on_host()?.to_bytes())
    }

    /// Appends the data in `range`, in one piece or several, without copying it.
    pub(crate) fn share_bytes(&self, range: Range<usize>, out: &mut Vec<Bytes>) -> Result<()> {
        self.on_host()?.share(range, out);
        Ok(())
    }

    /// Its bytes, if they are in a GPU's memory.
    #[inline]
    pub(crate) fn device_bytes(&self) -> Option<&DeviceBytes> {
        if let Storage::Device(bytes) = &self.storage { Some(bytes) } else { None }
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.device_bytes().is_some()
    }

    #[inline]
    fn on_host(&self) -> Result<&Storage> {
        self.device_bytes().map_or(Ok(&self.storage), |bytes| Err(bytes.not_on_host()))
    }

    /// Borrows the elements in row-major order.
    ///
    /// Fails if `T` is not the tensor's type. A bool tensor can carry any bytes, so each call
    /// scans it, and fails on a byte that is not 0 or 1.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        element::cast(self.dtype(), self.as_bytes()?)
    }

    /// Shares the data under another shape with as many elements.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let spec = TensorSpec::new(self.dtype(), shape)?;
        spec.check_len(self.len())
            .map_err(|e| e.context(format!("cannot reshape {}", self.spec)))?;
        Ok(Self { spec, storage: self.storage.clone(), encoding: self.encoding })
    }

    /// Shares a range of the first dimension. The result keeps the whole allocation alive.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let refuse = |why: &str| {
            Error::invalid(format!("cannot take rows {rows:?} of {}: {why}", self.spec))
        };
        let Some((&count, inner)) = self.shape().split_first() else {
            return Err(refuse("a scalar has no rows"));
        };
        if rows.start > rows.end || rows.end > count {
            return Err(refuse(&format!("use an ascending range within 0..{count}")));
        }
        let row_bytes = inner.iter().product::<usize>() * self.dtype().size();
        let mut shape = SmallVec::<[usize; 4]>::from_slice(self.shape());
        shape[0] = rows.len();
        Ok(Self {
            spec: TensorSpec::new(self.dtype(), &shape)?,
            storage: self.storage.slice(rows.start * row_bytes..rows.end * row_bytes),
            encoding: self.encoding,
        })
    }

    /// Makes the memory writable again, without copying it.
    ///
    /// Gives the tensor back if anything else shares its memory, or if that is read-only: static,
    /// or from [`Tensor::from_owner`] or [`track`](Self::track).
    pub fn try_into_mut(self) -> Result<TensorMut, Self> {
        match self.storage.try_into_buffer() {
            Ok((buffer, range)) => Ok(TensorMut::from_parts(self.spec, buffer, range.start)),
            Err(storage) => Err(Self { storage, ..self }),
        }
    }

    /// Whether it is known that keeping this tensor keeps little more memory than its own bytes.
    #[cfg(feature = "kv")]
    pub(crate) fn spans_its_memory(&self) -> bool {
        // A map that is used again may be a quarter larger than its tensor.
        let most = self.byte_len() + self.byte_len() / 4 + size_of::<u64>();
        self.storage.buffer_len().is_some_and(|len| len <= most)
    }

    /// Returns the same tensor, and a future that resolves once it and everything made from it is
    /// dropped. Earlier clones do not count, so keep one to reuse the memory after a send.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let kept = tensorduct::Tensor::from(vec![1.0f32, 2.0]);
    /// let (lent, released) = kept.clone().track();
    /// tokio::spawn(async move { assert_eq!(lent.len(), 2) });
    /// released.await;
    /// assert!(kept.try_into_mut().is_ok());
    /// # }
    /// ```
    pub fn track(self) -> (Self, Released) {
        let (storage, released) = Released::track(self.storage);
        (Self { storage, ..self }, released)
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    /// Makes a one-dimensional tensor, without copying.
    fn from(elements: Vec<T>) -> Self {
        Self::from_vec(&[elements.len()], elements).expect("a Vec holds at most isize::MAX bytes")
    }
}

impl From<TensorMut> for Tensor {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.spec == other.spec
            && match (self.device_bytes(), other.device_bytes()) {
                (None, None) => self.storage.bytes() == other.storage.bytes(),
                (ours, theirs) => ours == theirs,
            }
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device_bytes() {
            Some(bytes) => write!(f, "Tensor({} on {:?})", self.spec, bytes.device()),
            None => write!(f, "Tensor({})", self.spec),
        }
    }
}
