//! A list of tensors as one run of elements, and how that is cut into chunks.

use std::ops::Range;

use crate::{DType, Encoding, TensorSpec};

/// The most bytes in an exact chunk on the network. An owner waits for a whole chunk before it
/// combines it, which takes 8 ms when three flows share 400 Mbit/s. A few chunks fit a core's cache.
pub(super) const EXACT_CHUNK_BYTES: usize = 128 << 10;

/// The most bytes in any exact chunk. Through shared memory, waking the peer for a message costs as
/// much as copying 128 KiB.
pub(super) const LARGE_CHUNK_BYTES: usize = 512 << 10;

/// The most elements in a lossy chunk, which in 16 bits are as many bytes as an exact one.
const LOSSY_CHUNK_ELEMENTS: usize = EXACT_CHUNK_BYTES / 2;

#[derive(Debug)]
pub(in crate::group) struct Flattened {
    specs: Vec<TensorSpec>,
    /// The number of each tensor's first element, and then the number of all elements.
    starts: Vec<usize>,
    byte_len: usize,
}

/// Elements of one dtype that travel in one message. They may belong to several tensors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::group) struct Chunk {
    pub(in crate::group) dtype: DType,
    pub(in crate::group) elements: Range<usize>,
}

impl Flattened {
    /// `specs` describe tensors that exist, so their sum cannot overflow.
    pub(in crate::group) fn new(specs: Vec<TensorSpec>) -> Self {
        let mut starts = vec![0];
        for spec in &specs {
            starts.push(starts[starts.len() - 1] + spec.len());
        }
        Self { byte_len: specs.iter().map(TensorSpec::byte_len).sum(), specs, starts }
    }

    pub(in crate::group) fn specs(&self) -> &[TensorSpec] {
        &self.specs
    }

    pub(in crate::group) fn all(&self) -> Range<usize> {
        self.elements_of(0..self.specs.len())
    }

    pub(in crate::group) fn byte_len(&self) -> usize {
        self.byte_len
    }

    pub(super) fn elements_of(&self, tensors: Range<usize>) -> Range<usize> {
        self.starts[tensors.start]..self.starts[tensors.end]
    }

    /// The chunk with which `elements` begin. It depends only on their dtypes, so a sender and a
    /// receiver cut alike even if the elements lie at different places in their tensors.
    pub(in crate::group) fn first_chunk(
        &self,
        elements: &Range<usize>,
        encoding: Encoding,
    ) -> Option<Chunk> {
        self.first_chunk_within(elements, encoding, EXACT_CHUNK_BYTES)
    }

    /// The same, where an exact chunk has up to `bytes`, and at least one element.
    pub(super) fn first_chunk_within(
        &self,
        elements: &Range<usize>,
        encoding: Encoding,
        bytes: usize,
    ) -> Option<Chunk> {
        let dtype = self.specs[self.pieces(elements.clone()).next()?.0].dtype();
        let most = match encoding {
            Encoding::Exact => (bytes.min(LARGE_CHUNK_BYTES) / dtype.size()).max(1),
            _ => LOSSY_CHUNK_ELEMENTS,
        };
        let pieces = self.pieces(elements.start..elements.end.min(elements.start + most));
        let alike = pieces.take_while(|(tensor, _)| self.specs[*tensor].dtype() == dtype);
        let len = alike.map(|(_, bytes)| bytes.len()).sum::<usize>() / dtype.size();
        Some(Chunk { dtype, elements: elements.start..elements.start + len })
    }

    /// Each tensor that holds some of `elements`, and which of its bytes those are.
    pub(super) fn pieces(
        &self,
        elements: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Range { start, end } = elements;
        let first = self.starts.partition_point(|&first| first <= start) - 1;
        let tensors = (first..self.specs.len()).take_while(move |&next| self.starts[next] < end);
        let pieces = tensors.map(move |tensor| {
            let first = self.starts[tensor];
            let size = self.specs[tensor].dtype().size();
            let from = start.max(first) - first;
            let to = end.min(self.starts[tensor + 1]) - first;
            (tensor, from * size..to * size)
        });
        pieces.filter(|(_, bytes)| !bytes.is_empty())
    }
}

impl Chunk {
    /// The tensor that holds just these elements.
    pub(super) fn spec(&self) -> TensorSpec {
        TensorSpec::new(self.dtype, &[self.elements.len()]).expect("a chunk is small")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_spans_tensors_of_one_dtype_and_passes_over_empty_ones() {
        let specs = [(DType::F32, 3), (DType::I8, 0), (DType::F32, 40_000), (DType::I64, 2)];
        let specs = specs.map(|(dtype, len)| TensorSpec::new(dtype, &[len]).unwrap());
        let flattened = Flattened::new(specs.into());
        let mut rest = 1..flattened.all().end;
        let mut chunks = Vec::new();
        while let Some(chunk) = flattened.first_chunk(&rest, Encoding::Exact) {
            rest.start = chunk.elements.end;
            chunks.push((chunk.dtype, chunk.elements));
        }
        let expected =
            [(DType::F32, 1..32_769), (DType::F32, 32_769..40_003), (DType::I64, 40_003..40_005)];
        assert_eq!(chunks, expected);
        assert_eq!(Vec::from_iter(flattened.pieces(2..5)), [(0, 8..12), (2, 0..8)]);
    }
}
