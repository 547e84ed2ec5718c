//! The one checked reader that every decoder goes through.

use crate::{Error, Result};

/// Reads little-endian fields from a slice. `what` names the structure in errors.
pub(crate) struct Cursor<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let (head, rest) = self.rest.split_at_checked(len).ok_or_else(|| self.too_short(len))?;
        self.rest = rest;
        Ok(head)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("take returns the length asked for"))
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Bytes behind a 16-bit length.
    #[inline]
    pub(crate) fn short_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u16()?;
        self.take(len.into())
    }

    /// UTF-8 behind a 16-bit length.
    #[inline]
    pub(crate) fn text(&mut self) -> Result<&'a str> {
        let what = self.what;
        str::from_utf8(self.short_bytes()?)
            .map_err(|_| Error::protocol(format!("text in the {what} is not UTF-8")))
    }

    #[inline]
    pub(crate) fn remaining(&self) -> usize {
        self.rest.len()
    }

    #[cold]
    fn too_short(&self, len: usize) -> Error {
        Error::protocol(format!("the {} ends {} bytes early", self.what, len - self.rest.len()))
    }

    /// Refuses trailing bytes.
    #[inline]
    pub(crate) fn end(self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(Error::protocol(format!("{extra} stray bytes follow the {}", self.what))),
        }
    }
}
