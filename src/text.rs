//! Decoding of the text files that people write, whichever editor or shell saved them.

use std::borrow::Cow;

use crate::{Error, Result};

/// Decodes UTF-8, or UTF-16 with a byte order mark (what `>` writes in Windows PowerShell), and
/// drops the mark. Other bytes become U+FFFD, which is harmless in a comment and refused elsewhere.
/// Errors never quote the text, which may be a secret.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    // Binary files, UTF-32 and unmarked UTF-16 come out full of NULs.
    if text.contains('\0') { Err(not_text()) } else { Ok(text) }
}

pub(crate) fn not_text() -> Error {
    Error::invalid("this is not text in a known encoding; check the file, or save it as UTF-8")
}

/// Lists the first few `items` for a message.
pub(crate) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    const MOST: usize = 32;
    let mut shown: Vec<_> = items.into_iter().take(MOST + 1).map(|item| item.to_string()).collect();
    if let Some(extra) = shown.get_mut(MOST) {
        *extra = "and more".into();
    }
    shown.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        let marked = "\u{feff}né 🦀\r\n";
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.as_bytes(), &marked.as_bytes()[3..], &little, &big] {
            assert_eq!(decode(bytes).unwrap(), "né 🦀\r\n");
        }
        assert_eq!(decode(b"").unwrap(), "");
    }

    #[test]
    fn other_bytes_are_refused() {
        let utf32 = b"\xff\xfe\0\0a\0\0\0";
        for bytes in [&b"a\0b\0"[..], utf32] {
            assert!(decode(bytes).unwrap_err().to_string().contains("UTF-8"), "{bytes:?}");
        }
    }
}
