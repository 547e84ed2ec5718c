//! Turns the chunks of a stream, cut anywhere, back into a marker and frames.

use bytes::{Buf, Bytes};

use super::{
    Cursor, Descriptor, Frame, Limits, MAX_INLINE_BYTES, Marker, Message, frame::kind,
    limits::within,
};
use crate::{Result, TensorMut};

/// Reads one direction of a pipe's stream.
///
/// Each call takes what it needs from the front of `input`, and returns `None` once `input` is
/// empty. Limits are checked before memory is allocated. After an error the stream cannot go on.
#[derive(Debug)]
pub struct Decoder {
    limits: Limits,
    /// The start of a marker or frame that the last chunk cut short.
    partial: Vec<u8>,
    inline: Option<Inline>,
}

/// An inline message whose tensors are still arriving.
#[derive(Debug)]
struct Inline {
    descriptor: Descriptor,
    buffers: Vec<TensorMut>,
    tensor: usize,
    offset: usize,
}

impl Decoder {
    /// A decoder at the start of a stream.
    pub fn new(limits: Limits) -> Self {
        Self { limits, partial: Vec::new(), inline: None }
    }

    /// Reads the marker, which precedes the frames of the end that opened the pipe.
    pub fn marker(&mut self, input: &mut Bytes) -> Result<Option<Marker>> {
        gather(&mut self.partial, input, Marker::HEAD, Marker::measure, Marker::decode)
    }

    /// Reads the next frame.
    pub fn frame(&mut self, input: &mut Bytes) -> Result<Option<Frame>> {
        loop {
            if let Some(mut inline) = self.inline.take() {
                if inline.fill(input)? {
                    let message = Message::from_buffers(inline.descriptor, inline.buffers);
                    return Ok(Some(Frame::Inline(message)));
                }
                self.inline = Some(inline);
                return Ok(None);
            }
            let Self { limits, partial, inline } = self;
            let decode = |bytes: &[u8]| {
                let mut body = Cursor::new(&bytes[Frame::HEAD..], "frame");
                let frame = match bytes[0] {
                    kind::OPTIONAL.. => return Ok(None),
                    kind::INLINE => {
                        *inline = Some(Inline::new(Descriptor::decode(&mut body, limits)?)?);
                        None
                    }
                    kind => Some(Frame::decode_body(kind, &mut body, limits)?),
                };
                body.end().map(|()| frame)
            };
            match gather(partial, input, Frame::HEAD, Frame::measure, decode)? {
                None => return Ok(None),
                Some(None) => {}
                Some(frame) => return Ok(frame),
            }
        }
    }

    /// Whether the stream could end here without cutting a frame short.
    pub fn is_between_frames(&self) -> bool {
        self.partial.is_empty() && self.inline.is_none()
    }
}

/// Decodes an item whose first `head` bytes tell its length: in place if `input` holds all of
/// it, or else by way of `partial`, which grows only as bytes arrive.
fn gather<T>(
    partial: &mut Vec<u8>,
    input: &mut Bytes,
    head: usize,
    measure: impl Fn(&[u8]) -> Result<usize>,
    decode: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<Option<T>> {
    if partial.is_empty() && input.len() >= head {
        let len = measure(&input[..head])?;
        if input.len() >= len {
            let item = decode(&input[..len])?;
            input.advance(len);
            return Ok(Some(item));
        }
    }
    let mut fill_to = |partial: &mut Vec<u8>, len: usize| {
        let more = len.saturating_sub(partial.len()).min(input.len());
        partial.extend_from_slice(&input[..more]);
        input.advance(more);
        partial.len() >= len
    };
    if !fill_to(partial, head) {
        return Ok(None);
    }
    let len = measure(&partial[..head])?;
    if !fill_to(partial, len) {
        return Ok(None);
    }
    decode(&std::mem::take(partial)).map(Some)
}

impl Inline {
    fn new(descriptor: Descriptor) -> Result<Self> {
        within(descriptor.byte_len(), MAX_INLINE_BYTES, "inline bytes")?;
        Ok(Self { buffers: descriptor.allocate()?, descriptor, tensor: 0, offset: 0 })
    }

    /// Returns whether every tensor is full.
    fn fill(&mut self, input: &mut Bytes) -> Result<bool> {
        while let Some(buffer) = self.buffers.get_mut(self.tensor) {
            let rest = &mut buffer.as_bytes_mut()?[self.offset..];
            let len = rest.len().min(input.len());
            input.copy_to_slice(&mut rest[..len]);
            if len < rest.len() {
                self.offset += len;
                return Ok(false);
            }
            (self.tensor, self.offset) = (self.tensor + 1, 0);
        }
        Ok(true)
    }
}
