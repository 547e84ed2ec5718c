//! Tensors: a dtype, a shape and aligned bytes.

#[cfg(target_endian = "big")]
compile_error!(
    "tensorduct sends tensors as they lie in memory, so it needs a little-endian target"
);

mod array;
mod buffer;
mod dtype;
mod element;
mod encoding;
mod maps;
mod mutable;
mod released;
#[cfg(feature = "shm")]
mod rows;
#[cfg(feature = "safetensors")]
pub mod safetensors;
mod shared;
mod spec;
mod storage;

pub use dtype::DType;
pub use element::{Element, F8E4M3, F8E5M2};
pub use encoding::Encoding;
pub use mutable::TensorMut;
pub use released::Released;
pub use shared::Tensor;
pub use spec::TensorSpec;
