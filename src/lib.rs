//! Moves tensors between processes and datacenters over encrypted QUIC.

mod error;
mod tensor;

pub use bytes;
pub use half;
pub use ndarray;

pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "safetensors")]
pub use tensor::safetensors;
pub use tensor::{DType, Element, F8E4M3, F8E5M2, Released, Tensor, TensorMut, TensorSpec};
