//! The shared, read-only bytes behind a tensor.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use super::buffer::Buffer;
use crate::cuda::DeviceBytes;

/// Exactly the bytes of one tensor. Clones share them.
#[derive(Clone)]
pub(super) enum Storage {
    /// Kept apart from `Bytes`, which never gives an owner back, so that it can be written again.
    Own(Part),
    Foreign(Bytes),
    /// It has no [`bytes`](Self::bytes).
    Device(DeviceBytes),
    #[cfg(feature = "kv")]
    Pieces(Arc<super::pieces::Pieces>),
}

#[derive(Clone)]
pub(super) struct Part {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Storage {
    pub(super) fn new(buffer: Buffer, range: Range<usize>) -> Self {
        match buffer {
            Buffer::Device(bytes) => Self::Device(bytes),
            buffer => Self::Own(Part { buffer: Arc::new(buffer), range }),
        }
    }

    /// The size of the buffer that these bytes are a part of, if that is known.
    #[cfg(feature = "kv")]
    pub(super) fn buffer_len(&self) -> Option<usize> {
        match self {
            Self::Own(part) if !matches!(*part.buffer, Buffer::Bytes(_)) => {
                Some(part.buffer.bytes().len())
            }
            _ => None,
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(part) => part.as_ref(),
            Self::Foreign(bytes) => bytes,
            Self::Device(_) => unreachable!("the caller has seen that it is on the host"),
            #[cfg(feature = "kv")]
            Self::Pieces(pieces) => pieces.bytes(),
        }
    }

    pub(super) fn to_bytes(&self) -> Bytes {
        match self {
            Self::Own(part) => Bytes::from_owner(part.clone()),
            Self::Foreign(bytes) => bytes.clone(),
            _ => Bytes::from_owner(self.clone()),
        }
    }

    /// Appends the bytes in `range`, without copying them.
    pub(super) fn share(&self, range: Range<usize>, out: &mut Vec<Bytes>) {
        match self {
            #[cfg(feature = "kv")]
            Self::Pieces(pieces) => pieces.share(range, out),
            _ => out.push(self.to_bytes().slice(range)),
        }
    }

    /// Shares `range`, which lies within these bytes.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Own(part) => {
                let range = part.range.start + range.start..part.range.start + range.end;
                Self::Own(Part { buffer: Arc::clone(&part.buffer), range })
            }
            Self::Foreign(bytes) => Self::Foreign(bytes.slice(range)),
            Self::Device(bytes) => Self::Device(bytes.slice(range)),
            #[cfg(feature = "kv")]
            Self::Pieces(_) => Self::Foreign(self.to_bytes().slice(range)),
        }
    }

    /// The buffer and the place of these bytes in it, if it is writable and not shared.
    pub(super) fn try_into_buffer(self) -> Result<(Buffer, Range<usize>), Self> {
        match self {
            Self::Own(Part { buffer, range }) => match Arc::try_unwrap(buffer) {
                Ok(buffer) => Ok((buffer, range)),
                Err(buffer) => Err(Self::Own(Part { buffer, range })),
            },
            Self::Foreign(bytes) => {
                let range = 0..bytes.len();
                Ok((Buffer::Bytes(bytes.try_into_mut().map_err(Self::Foreign)?), range))
            }
            Self::Device(mut bytes) => {
                let range = 0..bytes.len();
                if bytes.is_unique() {
                    Ok((Buffer::Device(bytes), range))
                } else {
                    Err(Self::Device(bytes))
                }
            }
            #[cfg(feature = "kv")]
            Self::Pieces(_) => Err(self),
        }
    }
}

impl AsRef<[u8]> for Storage {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.buffer.bytes()[self.range.clone()]
    }
}
