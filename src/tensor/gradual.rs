//! A tensor that can be sent while its rows are still being written.

use std::{ops::Range, sync::Arc};

use super::{Loan, Tensor, TensorMut, TensorSpec, pieces::Pieces, storage::Storage};
use crate::Result;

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
        let writers = (0..count).step_by(rows_in_piece).map(|first| {
            let rows = first..count.min(first + rows_in_piece);
            let (mut memory, write) = (rest.split_to(rows.len() * width), write.clone());
            move || {
                write(rows, memory.bytes_mut());
                memory
            }
        });
        let pieces = Arc::new(Pieces::new(spec.byte_len(), rows_in_piece * width, writers));
        let wanted = Arc::downgrade(&pieces);
        let write_all = move || {
            let mut index = 0;
            while wanted.upgrade().is_some_and(|pieces| pieces.write(index)) {
                index += 1;
            }
        };
        Ok((Self::from_parts(spec, Storage::Pieces(pieces)), write_all))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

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
