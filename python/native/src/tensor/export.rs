//! Our tensors as Python objects.

#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDevice, DLDeviceType},
    metadata::Dynamic,
    python::ExportRequest,
};
use pyo3::{
    exceptions::PyBufferError,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBytes, PyDict, PyTuple},
};
use tensorduct::{Result, TensorMut, TensorSpec};

use super::{
    dtype::{PythonDType, dtype_name, to_dlpack},
    on_gpu::CUDA,
};
use crate::error::{OrRaise, invalid};

/// A writable tensor in the CPU's memory, or in the GPU's memory that it was received into.
///
/// `torch.from_dlpack` and `numpy.from_dlpack` make their own kind of it without a copy. They all
/// share its memory, and keep that alive. `Tensor(data, dtype, shape)` copies little-endian bytes.
#[pyclass(frozen, module = "tensorduct")]
pub struct Tensor(Arc<Memory>);

enum Memory {
    /// The owner is never used to reach its bytes, which Python's libraries write through `start`.
    Host { owner: TensorMut, start: NonNull<u8> },
    /// No copy to it is in flight, so a consumer's stream has nothing to wait for.
    Gpu(tensorduct::Tensor),
}

// SAFETY: It stands for the `TensorMut`, which is `Send`.
unsafe impl Send for Memory {}
// SAFETY: The bytes are reached only by raw pointer, as by every library that shares them.
unsafe impl Sync for Memory {}

/// A tensor that becomes a [`Tensor`] when it reaches Python.
pub struct Received(pub tensorduct::Tensor);

impl Tensor {
    fn own(mut owner: TensorMut) -> Result<Self> {
        // The bytes are on the heap, and stay where they are when their owner moves.
        let start = NonNull::from(owner.as_bytes_mut()?).cast();
        Ok(Self(Arc::new(Memory::Host { owner, start })))
    }

    fn copy_of(spec: &TensorSpec, bytes: &[u8]) -> Result<Self> {
        let mut copy = TensorMut::zeros(spec.dtype(), spec.shape())?;
        copy.as_bytes_mut()?.copy_from_slice(bytes);
        Self::own(copy)
    }

    fn spec(&self) -> &TensorSpec {
        match &*self.0 {
            Memory::Host { owner, .. } => owner.spec(),
            Memory::Gpu(tensor) => tensor.spec(),
        }
    }

    fn bytes(&self) -> Result<&[u8]> {
        match &*self.0 {
            Memory::Host { start, .. } => {
                // SAFETY: These are the owner's bytes. `borrowed` says what a write at the same time does.
                Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), self.spec().byte_len()) })
            }
            Memory::Gpu(tensor) => tensor.as_bytes(),
        }
    }

    /// Its device, and its first byte there.
    fn place(&self) -> (DLDevice, *mut u8) {
        match &*self.0 {
            Memory::Host { start, .. } => (DLDevice::CPU, start.as_ptr()),
            Memory::Gpu(tensor) => {
                let (device, address) =
                    tensor.device().zip(tensor.device_address()).expect("it is on a GPU");
                let device = DLDevice {
                    device_type: DLDeviceType(CUDA),
                    device_id: device.ordinal() as i32,
                };
                (device, address as *mut u8)
            }
        }
    }

    fn managed<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let prepared = Dynamic::compact(self.spec().shape()).prepare_as::<M>();
        let prepared = prepared.map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let mut tensor = prepared.initialize(self.0.clone());
        let (device, start) = self.place();
        tensor.set_data(start.cast());
        tensor.set_device(device).set_dtype(to_dlpack(self.spec().dtype()));
        // SAFETY: It describes the whole of writable, aligned memory, which its context keeps alive.
        Ok(unsafe { tensor.finish() })
    }
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(data: PyBackedBytes, dtype: PythonDType, shape: Vec<usize>) -> PyResult<Self> {
        let spec = TensorSpec::new(dtype.0, &shape).or_raise()?;
        if data.len() != spec.byte_len() {
            let text = format!("{spec} takes {} bytes, not {}", spec.byte_len(), data.len());
            return Err(invalid(text).into());
        }
        Self::copy_of(&spec, &data).or_raise()
    }

    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.spec().shape())
    }

    /// The type of its elements, as PyTorch names it, such as "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        dtype_name(self.spec().dtype())
    }

    /// The size of its data.
    #[getter]
    fn nbytes(&self) -> usize {
        self.spec().byte_len()
    }

    /// A copy of its elements, little-endian and in row-major order.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.bytes().or_raise()?))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let source = match copy {
            Some(true) => Self::copy_of(self.spec(), self.bytes().or_raise()?).or_raise()?,
            _ => Self(self.0.clone()),
        };
        let request = ExportRequest::parse(stream, max_version, dl_device, None)?;
        let flags = DlpackFlags::empty();
        request.export_zero_copy(
            py,
            self.place().0,
            flags,
            || source.managed(),
            || source.managed(),
        )
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let (device, _) = self.place();
        (device.device_type.0, device.device_id)
    }

    /// Lets NumPy's functions take it as it is.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let numpy = this.py().import("numpy")?;
        let keywords = PyDict::new(this.py());
        keywords.set_item("dtype", dtype)?;
        let function = if copy == Some(true) { "array" } else { "asarray" };
        numpy.call_method(function, (numpy.call_method1("from_dlpack", (this,))?,), Some(&keywords))
    }

    /// Lets `copy` and `multiprocessing` take it.
    fn __getnewargs__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyBytes>, &str, &[usize])> {
        Ok((self.tobytes(py)?, self.dtype(), self.spec().shape()))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let device = match self.__dlpack_device__() {
            (CUDA, number) => format!(", device=cuda:{number}"),
            _ => String::new(),
        };
        Ok(format!("Tensor(dtype={}, shape={}{device})", self.dtype(), self.shape(py)?))
    }
}

/// Ids that the library has checked, and that Python must therefore not be able to change.
pub fn copy_of_ids(ids: &[i64]) -> Received {
    Received(ids.to_vec().into())
}

impl<'py> IntoPyObject<'py> for Received {
    type Target = Tensor;
    type Output = Bound<'py, Tensor>;
    type Error = PyErr;

    /// A tensor of a small message shares its packet's memory, and is copied.
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        if self.0.device().is_some() {
            return Bound::new(py, Tensor(Arc::new(Memory::Gpu(self.0))));
        }
        let tensor = match self.0.try_into_mut() {
            Ok(unshared) => Tensor::own(unshared),
            Err(shared) => {
                shared.as_bytes().and_then(|bytes| Tensor::copy_of(shared.spec(), bytes))
            }
        };
        Bound::new(py, tensor.or_raise()?)
    }
}
