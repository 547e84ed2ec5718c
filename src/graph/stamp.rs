//! The metadata of each message from a sampler to a trainer.

use bytes::Bytes;

use crate::{Error, Result};

/// A kind byte, and then the epoch as a little-endian `u64`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub(super) epoch: u64,
    /// The message is the sender's end-of-epoch mark, and not a subgraph.
    pub(super) is_mark: bool,
}

impl Stamp {
    pub(super) fn encode(self) -> Bytes {
        [u8::from(self.is_mark)].into_iter().chain(self.epoch.to_le_bytes()).collect()
    }

    /// Later versions may append to the nine bytes.
    pub(super) fn decode(metadata: &[u8]) -> Result<Self> {
        match metadata.first_chunk::<9>() {
            Some(&[kind @ (0 | 1), ref epoch @ ..]) => {
                Ok(Self { epoch: u64::from_le_bytes(*epoch), is_mark: kind == 1 })
            }
            _ => Err(Error::protocol("a message is neither a subgraph nor the end of an epoch")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let (mark, bytes) = (Stamp { epoch: 0x0102, is_mark: true }, [1, 2, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(mark.encode(), bytes[..]);
        assert_eq!(Stamp::decode(&bytes).unwrap(), mark);
        assert!(Stamp::decode(&bytes[..8]).is_err() && Stamp::decode(&[2; 9]).is_err());
    }
}
