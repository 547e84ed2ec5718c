//! Tensors, to and from Python by DLPack.

mod borrowed;
mod dtype;
mod export;
mod import;
mod lists;
mod on_gpu;

pub use dtype::{PythonDType, dtype_name};
pub use export::{Received, Tensor, copy_of_ids};
pub use import::{Outputs, input};
pub use lists::{ids, keys, weights};
