//! Tensors in a GPU's memory.

#![allow(unsafe_code)]

use super::{DType, Tensor, TensorMut, TensorSpec, buffer::Buffer};
use crate::{
    Error, Result,
    cuda::{Device, DeviceBytes, Stream},
};

impl TensorMut {
    /// Makes a tensor of zeros in the memory of `device`. It can block, so make buffers ahead and use
    /// them again. Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the GPU is full.
    pub fn zeros_on(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let spec = TensorSpec::new(dtype, shape)?;
        let bytes = DeviceBytes::allocate(device, spec.byte_len())?;
        Ok(Self::from_parts(spec, Buffer::Device(bytes), 0))
    }

    /// Uses another library's memory on `device`. `owner` is dropped, on any thread, once no tensor
    /// shares that memory and no copy is in flight.
    ///
    /// # Safety
    ///
    /// The elements lie side by side from `address`, in that GPU's memory, for as long as `owner` lives.
    pub unsafe fn from_device_address(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        address: u64,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let spec = TensorSpec::new(dtype, shape)?;
        let too_high =
            || Error::invalid(format!("{spec} does not fit after the address {address:#x}"));
        let end = address.checked_add(spec.byte_len() as u64).ok_or_else(too_high)?;
        let bytes = DeviceBytes::borrow(device, address..end, owner);
        Ok(Self::from_parts(spec, Buffer::Device(bytes), 0))
    }

    /// Has this crate read or write the tensor only after the work that `stream` has now. Call it
    /// after launching kernels that use the tensor. It does not wait, and fails in host memory.
    pub fn order_after(&mut self, stream: &Stream) -> Result<()> {
        let on_host = || Error::invalid("only a tensor on a CUDA device can wait for a stream");
        self.device_bytes().ok_or_else(on_host)?.order_after(stream)
    }

    /// The GPU that it is on, or `None` in host memory.
    pub fn device(&self) -> Option<&Device> {
        self.device_bytes().map(DeviceBytes::device)
    }

    /// Where its first element is on that GPU, as a `CUdeviceptr`.
    pub fn device_address(&self) -> Option<u64> {
        self.device_bytes().map(DeviceBytes::address)
    }
}

impl Tensor {
    /// The GPU that it is on, or `None` in host memory.
    pub fn device(&self) -> Option<&Device> {
        self.device_bytes().map(DeviceBytes::device)
    }

    /// Where its first element is on that GPU, as a `CUdeviceptr`. Kernels may only read it.
    pub fn device_address(&self) -> Option<u64> {
        self.device_bytes().map(DeviceBytes::address)
    }
}
