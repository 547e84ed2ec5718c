//! Turns the chunks of a stream, cut anywhere, back into a marker and frames.

use bytes::{Buf, Bytes};

use super::{Cursor, Frame, Limits, Marker, Message, frame::kind, message::Parts};
use crate::{Result, Tensor};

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
    /// Holds the tensors that are whole.
    message: Message,
    /// The start of the next.
    partial: Vec<u8>,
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
            if let Some(inline) = &mut self.inline {
                let whole = inline.fill(input)?;
                return Ok(self
                    .inline
                    .take_if(|_| whole)
                    .map(|inline| Frame::Inline(inline.message)));
            }
            let Self { limits, partial, inline } = self;
            let decode = |bytes: &[u8]| {
                let mut body = Cursor::new(&bytes[Frame::HEAD..], "frame");
                let frame = match bytes[0] {
                    kind::OPTIONAL.. => return Ok(None),
                    kind::INLINE => {
                        *inline = Some(Inline::new(&mut body, limits)?);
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

    /// How many bytes it holds of a frame that asks, which no credit covers.
    pub(crate) fn partial_ask_bytes(&self) -> u64 {
        if self.partial.first() == Some(&kind::ASK) { self.partial.len() as u64 } else { 0 }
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
    fn new(body: &mut Cursor<'_>, limits: &Limits) -> Result<Self> {
        let mut message = Message::new();
        let Parts { descriptor, tensors, .. } = &mut *message.0;
        descriptor.decode(body, limits)?;
        descriptor.check_inline()?;
        tensors.reserve_exact(descriptor.entries.len());
        Ok(Self { message, partial: Vec::new() })
    }

    /// Returns whether every tensor is whole.
    fn fill(&mut self, input: &mut Bytes) -> Result<bool> {
        let Parts { descriptor, tensors, .. } = &mut *self.message.0;
        for entry in &descriptor.entries[tensors.len()..] {
            let missing = entry.spec.byte_len() - self.partial.len();
            let len = missing.min(input.len());
            if self.partial.is_empty() {
                self.partial = Vec::with_capacity(missing);
            }
            self.partial.extend_from_slice(&input[..len]);
            input.advance(len);
            if len < missing {
                return Ok(false);
            }
            // One allocation, which every common allocator aligns well enough to need no other.
            let bytes = std::mem::take(&mut self.partial).into();
            tensors.push(Tensor::from_spec(entry.spec.clone(), bytes)?);
        }
        Ok(true)
    }
}
