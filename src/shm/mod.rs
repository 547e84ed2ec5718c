//! Tensors in memory that the processes of one host share.
//!
//! Neither a segment nor the socket that hands it over has a name in any file system, so a crash
//! leaves nothing behind: the kernel frees each with its last user.

#[cfg(not(target_os = "linux"))]
compile_error!(
    "the `shm` feature, which `kv` turns on, needs Linux; set `default-features = false` for tensorduct and list the features that you use"
);

mod channel;
mod mapping;
mod peer_process;
mod sealed;
mod segment;
mod tensor;

pub(crate) use channel::{Channel, Door};
pub(crate) use sealed::Sealed;
pub use tensor::SharedTensor;
