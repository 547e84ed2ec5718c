//! The memory that the kernel writes datagrams to.

#![allow(unsafe_code)]

use bytes::BytesMut;

/// The kernel joins a run of packets into one buffer of up to this size.
pub(super) const SLOT_BYTES: usize = 1 << 16;

/// A shorter run is copied out, so that it cannot keep a whole slot in use.
const LEAST_LENT: usize = SLOT_BYTES / 3;

/// Room for one run of packets. A long run is decrypted where it lies.
#[derive(Default)]
pub(super) struct Slot(BytesMut);

impl Slot {
    /// The slot's whole memory: the same as before, unless a run in that is still in use.
    pub(super) fn room(&mut self) -> &mut [u8] {
        if self.0.len() < SLOT_BYTES {
            self.0.clear();
            if self.0.try_reclaim(SLOT_BYTES) {
                // SAFETY: `try_reclaim` never allocates, so this is the whole of the memory that
                // `zeroed` made below, every byte of which has been initialised ever since.
                unsafe { self.0.set_len(SLOT_BYTES) };
            } else {
                self.0 = BytesMut::zeroed(SLOT_BYTES);
            }
        }
        &mut self.0
    }

    /// The first `len` bytes of the [`room`](Self::room).
    pub(super) fn take(&mut self, len: usize) -> BytesMut {
        if len < LEAST_LENT { BytesMut::from(&self.0[..len]) } else { self.0.split_to(len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_never_overwritten_and_its_memory_is_used_again_once_it_is_dropped() {
        let mut slot = Slot::default();
        for len in [100, LEAST_LENT, SLOT_BYTES] {
            slot.room().fill(1);
            let kept = slot.take(len);
            slot.room().fill(2);
            assert_eq!(kept, vec![1; len]);

            drop(slot.take(len));
            assert_eq!(slot.room(), vec![2; SLOT_BYTES]);
        }
    }
}
