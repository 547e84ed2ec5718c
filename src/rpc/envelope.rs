//! What precedes the body in the metadata of a call's messages. `docs/protocol.md` has the format.

use std::time::Duration;

use bytes::BufMut;
use serde::{Serialize, de::DeserializeOwned};

use super::{CallError, Headers, body};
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
    /// Whether headers follow the method's name.
    pub(crate) has_headers: bool,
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

/// Set in the first byte of any message that has headers.
const HAS_HEADERS: u8 = 0x80;

/// Any message after the first, whose body is not yet decoded.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) kind: AnswerKind,
    pub(super) headers: Headers,
    pub(super) message: Message,
    /// Where the body starts in the message's metadata.
    pub(super) body: usize,
}

#[derive(Debug)]
pub(super) enum AnswerKind {
    Value,
    ApplicationError,
    Done,
    NotRun(Error),
    Failed(Error),
}

impl<'a> Call<'a> {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(self.len() + 116);
        out.put_u8(self.shape as u8 | if self.has_headers { HAS_HEADERS } else { 0 });
        out.put_u64_le(micros(self.remaining));
        out.put_u8(check_name(self.method)?);
        out.put_slice(self.method.as_bytes());
        Ok(out)
    }

    pub(crate) fn decode(metadata: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(metadata, "call envelope");
        let first = cursor.u8()?;
        let shape = match first & !HAS_HEADERS {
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
            has_headers: first & HAS_HEADERS != 0,
        })
    }

    /// The headers in the `metadata` that this was read from, and where the body starts.
    pub(crate) fn headers(&self, metadata: &[u8]) -> Result<(Headers, usize)> {
        read_headers(metadata, self.len())
    }

    /// Puts `headers` into an encoded call that has none.
    pub(super) fn add_headers(message: Message, headers: &Headers) -> Message {
        let end_of_name = 10 + usize::from(message.metadata()[9]);
        insert_headers(message, headers, end_of_name)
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

/// Puts `headers` into any message after the first.
pub(super) fn add_headers(message: Message, headers: &Headers) -> Message {
    insert_headers(message, headers, 1)
}

/// Reads any message after the first. `None` is [`done`].
pub(crate) fn open<T: DeserializeOwned, E: DeserializeOwned>(
    message: Message,
) -> Result<Option<T>, CallError<E>> {
    Answer::read(message).map_err(CallError::Unknown)?.decode()
}

impl Answer {
    pub(super) fn read(message: Message) -> Result<Self> {
        let metadata = message.metadata();
        let tag = Cursor::new(metadata, "reply").u8()? & !HAS_HEADERS;
        let (headers, body) = read_headers(metadata, 1)?;
        let mut cursor = Cursor::new(&metadata[body..], "reply");
        let kind = match tag {
            VALUE => AnswerKind::Value,
            APPLICATION_ERROR => AnswerKind::ApplicationError,
            DONE => AnswerKind::Done,
            NOT_RUN => AnswerKind::NotRun(Reason::decode(&mut cursor)?.to_error()),
            FAILED => AnswerKind::Failed(Reason::decode(&mut cursor)?.to_error()),
            _ => return Err(Error::protocol(format!("a reply has the unknown tag {tag}"))),
        };
        if tag != VALUE && tag != APPLICATION_ERROR {
            cursor.end()?;
        }
        Ok(Self { kind, headers, message, body })
    }

    /// `None` is [`done`].
    pub(super) fn decode<T: DeserializeOwned, E: DeserializeOwned>(
        self,
    ) -> Result<Option<T>, CallError<E>> {
        let Self { kind, message, body, .. } = self;
        match kind {
            AnswerKind::Value => body::decode(message, body).map(Some).map_err(CallError::Unknown),
            AnswerKind::Done => Ok(None),
            AnswerKind::ApplicationError => {
                Err(body::decode(message, body)
                    .map_or_else(CallError::Unknown, CallError::Application))
            }
            AnswerKind::NotRun(error) => Err(CallError::NotRun(error)),
            AnswerKind::Failed(error) => Err(CallError::Unknown(error)),
        }
    }
}

/// The headers that start at `start`, if the first byte says that there are any, and their end.
fn read_headers(metadata: &[u8], start: usize) -> Result<(Headers, usize)> {
    if metadata[0] & HAS_HEADERS == 0 {
        return Ok((Headers::new(), start));
    }
    Headers::decode(&metadata[start..]).map(|(headers, length)| (headers, start + length))
}

fn insert_headers(message: Message, headers: &Headers, at: usize) -> Message {
    if headers.is_empty() {
        return message;
    }
    let (before, after) = message.metadata().split_at(at);
    let mut metadata = before.to_vec();
    metadata[0] |= HAS_HEADERS;
    headers.encode(&mut metadata);
    metadata.extend(after);
    message.with_metadata(metadata)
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
            has_headers: false,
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
    fn headers_have_these_bytes() {
        let mut headers = Headers::new();
        headers.insert("Id", "7").unwrap();
        let plain = Message::new().with_metadata(&b"\0\x01\0\0\0\0\0\0\0\x02go\0\xc0"[..]);
        let golden = b"\x80\x01\0\0\0\0\0\0\0\x02go\x01\x02id\x01\x007\0\xc0";
        assert_eq!(Call::add_headers(plain, &headers).metadata(), &golden[..]);
        let read = |bytes| Call::decode(bytes)?.headers(bytes);
        assert_eq!(read(golden).unwrap(), (headers.clone(), 19));
        assert!((0..19).all(|cut| read(&golden[..cut]).is_err()));

        let reply = add_headers(value(&7).unwrap(), &headers);
        assert_eq!(reply.metadata(), &b"\x80\x01\x02id\x01\x007\0\x07"[..]);
        let answer = Answer::read(reply).unwrap();
        assert_eq!(answer.headers, headers);
        assert_eq!(answer.decode::<u8, u8>().unwrap(), Some(7));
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
