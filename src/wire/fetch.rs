//! Bringing a stripe's bytes from a GPU to the host, so that it can be cut.

use std::{
    sync::{Arc, OnceLock},
    task::Waker,
};

use bytes::Bytes;

use crate::{
    DType, Encoding, Result, TensorMut, TensorSpec,
    cuda::{Copies, DeviceBytes},
};

/// The pieces of one stripe that are in a GPU's memory, in order and as they travel.
#[derive(Debug)]
pub(crate) struct Fetch {
    copies: Copies,
    pieces: Vec<Arc<OnceLock<Bytes>>>,
}

impl Fetch {
    /// `waker` is woken once it is done.
    pub(super) fn start(
        pieces: impl Iterator<Item = (DeviceBytes, Encoding)>,
        waker: &Waker,
    ) -> Self {
        let copies = Copies::waking(waker);
        let start = |(bytes, encoding)| {
            let piece = Arc::<OnceLock<Bytes>>::default();
            let place = piece.clone();
            copies.download(bytes, move |bytes| {
                let encoded = encode(encoding, bytes)?;
                place.get_or_init(|| encoded);
                Ok(())
            });
            piece
        };
        Self { pieces: pieces.map(start).collect(), copies }
    }

    /// Whether its copies have ended, if only by failing.
    pub(crate) fn is_done(&self) -> bool {
        self.copies.outcome().is_some()
    }

    /// It must be done.
    pub(super) fn pieces(&self) -> Result<impl Iterator<Item = Bytes>> {
        self.copies.outcome().expect("a stripe leaves only once it is fetched")?;
        Ok(self.pieces.iter().map(|piece| piece.get().expect("its copy has succeeded").clone()))
    }
}

fn encode(encoding: Encoding, bytes: &[u8]) -> Result<Bytes> {
    if encoding != Encoding::Exact {
        return Ok(encoding.encode(bytes).into());
    }
    // A tensor's memory is used again, which saves the page faults of new memory.
    let mut copy = TensorMut::to_overwrite(TensorSpec::new(DType::U8, &[bytes.len()])?)?;
    copy.bytes_mut().copy_from_slice(bytes);
    copy.freeze().to_bytes()
}
