//! Turns markers and frames into chunks of a stream.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Frame, Layout, MAX_INLINE_BYTES, Marker, limits::within};
use crate::{Result, Tensor};

/// Tensors up to this size are copied beside their descriptor. QUIC searches a stream's chunks
/// for each packet, so a chunk for every tiny tensor would cost far more than the copy.
const COPY_BYTES: usize = 2048;

/// A chunk is cut off at this size, so that a long run of messages is never moved to grow.
const CHUNK_BYTES: usize = 48 << 10;

/// Writes a pipe's stream as a list of chunks, which share the bytes of all but tiny tensors.
#[derive(Debug, Default)]
pub struct Encoder {
    chunks: Vec<Bytes>,
    tail: BytesMut,
}

impl Encoder {
    /// An encoder that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends the marker that opens a pipe.
    pub fn marker(&mut self, marker: &Marker) {
        self.reserve(0);
        marker.encode(&mut self.tail);
    }

    /// Appends a frame. Only a message can fail, and then nothing is appended.
    pub fn frame(&mut self, frame: &Frame) -> Result<()> {
        match frame {
            Frame::Inline(message) => {
                message.descriptor.check_format()?;
                within(message.descriptor.byte_len(), MAX_INLINE_BYTES, "inline bytes")?;
                message.tensors.iter().try_for_each(|tensor| tensor.as_bytes().map(drop))?;
            }
            Frame::Striped { descriptor, stripe_shift, .. } => {
                descriptor.check_format()?;
                Layout::check_shift(*stripe_shift)?;
            }
            _ => {}
        }
        self.checked_frame(frame)
    }

    /// As `frame`, for a message that was checked already. After an error the stream is broken.
    pub(crate) fn checked_frame(&mut self, frame: &Frame) -> Result<()> {
        let Frame::Inline(message) = frame else {
            self.control(frame);
            return Ok(());
        };
        let copied = message.tensors.iter().map(Tensor::byte_len).filter(|&len| len <= COPY_BYTES);
        self.reserve(message.descriptor.encoded_len() + copied.sum::<usize>());
        self.control(frame);
        for tensor in &message.tensors {
            if tensor.byte_len() <= COPY_BYTES {
                self.tail.put_slice(tensor.as_bytes()?);
            } else {
                self.cut();
                self.chunks.push(tensor.to_bytes()?);
            }
        }
        Ok(())
    }

    /// Appends a frame without the tensors of an inline message.
    pub(crate) fn control(&mut self, frame: &Frame) {
        self.reserve(0);
        let start = self.tail.len();
        self.tail.put_slice(&[0; Frame::HEAD]);
        self.tail[start] = frame.encode_body(&mut self.tail);
        let len = (self.tail.len() - start - Frame::HEAD) as u32;
        self.tail[start + 1..start + Frame::HEAD].copy_from_slice(&len.to_le_bytes());
    }

    /// Whether nothing waits to be drained.
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.tail.is_empty()
    }

    /// Takes all that was appended.
    pub fn drain(&mut self) -> impl Iterator<Item = Bytes> {
        let tail = std::mem::take(&mut self.tail);
        self.chunks.drain(..).chain((!tail.is_empty()).then(|| tail.freeze()))
    }

    /// Makes room for `len` bytes and a few small frames.
    fn reserve(&mut self, len: usize) {
        if self.tail.capacity() - self.tail.len() >= len + 32 {
            return;
        }
        if self.tail.len() >= CHUNK_BYTES {
            self.cut();
            self.tail.reserve(CHUNK_BYTES * 4 / 3);
        }
        self.tail.reserve(len + 192);
    }

    fn cut(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
    }
}
