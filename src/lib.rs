//! Moves tensors between processes and datacenters over encrypted QUIC.

mod error;

pub use bytes;
pub use half;
pub use ndarray;

pub use error::{Error, ErrorKind, Result};
