//! Moves tensors between processes and datacenters over encrypted QUIC.

mod cluster;
mod error;
mod tensor;
mod text;
mod tls;

pub use bytes;
pub use half;
pub use ndarray;

pub use cluster::{Address, ToAddress};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "safetensors")]
pub use tensor::safetensors;
pub use tensor::{DType, Element, F8E4M3, F8E5M2, Released, Tensor, TensorMut, TensorSpec};
pub use tls::{ClusterKey, Credentials, Identity};
