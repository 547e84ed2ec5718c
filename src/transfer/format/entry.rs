//! One file, directory or tensor of a version.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use bytes::BufMut;

use crate::{DType, Error, ErrorKind, Result, TensorSpec, wire::Cursor};

/// The longest path within a folder, which leaves half of Linux's limit for the folder's own.
pub(in crate::transfer) const MAX_PATH_BYTES: usize = 2048;

/// The longest name that Linux's file systems take.
const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::transfer) struct Entry {
    /// A path within the folder, with `/` between its names; a tensor's name; or for a version that
    /// is one file, nothing.
    pub(in crate::transfer) name: Vec<u8>,
    pub(in crate::transfer) content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::transfer) enum Content {
    Directory,
    File {
        len: u64,
        /// The length of its safetensors header, or 0. Blocks are cut afresh after it, so that a
        /// header of another length leaves the tensors' blocks as they were.
        head: u64,
        executable: bool,
    },
    Tensor(TensorSpec),
}

impl Entry {
    pub(in crate::transfer) fn len(&self) -> u64 {
        match &self.content {
            Content::Directory => 0,
            Content::File { len, .. } => *len,
            Content::Tensor(spec) => spec.byte_len() as u64,
        }
    }

    pub(in crate::transfer) fn head(&self) -> u64 {
        if let Content::File { head, .. } = self.content { head } else { 0 }
    }

    pub(in crate::transfer) fn is_directory(&self) -> bool {
        self.content == Content::Directory
    }

    pub(in crate::transfer) fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.name))
    }

    /// Fails unless its path stays within a folder.
    pub(super) fn check_path(&self) -> Result<()> {
        let path = self.path();
        for name in self.name.split(|&byte| byte == b'/') {
            if matches!(name, b"" | b"." | b"..") || name.contains(&0) {
                return Err(Error::invalid(format!("the path {path:?} is not within the folder")));
            }
            if name.len() > MAX_NAME_BYTES {
                let text = format!("{path:?} has a name over the limit of {MAX_NAME_BYTES} bytes");
                return Err(Error::new(ErrorKind::TooLarge, text));
            }
        }
        Ok(())
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u16_le(self.name.len() as u16);
        out.put_slice(&self.name);
        match &self.content {
            Content::Directory => out.put_u8(0),
            Content::File { len, head, executable } => {
                out.put_u8(1 + u8::from(*executable));
                out.put_u64_le(*len);
                out.put_u64_le(*head);
            }
            Content::Tensor(spec) => {
                out.put_slice(&[3, spec.dtype().code(), spec.shape().len() as u8]);
                spec.shape().iter().for_each(|&size| out.put_u64_le(size as u64));
            }
        }
    }

    pub(super) fn decode(cursor: &mut Cursor<'_>) -> Result<Self> {
        let name = cursor.short_bytes()?.to_vec();
        let content = match cursor.u8()? {
            0 => Content::Directory,
            kind @ (1 | 2) => {
                Content::File { len: cursor.u64()?, head: cursor.u64()?, executable: kind == 2 }
            }
            3 => {
                let [dtype, rank] = cursor.array()?;
                let unknown = || Error::protocol(format!("a tensor has the unknown dtype {dtype}"));
                let dtype = DType::from_code(dtype).ok_or_else(unknown)?;
                let sizes = (0..rank).map(|_| Ok(cursor.u64()?.try_into().unwrap_or(usize::MAX)));
                Content::Tensor(TensorSpec::new(dtype, &sizes.collect::<Result<Vec<_>>>()?)?)
            }
            kind => return Err(Error::protocol(format!("an entry has the unknown kind {kind}"))),
        };
        Ok(Self { name, content })
    }
}
