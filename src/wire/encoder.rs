//! Turns markers and frames into chunks of a stream.

use bytes::{Bytes, BytesMut};

use super::{Frame, Layout, Marker, Message, frame::kind};
use crate::Result;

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
                message.0.descriptor.check_format()?;
                message.0.descriptor.check_inline()?;
                return self.inline(message);
            }
            Frame::Striped { descriptor, stripe_shift, .. } => {
                descriptor.check_format()?;
                Layout::check_shift(*stripe_shift)?;
            }
            _ => {}
        }
        self.control(frame);
        Ok(())
    }

    /// Appends a message that is known to be valid and small.
    pub(crate) fn inline(&mut self, message: &Message) -> Result<()> {
        let mut copied = 0;
        for tensor in &message.0.tensors {
            // Any failure comes here, before the stream is touched.
            copied += Some(tensor.as_bytes()?.len()).filter(|&len| len <= COPY_BYTES).unwrap_or(0);
        }
        self.framed(message.0.descriptor.encoded_len() + copied, |out| {
            message.0.descriptor.encode(out);
            kind::INLINE
        });
        for tensor in &message.0.tensors {
            if tensor.byte_len() <= COPY_BYTES {
                self.tail.extend_from_slice(tensor.as_bytes()?);
            } else {
                self.cut();
                self.chunks.push(tensor.to_bytes()?);
            }
        }
        Ok(())
    }

    /// Appends a valid frame that is not an inline message.
    pub(crate) fn control(&mut self, frame: &Frame) {
        self.framed(0, |out| frame.encode_body(out));
    }

    /// Puts a frame's head before what `body` writes, of about `len` bytes. It returns the kind.
    fn framed(&mut self, len: usize, body: impl FnOnce(&mut BytesMut) -> u8) {
        self.reserve(len);
        let start = self.tail.len();
        self.tail.extend_from_slice(&[0; Frame::HEAD]);
        self.tail[start] = body(&mut self.tail);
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
            self.tail.reserve(CHUNK_BYTES + COPY_BYTES * 2);
        }
        self.tail.reserve(len + 192);
    }

    fn cut(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
    }
}
