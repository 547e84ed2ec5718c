//! Bytes in pieces, each of which is written when it is first needed.

use std::{
    convert::Infallible,
    ops::Range,
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::sync::lock;

/// Written by the first thread that needs it. Any other waits for that one.
type Piece = LazyLock<Bytes, Box<dyn FnOnce() -> Bytes + Send>>;

/// Dropped with the last share of the memory, which those who track it then hear of.
type Signals = Arc<Mutex<Vec<oneshot::Sender<Infallible>>>>;

pub(super) struct Pieces {
    /// A piece whose writing panicked stays poisoned, so none is ever seen half written.
    pieces: AssertUnwindSafe<Vec<Piece>>,
    piece_bytes: usize,
    len: usize,
    /// An aligned copy of all pieces, if anyone asks for the bytes as one slice.
    whole: OnceLock<Vec<u64>>,
    signals: Signals,
}

struct Written<M> {
    memory: M,
    _signals: Signals,
}

impl<M: AsRef<[u8]>> AsRef<[u8]> for Written<M> {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref()
    }
}

impl Pieces {
    /// Each of `writers` makes `piece_bytes` of the `len`, and the last what is left.
    pub(super) fn new<M: AsRef<[u8]> + Send + 'static>(
        len: usize,
        piece_bytes: usize,
        writers: impl Iterator<Item = impl FnOnce() -> M + Send + 'static>,
    ) -> Self {
        let signals = Signals::default();
        let pieces = writers.map(|write| {
            let _signals = signals.clone();
            Piece::new(Box::new(move || Bytes::from_owner(Written { memory: write(), _signals })))
        });
        let pieces = AssertUnwindSafe(pieces.collect());
        Self { pieces, piece_bytes, len, whole: OnceLock::new(), signals }
    }

    /// Sees that piece `index` is written. Returns false if there is no such piece.
    pub(super) fn write(&self, index: usize) -> bool {
        self.pieces.get(index).map(LazyLock::force).is_some()
    }

    pub(super) fn drop_with_memory(&self, signal: oneshot::Sender<Infallible>) {
        lock(&self.signals).push(signal);
    }

    /// Appends the bytes in `range`, without copying them.
    pub(super) fn share(&self, mut range: Range<usize>, out: &mut Vec<Bytes>) {
        while !range.is_empty() {
            let piece = &self.pieces[range.start / self.piece_bytes];
            let start = range.start % self.piece_bytes;
            let len = range.len().min(piece.len() - start);
            out.push(piece.slice(start..start + len));
            range.start += len;
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        let words = self.whole.get_or_init(|| {
            let mut words = vec![0; self.len.div_ceil(size_of::<u64>())];
            let places = bytemuck::cast_slice_mut(&mut words).chunks_mut(self.piece_bytes);
            for (place, piece) in places.zip(&*self.pieces) {
                place[..piece.len()].copy_from_slice(piece);
            }
            words
        });
        &bytemuck::cast_slice(words)[..self.len]
    }
}
