//! What a receiver accepts in one message.

use crate::{Error, ErrorKind, Result};

/// The largest message that an endpoint accepts.
///
/// Each end tells the other its limits when they connect, so an oversized message fails at the
/// sender, before any of it is sent.
///
/// ```
/// use tensorduct::{Config, Limits};
///
/// let config = Config::default().limits(Limits::default().message_bytes(256 << 20));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub(crate) message_bytes: u64,
    pub(crate) tensors: u32,
    pub(crate) metadata_bytes: u32,
}

impl Limits {
    /// The longest name of a tensor, in bytes.
    pub const MAX_NAME_BYTES: usize = 1024;

    /// The longest encoded descriptor: metadata, names and shapes together.
    pub const MAX_DESCRIPTOR_BYTES: usize = 8 << 20;

    /// Sets the most tensor bytes in a message. The default, 64 GiB, holds 32 billion parameters
    /// of 16 bits. A receiver allocates a message of this size only when the application asks
    /// for it.
    #[must_use]
    pub fn message_bytes(mut self, bytes: u64) -> Self {
        self.message_bytes = bytes;
        self
    }

    /// Sets the most tensors in a message. The default, 65,536, leaves room for a mixture of
    /// experts with a tensor for each expert of each layer.
    #[must_use]
    pub fn tensors(mut self, count: u32) -> Self {
        self.tensors = count;
        self
    }

    /// Sets the most bytes of metadata in a message. The default is 1 MiB; larger data belongs
    /// in a `u8` tensor.
    #[must_use]
    pub fn metadata_bytes(mut self, bytes: u32) -> Self {
        self.metadata_bytes = bytes;
        self
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { message_bytes: 64 << 30, tensors: 1 << 16, metadata_bytes: 1 << 20 }
    }
}

/// Refuses `found` of `what` when it is over `limit`, giving both numbers.
#[inline]
pub(super) fn within(found: u64, limit: u64, what: &str) -> Result<()> {
    if found <= limit { Ok(()) } else { Err(over(found, limit, what)) }
}

#[cold]
fn over(found: u64, limit: u64, what: &str) -> Error {
    let text = format!("the message has {found} {what}, over the receiver's limit of {limit}");
    Error::new(ErrorKind::TooLarge, text)
}
