//! What follows the marker on a pipe's stream, in each direction.

use bytes::{BufMut, BytesMut};

use super::{Cursor, Descriptor, Layout, Limits, Message};
use crate::{Error, ErrorKind, Result};

/// One unit of a pipe's stream. Messages are numbered from 0 in each direction.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Frame {
    /// A message whose tensors follow its descriptor on this stream.
    Inline(Message),
    /// A message whose tensors travel as stripes.
    Striped {
        /// What the message holds.
        descriptor: Box<Descriptor>,
        /// The size of its stripes, as a power of two.
        stripe_shift: u8,
        /// Whether the stripes wait for a [`Grant`](Self::Grant), instead of using credit.
        ask: bool,
    },
    /// No more messages follow: a clean end.
    Finish,
    /// No more messages follow, although the application did not finish.
    Quit(Reason),
    /// The pipe is over in both directions, and messages not yet taken are dropped.
    Abort(Reason),
    /// The application has taken or refused this many messages in all.
    Receipt(u64),
    /// The end has arrived, and every message before it was taken or refused.
    Drained,
    /// The message with this number may send its stripes.
    Grant(u64),
    /// The application declined the message with this number.
    Refuse(u64, Reason),
    /// The application takes no more messages.
    Stop(Reason),
    /// How the receiver would like to be sent to.
    Window {
        /// The most credit that this pipe should use.
        bytes: u64,
        /// Whether every striped message should ask first.
        ask: bool,
    },
}

pub(super) mod kind {
    pub(in crate::wire) const INLINE: u8 = 1;
    pub(in crate::wire) const STRIPED: u8 = 2;
    pub(in crate::wire) const ASK: u8 = 3;
    pub(super) const FINISH: u8 = 4;
    pub(super) const QUIT: u8 = 5;
    pub(super) const ABORT: u8 = 6;
    pub(super) const RECEIPT: u8 = 7;
    pub(super) const DRAINED: u8 = 8;
    pub(super) const GRANT: u8 = 9;
    pub(super) const REFUSE: u8 = 10;
    pub(super) const STOP: u8 = 11;
    pub(super) const WINDOW: u8 = 12;
    /// Kinds from here up are optional, and a reader that does not know one skips it.
    pub(in crate::wire) const OPTIONAL: u8 = 128;
}

impl Frame {
    /// The kind and the body's length.
    pub(super) const HEAD: usize = 5;

    /// The longest body of a frame that is not a message.
    const MAX_CONTROL_BYTES: usize = 4096;

    /// The whole length of the frame that starts with `head`, without any inline tensors.
    pub(super) fn measure(head: &[u8]) -> Result<usize> {
        let mut cursor = Cursor::new(head, "frame");
        let (kind, len) = (cursor.u8()?, cursor.u32()? as usize);
        let most = match kind {
            kind::INLINE..=kind::ASK => Limits::MAX_DESCRIPTOR_BYTES + 1,
            kind::FINISH..=kind::WINDOW | kind::OPTIONAL.. => Self::MAX_CONTROL_BYTES,
            _ => return Err(Error::protocol(format!("a frame has the unknown kind {kind}"))),
        };
        if len > most {
            let text = format!("a frame of kind {kind} has {len} bytes, over the limit of {most}");
            return Err(Error::protocol(text));
        }
        Ok(Self::HEAD + len)
    }

    /// Writes the body, without any inline tensors, and returns the kind.
    pub(super) fn encode_body(&self, out: &mut BytesMut) -> u8 {
        match self {
            Self::Inline(message) => message.0.descriptor.encode(out),
            Self::Striped { descriptor, stripe_shift, .. } => {
                out.put_u8(*stripe_shift);
                descriptor.encode(out);
            }
            Self::Finish | Self::Drained => {}
            Self::Quit(reason) | Self::Abort(reason) | Self::Stop(reason) => reason.encode(out),
            Self::Receipt(number) | Self::Grant(number) => out.put_u64_le(*number),
            Self::Refuse(number, reason) => {
                out.put_u64_le(*number);
                reason.encode(out);
            }
            Self::Window { bytes, ask } => {
                out.put_u64_le(*bytes);
                out.put_u8((*ask).into());
            }
        }
        match self {
            Self::Inline(_) => kind::INLINE,
            Self::Striped { ask: false, .. } => kind::STRIPED,
            Self::Striped { ask: true, .. } => kind::ASK,
            Self::Finish => kind::FINISH,
            Self::Quit(_) => kind::QUIT,
            Self::Abort(_) => kind::ABORT,
            Self::Receipt(_) => kind::RECEIPT,
            Self::Drained => kind::DRAINED,
            Self::Grant(_) => kind::GRANT,
            Self::Refuse(..) => kind::REFUSE,
            Self::Stop(_) => kind::STOP,
            Self::Window { .. } => kind::WINDOW,
        }
    }

    /// Reads the body of any known kind but an inline message.
    pub(super) fn decode_body(kind: u8, body: &mut Cursor<'_>, limits: &Limits) -> Result<Self> {
        Ok(match kind {
            kind::STRIPED | kind::ASK => Self::Striped {
                stripe_shift: Layout::check_shift(body.u8()?)?,
                descriptor: {
                    let mut descriptor = Box::<Descriptor>::default();
                    descriptor.decode(body, limits)?;
                    descriptor
                },
                ask: kind == kind::ASK,
            },
            kind::FINISH => Self::Finish,
            kind::QUIT => Self::Quit(Reason::decode(body)?),
            kind::ABORT => Self::Abort(Reason::decode(body)?),
            kind::RECEIPT => Self::Receipt(body.u64()?),
            kind::DRAINED => Self::Drained,
            kind::GRANT => Self::Grant(body.u64()?),
            kind::REFUSE => Self::Refuse(body.u64()?, Reason::decode(body)?),
            kind::STOP => Self::Stop(Reason::decode(body)?),
            kind::WINDOW => Self::Window { bytes: body.u64()?, ask: body.u8()? & 1 == 1 },
            _ => return Err(Error::protocol(format!("a frame has the unknown kind {kind}"))),
        })
    }
}

/// Why one end gave up on a message, a pipe or a connection: a code and a line for people.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reason {
    kind: ErrorKind,
    text: String,
}

/// The wire code of a kind is its index here. Other kinds and unknown codes become the first.
const CODES: [ErrorKind; 12] = [
    ErrorKind::Aborted,
    ErrorKind::Closed,
    ErrorKind::Refused,
    ErrorKind::Protocol,
    ErrorKind::NotFound,
    ErrorKind::TooLarge,
    ErrorKind::OutOfMemory,
    ErrorKind::TimedOut,
    ErrorKind::InvalidInput,
    ErrorKind::AlreadyExists,
    ErrorKind::Overloaded,
    ErrorKind::PermissionDenied,
];

impl Reason {
    /// The longest text that is sent, in bytes. The rest is cut off.
    pub const MAX_TEXT_BYTES: usize = 1024;

    /// A reason that gives the other end an error of `kind`, if the wire has a code for it.
    pub fn new(kind: ErrorKind, text: &str) -> Self {
        let mut len = text.len().min(Self::MAX_TEXT_BYTES);
        while !text.is_char_boundary(len) {
            len -= 1;
        }
        Self { kind: Self::kind_of(Self::code_of(kind).into()), text: text[..len].to_owned() }
    }

    /// The error that this reason gives the end that receives it.
    pub fn to_error(&self) -> Error {
        Error::new(self.kind, &self.text)
    }

    pub(crate) fn from_code(code: u64, text: &str) -> Self {
        Self::new(Self::kind_of(code), text)
    }

    pub(crate) fn code(&self) -> u16 {
        Self::code_of(self.kind)
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn code_of(kind: ErrorKind) -> u16 {
        CODES.iter().position(|&known| known == kind).unwrap_or(0) as u16
    }

    fn kind_of(code: u64) -> ErrorKind {
        *usize::try_from(code).ok().and_then(|code| CODES.get(code)).unwrap_or(&CODES[0])
    }

    pub(crate) fn encode(&self, out: &mut impl BufMut) {
        out.put_u16_le(self.code());
        out.put_u16_le(self.text.len() as u16);
        out.put_slice(self.text.as_bytes());
    }

    pub(crate) fn decode(cursor: &mut Cursor<'_>) -> Result<Self> {
        Ok(Self::from_code(cursor.u16()?.into(), cursor.text()?))
    }
}

impl From<&Error> for Reason {
    fn from(error: &Error) -> Self {
        Self::new(error.kind(), error.message())
    }
}
