//! The wire format as a codec with no I/O: bytes in, values out.
//!
//! `docs/protocol.md` specifies the format. A connection opens with a [`Hello`] each way. A pipe
//! opens with a [`Marker`] and then carries [`Frame`]s. A large message travels as stripes, each
//! on its own stream behind a [`StripeHeader`], cut by a [`Layout`] and joined by an [`Assembly`].
//! A [`CreditNotice`] changes how much may be sent ahead. On one host, an [`Invitation`] leads to
//! shared memory, whose use [`SlotRecord`]s describe.
//!
//! ```
//! use tensorduct::wire::{Decoder, Encoder, Frame, Limits};
//! use tensorduct::{Message, Tensor};
//!
//! let message = Message::new().with_tensor("x", Tensor::from(vec![1.0f32, 2.0]));
//! let mut encoder = Encoder::new();
//! encoder.frame(&Frame::Inline(message.clone()))?;
//!
//! let mut decoder = Decoder::new(Limits::default());
//! let mut frames = Vec::new();
//! for mut chunk in encoder.drain() {
//!     while let Some(frame) = decoder.frame(&mut chunk)? {
//!         frames.push(frame);
//!     }
//! }
//! assert_eq!(frames, [Frame::Inline(message)]);
//! # Ok::<(), tensorduct::Error>(())
//! ```

mod assembly;
mod cursor;
mod decoder;
mod descriptor;
mod encoder;
mod fetch;
mod frame;
mod greeting;
mod layout;
mod limits;
mod message;
mod notice;
mod ranges;
mod same_host;
mod stripe;

pub use assembly::{Assembly, StripeReader};
pub use decoder::Decoder;
pub(crate) use encoder::EncodedDescriptor;
pub use encoder::Encoder;
pub(crate) use fetch::Fetch;
pub use frame::{Frame, Reason};
pub use greeting::{Hello, Marker};
pub use layout::Layout;
pub use limits::Limits;
pub use notice::{CreditNotice, Notice};
pub use same_host::{Invitation, SlotRecord};
pub use stripe::StripeHeader;

pub(crate) use cursor::Cursor;
pub use descriptor::Descriptor;
pub use message::Message;

/// The version of the protocol. Additions use capability bits and leave it alone.
pub const VERSION: u16 = 1;

/// The most tensor bytes that follow a descriptor on the pipe's own stream.
pub const MAX_INLINE_BYTES: u64 = 64 << 10;

/// The credit that each pipe has outside its connection's budget, so that none can be starved.
pub const RESERVE: u64 = 32 << 10;

/// The most connections in a session, counting the first.
pub(crate) const MAX_LANES: usize = 64;
