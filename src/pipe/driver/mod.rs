//! The tasks that move bytes between a session and its QUIC connections.
//!
//! Each connection is owned by one task, which takes *turns*: it reads the packets that have come,
//! gives their contents to the session, fetches what the session has to send, and sends packets.
//! The primary connection carries frames, credit notices and stripes, and each lane only stripes.
//! Between two processes on one host, a further task moves the stripes through shared memory.

mod frames;
mod idle;
mod lane;
mod meter;
mod notices;
mod primary;
mod reorder;
#[cfg(target_os = "linux")]
mod same_host;
mod stripes_in;
mod stripes_out;
mod yielding;

pub(super) use lane::run_lane;
pub(super) use primary::{OnNewPipe, PrimaryDriver};
#[cfg(target_os = "linux")]
pub(super) use same_host::run_same_host;
pub(super) use stripes_in::MAX_STRIPES;
