//! Moves and combines the elements of one operation. It knows nothing of views or of the network.
//!
//! The tensors of a call count as one run of elements, which travels in *chunks*. A member sends
//! *parts* of its input to their *owners*. An owner combines the parts of each chunk in rank order,
//! and sends the *result* to the members that want it. A [`Plan`] says who does which.

mod codec;
mod exchange;
mod feedback;
mod flattened;
mod floats;
mod memory;
mod plan;
mod progress;
mod reduce;
mod shares;
#[cfg(test)]
mod tests;

pub(super) use codec::{can_encode, pack, unpack};
pub(super) use exchange::{Exchange, Finished, Part, Treatment};
pub use feedback::Feedback;
pub(super) use memory::{Destination, ReadTensors, SharedTensors, Source};
pub(super) use plan::Plan;
pub use reduce::ReduceOp;
