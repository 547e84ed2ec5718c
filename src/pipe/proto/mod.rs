//! The pipe protocol as state machines, with no I/O, clock, task or lock.
//!
//! A [`PipeTable`] holds every pipe of one connection. The application's calls and the peer's
//! frames go in, and frames and stripes come out. Whatever must happen outside, such as waking a
//! task, is noted in [`Effects`] for the caller to carry out.
//!
//! ```text
//!  PipeTable ─┬─ Schedule           which pipes have frames or stripes to send
//!             ├─ ConnectionState    the credit that all pipes share, and the Effects
//!             └─ PipeState, each ─┬─ Outbound    each Outgoing message, and an Ending
//!                                 └─ Inbound     each Incoming one, Posted buffers, and an Ending
//! ```

mod connection;
mod credit;
mod effects;
mod ending;
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(feature = "fuzzing"), allow(dead_code))]
pub(crate) mod harness;
mod inbound;
mod incoming;
mod outbound;
mod outgoing;
mod pipe;
mod posted;
mod schedule;
mod table;
#[cfg(test)]
mod tests;
mod uploads;

pub(crate) use connection::ConnectionState;
pub(crate) use credit::{Demand, MemoryUsage, OutsideCredit, Terms};
pub(crate) use effects::Effects;
pub(crate) use inbound::{Destination, Next};
pub(crate) use incoming::{AssemblyPlan, Incoming, Taken};
pub(crate) use outgoing::{Outgoing, Stripe};
pub(crate) use pipe::PipeState;
pub(crate) use table::PipeTable;
