//! A tensor that can be sent while its rows are still being written.

use std::{
    convert::Infallible,
    ops::Range,
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{LentBytes, Loan, Tensor, TensorMut, TensorSpec, storage::Storage};
use crate::{Result, sync::lock};

/// Written by the first thread that needs it. Any other waits for that one.
type Piece = LazyLock<Bytes, Box<dyn FnOnce() -> Bytes + Send>>;

/// Dropped with the last share of the tensor's memory, which those who track it then hear of.
type Signals = Arc<Mutex<Vec<oneshot::Sender<Infallible>>>>;

struct Written {
    memory: LentBytes,
    _signals: Signals,
}

pub(super) struct Gradual {
    /// A piece whose writing panicked stays poisoned, so none is ever seen half written.
    pieces: AssertUnwindSafe<Vec<Piece>>,
    piece_bytes: usize,
    len: usize,
    /// An aligned copy of all pieces, if anyone asks for the bytes as one slice.
    whole: OnceLock<Vec<u64>>,
    signals: Signals,
}

impl Tensor {
    /// A tensor whose rows `write` fills, `rows_in_piece` at a time, when they are first needed.
    ///
    /// Also returns the work of writing them all in order, for another thread to do meanwhile. `write`
    /// is dropped once every piece is written, or the tensor is gone.
    pub(crate) fn gradual<W: Fn(Range<usize>, &mut [u8]) + Send + Sync + 'static>(
        spec: TensorSpec,
        rows_in_piece: usize,
        write: W,
    ) -> Result<(Self, impl FnOnce() + Send + use<W>)> {
        let (count, width, write) = (spec.shape()[0], spec.row_bytes(), Arc::new(write));
        let (_, mut rest) = Loan::new(TensorMut::to_overwrite(spec.clone())?);
        let signals = Signals::default();
        let piece = |first: usize| {
            let rows = first..count.min(first + rows_in_piece);
            let (mut memory, write) = (rest.split_to(rows.len() * width), write.clone());
            let _signals = signals.clone();
            Piece::new(Box::new(move || {
                write(rows, memory.bytes_mut());
                Bytes::from_owner(Written { memory, _signals })
            }))
        };
        let gradual = Arc::new(Gradual {
            pieces: AssertUnwindSafe((0..count).step_by(rows_in_piece).map(piece).collect()),
            piece_bytes: rows_in_piece * width,
            len: spec.byte_len(),
            whole: OnceLock::new(),
            signals,
        });
        let (wanted, pieces) = (Arc::downgrade(&gradual), gradual.pieces.len());
        let write_all = move || {
            for index in 0..pieces {
                let Some(gradual) = wanted.upgrade() else { return };
                LazyLock::force(&gradual.pieces[index]);
            }
        };
        Ok((Self::from_parts(spec, Storage::Gradual(gradual)), write_all))
    }
}

impl AsRef<[u8]> for Written {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref()
    }
}

impl Gradual {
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

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::DType;

    type Log = Arc<Mutex<Vec<Range<usize>>>>;

    /// Seven rows of three bytes, each holding its number, and the log of what has been written.
    fn numbered() -> (Tensor, impl FnOnce(), Log) {
        let log = Log::default();
        let held = log.clone();
        let write = move |rows: Range<usize>, out: &mut [u8]| {
            held.lock().unwrap().push(rows.clone());
            out.chunks_mut(3).zip(rows).for_each(|(place, row)| place.fill(row as u8));
        };
        let spec = TensorSpec::new(DType::U8, &[7, 3]).unwrap();
        let (tensor, write_all) = Tensor::gradual(spec, 2, write).unwrap();
        (tensor, write_all, log)
    }

    #[test]
    fn each_piece_is_written_once_by_whoever_needs_it_first_and_then_the_writer_is_dropped() {
        let (tensor, write_all, log) = numbered();
        let mut shared = Vec::new();
        tensor.share_bytes(11..14, &mut shared).unwrap();
        assert_eq!(shared.concat(), [3, 4, 4]);
        write_all();
        assert_eq!(*log.lock().unwrap(), [2..4, 4..6, 0..2, 6..7]);
        assert_eq!(Arc::strong_count(&log), 1);
        let all = Vec::from_iter((0..21).map(|index| index / 3));
        assert_eq!(tensor.as_bytes().unwrap(), all);
        assert_eq!(tensor.rows(6..7).unwrap().as_bytes().unwrap(), [6; 3]);
    }

    #[test]
    fn tracking_writes_nothing_and_lasts_until_the_last_share_is_dropped() {
        let (tensor, _, log) = numbered();
        let (tensor, mut released) = tensor.track();
        let mut shared = Vec::new();
        tensor.share_bytes(0..1, &mut shared).unwrap();
        drop(tensor);
        assert_eq!(log.lock().unwrap().len(), 1);
        assert!((&mut released).now_or_never().is_none());
        drop(shared);
        assert!(released.now_or_never().is_some());
    }

    #[test]
    fn a_tensor_that_is_dropped_is_never_written() {
        let (tensor, write_all, log) = numbered();
        drop(tensor);
        assert_eq!(Arc::strong_count(&log), 1);
        write_all();
        assert!(log.lock().unwrap().is_empty());
    }
}
