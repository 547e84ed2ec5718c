//! A Python object's tensor in a GPU's memory.

#![allow(unsafe_code)]

use dlpark::python::ImportedDlpack;
use tensorduct::{
    TensorMut,
    cuda::{Device, Stream},
};

use super::borrowed::{check_writable, spec_of};
use crate::mailbox::discard;

/// DLPack's number for a CUDA device.
pub const CUDA: u32 = 2;

/// It may be dropped on any thread. It is `None` only while that happens.
struct Owner(Option<ImportedDlpack>);

// SAFETY: DLPack's memory belongs to no thread, and its owner is freed by way of the mailbox.
unsafe impl Send for Owner {}

/// The tensor of `managed`, whose library has made `stream` wait for the work that it has been given.
/// The error says what is wrong with the tensor.
pub fn borrow(
    managed: ImportedDlpack,
    device: &Device,
    stream: &Stream,
    writes: bool,
) -> Result<TensorMut, String> {
    let tensor = managed.validate().map_err(|error| error.to_string())?;
    let found = tensor.device();
    if found.device_type.0 != CUDA || usize::try_from(found.device_id) != Ok(device.ordinal()) {
        return Err("it is not on the device that it names".to_owned());
    }
    let spec = spec_of(&tensor)?;
    let strides = tensor.strides_or_compact().map_err(|error| error.to_string())?;
    // The stride of a dimension of size 1 means nothing.
    let mut step = 1;
    for (&size, &stride) in tensor.shape().iter().zip(&*strides).rev() {
        if size > 1 && stride != step && !spec.is_empty() {
            return Err("it is on a CUDA device and is not contiguous".to_owned());
        }
        step *= size;
    }
    if writes {
        check_writable(&managed)?;
    }
    let address = (tensor.data_ptr().addr() as u64).wrapping_add(tensor.byte_offset());
    let owner = Owner(Some(managed));
    // SAFETY: DLPack promises that the elements are there while `managed` lives, and they lie side by side.
    let borrowed = unsafe {
        TensorMut::from_device_address(device, spec.dtype(), spec.shape(), address, owner)
    };
    let ordered = borrowed.and_then(|mut tensor| tensor.order_after(stream).map(|()| tensor));
    ordered.map_err(|error| error.to_string())
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(managed) = self.0.take() {
            discard(managed);
        }
    }
}
