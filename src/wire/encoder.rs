//! Turns markers and frames into chunks of a stream.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Descriptor, Frame, Layout, Marker, Message, frame::kind};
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

/// The bytes of a large descriptor, made ahead so that appending it is quick. A small one is left
/// for the encoder to write in place, which saves an allocation.
#[derive(Debug, Default)]
pub(crate) struct EncodedDescriptor(Option<Bytes>);

impl EncodedDescriptor {
    /// About a microsecond of copying.
    const LARGE: usize = 16 << 10;

    /// `descriptor` is valid.
    pub(crate) fn if_large(descriptor: &Descriptor) -> Self {
        if descriptor.encoded_len() < Self::LARGE {
            return Self(None);
        }
        let mut bytes = BytesMut::with_capacity(descriptor.encoded_len());
        descriptor.encode(&mut bytes);
        Self(Some(bytes.freeze()))
    }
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
                return self.inline(message, &EncodedDescriptor::default());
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
    pub(crate) fn inline(&mut self, message: &Message, encoded: &EncodedDescriptor) -> Result<()> {
        let mut copied = 0;
        for tensor in &message.0.tensors {
            // Any failure comes here, before the stream is touched.
            let len = tensor.as_bytes()?.len();
            if len <= COPY_BYTES {
                copied += len;
            }
        }
        self.descriptor_frame(kind::INLINE, &[], message.descriptor(), encoded, copied);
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

    /// Appends a Striped frame, or an Ask, for a message that is known to be valid.
    pub(crate) fn striped(
        &mut self,
        descriptor: &Descriptor,
        encoded: &EncodedDescriptor,
        stripe_shift: u8,
        ask: bool,
    ) {
        let kind = if ask { kind::ASK } else { kind::STRIPED };
        self.descriptor_frame(kind, &[stripe_shift], descriptor, encoded, 0);
    }

    /// Appends a valid frame that is not an inline message.
    pub(crate) fn control(&mut self, frame: &Frame) {
        self.reserve(0);
        // The head is filled in once the body's length is known.
        let start = self.tail.len();
        self.tail.extend_from_slice(&[0; Frame::HEAD]);
        self.tail[start] = frame.encode_body(&mut self.tail);
        let len = (self.tail.len() - start - Frame::HEAD) as u32;
        self.tail[start + 1..start + Frame::HEAD].copy_from_slice(&len.to_le_bytes());
    }

    /// Appends a frame whose body is `prefix` and a descriptor, with room for `extra` bytes after.
    fn descriptor_frame(
        &mut self,
        kind: u8,
        prefix: &[u8],
        descriptor: &Descriptor,
        encoded: &EncodedDescriptor,
        extra: usize,
    ) {
        let len = prefix.len() + descriptor.encoded_len();
        self.reserve(if encoded.0.is_some() { 0 } else { len + extra });
        self.tail.put_u8(kind);
        self.tail.put_u32_le(len as u32);
        self.tail.put_slice(prefix);
        match &encoded.0 {
            Some(bytes) => {
                self.cut();
                self.chunks.push(bytes.clone());
            }
            None => descriptor.encode(&mut self.tail),
        }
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
