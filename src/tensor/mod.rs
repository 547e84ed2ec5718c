//! Tensors: a dtype, a shape and aligned bytes.

#[cfg(target_endian = "big")]
compile_error!(
    "tensorduct sends tensors as they lie in memory, so it needs a little-endian target"
);

mod array;
mod available;
mod buffer;
mod copy;
mod dtype;
mod element;
mod encoding;
mod foreign;
#[cfg(feature = "kv")]
mod gradual;
mod loan;
mod mutable;
#[cfg(feature = "cuda")]
mod on_device;
#[cfg(feature = "kv")]
mod pieces;
mod released;
mod reservation;
#[cfg(feature = "shm")]
mod rows;
#[cfg(feature = "safetensors")]
pub mod safetensors;
mod shared;
mod spare;
mod spec;
mod storage;

#[cfg(feature = "shm")]
pub(crate) use available::available_memory;
pub use dtype::DType;
pub use element::{Element, F8E4M3, F8E5M2};
pub use encoding::Encoding;
#[cfg(feature = "group")]
pub(crate) use encoding::to_bf16;
pub(crate) use loan::{Lent, Loan};
pub use mutable::TensorMut;
pub use released::Released;
pub(crate) use reservation::Reservation;
pub use shared::Tensor;
pub use spec::TensorSpec;
