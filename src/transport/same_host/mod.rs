//! Shared memory between two processes of one user, and the Unix socket that goes with it.
//!
//! The memory holds nothing but tensors' bytes. All that steers a copy comes over the socket, so
//! nothing that a peer writes to the memory can lead this end astray. Neither has a name in any file
//! system, and both go with the last process that has them.

mod door;
mod link;
mod slots;

pub(crate) use door::{Door, visit};
pub(crate) use link::Link;
pub(crate) use slots::Slots;
