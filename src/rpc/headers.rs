//! The named texts that go with a call or a reply.

use std::{fmt, sync::Arc};

use bytes::BufMut;

use crate::{Error, ErrorKind, Result, wire::Cursor};

/// Texts by name, for what is about a call and no part of its request: a token, or a trace id.
///
/// A name is 1 to 255 ASCII letters, digits and `-`, `_` or `.`, and its case is ignored. A value
/// is any text without control characters. Clones are cheap. `Debug` shows only the names, since a
/// value may be a secret.
///
/// ```
/// let mut headers = tensorduct::rpc::Headers::new();
/// headers.insert("Authorization", "Bearer 1234")?;
/// assert_eq!(headers.get("authorization"), Some("Bearer 1234"));
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Headers(Option<Arc<Vec<(String, String)>>>);

impl Headers {
    /// The most headers on one call, or on its reply.
    pub const MAX_COUNT: usize = 64;

    /// The most bytes of their names and values together.
    pub const MAX_BYTES: usize = 16 << 10;

    /// No headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// Sets `name` to `value`, in place of any value that it had. If this fails, nothing changes.
    pub fn insert(&mut self, name: &str, value: &str) -> Result<()> {
        let others = || self.iter().filter(|(known, _)| !known.eq_ignore_ascii_case(name));
        let count = others().count() + 1;
        let bytes = others().chain([(name, value)]).map(|(n, v)| n.len() + v.len()).sum::<usize>();
        if count > Self::MAX_COUNT || bytes > Self::MAX_BYTES {
            let text = format!(
                "there would be {count} headers of {bytes} bytes, over the limit of {} and {} bytes",
                Self::MAX_COUNT,
                Self::MAX_BYTES
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        // A bad name is not quoted: it may be a whole line of HTTP, with its token.
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=255).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(Error::invalid(
                "a header's name is 1 to 255 ASCII letters, digits, hyphens, underscores and dots",
            ));
        }
        if value.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "the value of the header {name:?} has a control character, such as a line break"
            )));
        }
        self.remove(name);
        let entries = Arc::make_mut(self.0.get_or_insert_default());
        entries.push((name.to_ascii_lowercase(), value.to_owned()));
        Ok(())
    }

    /// Takes out `name`, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<String> {
        let place = self.iter().position(|(known, _)| known.eq_ignore_ascii_case(name))?;
        Some(Arc::make_mut(self.0.as_mut()?).remove(place).1)
    }

    /// Each name, in lower case, with its value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        let entries = self.0.as_deref().map_or(&[][..], Vec::as_slice);
        entries.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.iter().len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(self.len() as u8);
        for (name, value) in self.iter() {
            out.put_u8(name.len() as u8);
            out.put_slice(name.as_bytes());
            out.put_u16_le(value.len() as u16);
            out.put_slice(value.as_bytes());
        }
    }

    /// Reads them from the start of `bytes`, and returns how many bytes they take.
    pub(crate) fn decode(bytes: &[u8]) -> Result<(Self, usize)> {
        let mut cursor = Cursor::new(bytes, "list of headers");
        let text =
            |bytes| str::from_utf8(bytes).map_err(|_| Error::protocol("a header is not UTF-8"));
        let mut headers = Self::new();
        let mut length = 1;
        for _ in 0..cursor.u8()? {
            let name_length = cursor.u8()?;
            let name = text(cursor.take(name_length.into())?)?;
            let value = text(cursor.short_bytes()?)?;
            if headers.get(name).is_some() {
                return Err(Error::protocol(format!("the header {name:?} comes twice")));
            }
            headers.insert(name, value).map_err(|error| error.with_kind(ErrorKind::Protocol))?;
            length += 3 + name.len() + value.len();
        }
        Ok((headers, length))
    }
}

/// Their order does not count.
impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(name, value)| other.get(name) == Some(value))
    }
}

impl Eq for Headers {}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_holds_from_both_sides_and_a_refusal_changes_nothing() {
        let mut many = Headers::new();
        (0..Headers::MAX_COUNT).for_each(|number| many.insert(&number.to_string(), "").unwrap());
        many.insert("0", "again").unwrap();
        assert_eq!(many.insert("more", "").unwrap_err().kind(), ErrorKind::TooLarge);

        let mut large = Headers::new();
        large.insert("a", &"x".repeat(Headers::MAX_BYTES - 1)).unwrap();
        let before = large.clone();
        let error = large.insert("A", &"y".repeat(Headers::MAX_BYTES)).unwrap_err();
        assert_eq!((error.kind(), large), (ErrorKind::TooLarge, before));
    }

    #[test]
    fn no_error_or_debug_form_shows_a_value() {
        let mut headers = Headers::new();
        for (name, value) in [("Authorization: secret", ""), ("", "secret"), ("a", "secret\n")] {
            let error = headers.insert(name, value).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && !error.to_string().contains("secret")
            );
        }
        headers.insert("Token", "secret").unwrap();
        assert_eq!(format!("{headers:?}"), r#"{"token"}"#);
    }

    #[test]
    fn what_a_peer_sends_is_held_to_the_same_rules() {
        for bytes in [
            &b"\x01\x01a\x01\0\n"[..],
            b"\x01\0\0\0",
            b"\x02\x01a\0\0\x01A\0\0",
            b"\x01\x01a\x01\0\xff",
        ] {
            assert_eq!(Headers::decode(bytes).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
