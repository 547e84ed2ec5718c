//! GPUs, whose memory a [`Tensor`](crate::Tensor) can own or borrow.
//!
//! Such a tensor goes wherever one in host memory does: into a message, a call, a push or a group's
//! operation. NVIDIA's driver is loaded at run time, so building needs no toolkit. `docs/gpu.md` has
//! the rules.
//!
//! ```no_run
//! use tensorduct::{DType, Message, TensorMut, cuda::Device};
//!
//! # async fn step(pipe: &mut tensorduct::Pipe) -> tensorduct::Result<()> {
//! let gpu = Device::open(0)?;
//! let stream = gpu.new_stream()?;
//! let mut grad = TensorMut::zeros_on(&gpu, DType::F32, &[1024, 1024])?;
//! // Launch a kernel on `stream.handle()` that writes to `grad.device_address()`.
//! grad.order_after(&stream)?;
//! pipe.send(Message::new().with_tensor("grad", grad.freeze())).await?;
//!
//! pipe.post(vec![TensorMut::zeros_on(&gpu, DType::F32, &[1024, 1024])?]);
//! let weights = pipe.recv().await?;
//! # Ok(()) }
//! ```

// From the top, each file uses only those after it: `nvidia` and `simulated`, which are the two
// drivers; `copies`; `device`, `memory` and `engine`, which own each other; and `driver`.
mod copies;
mod device;
mod driver;
mod engine;
mod memory;
#[cfg(feature = "cuda")]
mod nvidia;
#[cfg(all(feature = "cuda", feature = "sim"))]
mod simulated;

pub(crate) use copies::{Copies, WeakCopies};
#[cfg(feature = "cuda")]
pub use device::{Device, Stream};
pub(crate) use memory::DeviceBytes;
#[cfg(all(feature = "cuda", feature = "sim"))]
#[doc(hidden)]
pub use simulated::{Kernel, Simulator};
