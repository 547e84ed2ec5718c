//! What precedes the body in the metadata of a call's messages. `docs/protocol.md` has the format.

use std::time::Duration;

use bytes::BufMut;
use serde::{Serialize, de::DeserializeOwned};

use super::{CallError, body};
use crate::{
    Error, Message, Result,
    wire::{Cursor, Reason},
};

/// The start of a call's first message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call<'a> {
    pub(crate) shape: Shape,
    /// The time that is left, so that the two ends' clocks need not agree.
    pub(crate) remaining: Option<Duration>,
    pub(crate) method: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Unary = 0,
    OneWay = 1,
    Streaming = 2,
}

/// The first byte of every other message.
const VALUE: u8 = 0;
const APPLICATION_ERROR: u8 = 1;
const NOT_RUN: u8 = 2;
const FAILED: u8 = 3;
const DONE: u8 = 4;

impl<'a> Call<'a> {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(self.len() + 116);
        out.put_u8(self.shape as u8);
        out.put_u64_le(micros(self.remaining));
        out.put_u8(check_name(self.method)?);
        out.put_slice(self.method.as_bytes());
        Ok(out)
    }

    pub(crate) fn decode(metadata: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(metadata, "call envelope");
        let shape = match cursor.u8()? {
            0 => Shape::Unary,
            1 => Shape::OneWay,
            2 => Shape::Streaming,
            other => return Err(Error::protocol(format!("a call has the unknown shape {other}"))),
        };
        let remaining =
            Some(cursor.u64()?).filter(|&micros| micros != u64::MAX).map(Duration::from_micros);
        if remaining.is_none() && shape != Shape::Streaming {
            return Err(Error::protocol("only a streaming call may have no deadline"));
        }
        let len = cursor.u8()?;
        let method = str::from_utf8(cursor.take(len.into())?);
        Ok(Self {
            shape,
            remaining,
            method: method.map_err(|_| Error::protocol("the method's name is not UTF-8"))?,
        })
    }

    pub(crate) fn len(&self) -> usize {
        10 + self.method.len()
    }

    /// Corrects the time that is left in an encoded call, after a wait.
    pub(super) fn restamp(message: Message, remaining: Option<Duration>) -> Message {
        let mut metadata = message.metadata().to_vec();
        metadata[1..9].copy_from_slice(&micros(remaining).to_le_bytes());
        message.with_metadata(metadata)
    }
}

fn micros(remaining: Option<Duration>) -> u64 {
    remaining.map_or(u64::MAX, |left| left.as_micros().min(u128::from(u64::MAX - 1)) as u64)
}

pub(super) fn check_name(name: &str) -> Result<u8> {
    let long =
        |_| Error::invalid(format!("a method's name has {} bytes; at most 255 fit", name.len()));
    name.len().try_into().map_err(long)
}

/// A reply, or an item of either stream.
pub(super) fn value(value: &impl Serialize) -> Result<Message> {
    body::encode(tagged(VALUE), value)
}

pub(super) fn application_error(error: &impl Serialize) -> Result<Message> {
    body::encode(tagged(APPLICATION_ERROR), error)
}

/// A failure of the call itself, before or after its handler `started`.
pub(super) fn failure(error: &Error, started: bool) -> Message {
    let mut out = tagged(if started { FAILED } else { NOT_RUN });
    Reason::from(error).encode(&mut out);
    Message::new().with_metadata(out)
}

/// The clean end of a stream, or the start of a one-way call.
pub(super) fn done() -> Message {
    Message::new().with_metadata(&[DONE][..])
}

/// Reads any message after the first. `None` is [`done`].
pub(crate) fn open<T: DeserializeOwned, E: DeserializeOwned>(
    message: Message,
) -> Result<Option<T>, CallError<E>> {
    let mut cursor = Cursor::new(message.metadata(), "reply");
    let tag = cursor.u8().map_err(CallError::Unknown)?;
    let reason = |mut cursor: Cursor<'_>| {
        let reason = Reason::decode(&mut cursor)?;
        cursor.end().map(|()| reason.to_error())
    };
    Err(match tag {
        VALUE => return body::decode(message, 1).map(Some).map_err(CallError::Unknown),
        DONE => return cursor.end().map(|()| None).map_err(CallError::Unknown),
        APPLICATION_ERROR => {
            body::decode(message, 1).map_or_else(CallError::Unknown, CallError::Application)
        }
        NOT_RUN => reason(cursor).map_or_else(CallError::Unknown, CallError::NotRun),
        FAILED => CallError::Unknown(reason(cursor).unwrap_or_else(|malformed| malformed)),
        _ => CallError::Unknown(Error::protocol(format!("a reply has the unknown tag {tag}"))),
    })
}

fn tagged(tag: u8) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    out.push(tag);
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn envelopes_have_these_bytes() {
        let call = Call {
            shape: Shape::OneWay,
            remaining: Some(Duration::from_micros(258)),
            method: "go",
        };
        let golden = b"\x01\x02\x01\0\0\0\0\0\0\x02go";
        assert_eq!(
            (call.encode().unwrap(), Call::decode(golden).unwrap()),
            (golden.to_vec(), call)
        );
        assert!((0..golden.len()).all(|cut| Call::decode(&golden[..cut]).is_err()));

        let busy = Error::new(ErrorKind::Overloaded, "x");
        let replies: [(Message, &[u8]); 5] = [
            (value(&7).unwrap(), b"\0\0\x07"),
            (application_error(&busy).unwrap(), b"\x01\0\x93\xaaOverloaded\xa1x\xc0"),
            (failure(&busy, false), b"\x02\x0a\0\x01\0x"),
            (failure(&busy, true), b"\x03\x0a\0\x01\0x"),
            (done(), b"\x04"),
        ];
        for (message, golden) in replies {
            assert_eq!(message.metadata(), golden);
        }
    }

    #[test]
    fn a_stray_byte_after_any_reply_is_an_error() {
        let busy = Error::new(ErrorKind::Overloaded, "x");
        let replies = [
            value(&7).unwrap(),
            application_error(&7).unwrap(),
            failure(&busy, false),
            failure(&busy, true),
            done(),
        ];
        // A number, and the start of an array.
        for (reply, stray) in replies.iter().flat_map(|reply| [(reply, 0), (reply, 0x91)]) {
            let longer = Message::new().with_metadata([reply.metadata(), &[stray][..]].concat());
            let Err(CallError::Unknown(error)) = open::<u8, u8>(longer) else {
                panic!("{reply:?}")
            };
            assert!(
                error.kind() == ErrorKind::Protocol && error.to_string().contains("stray"),
                "{error:?}"
            );
        }
    }
}
