//! Reads files that hold secrets: bounded, wiped afterwards and never quoted.

use std::{fs::File, io::Read, path::Path};

use zeroize::Zeroizing;

use crate::{Error, Result, secrets, text};

/// Reads a file of at most `limit` bytes. `what` says what it should hold.
pub(super) fn read(path: &Path, what: &str, limit: usize) -> Result<Zeroizing<Vec<u8>>> {
    // One allocation, because growing would leave a copy in freed memory.
    let mut bytes = Zeroizing::new(Vec::with_capacity(limit + 1));
    let read =
        File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    match read {
        Err(error) if is_contents(path) => Err(Error::invalid(format!(
            "expected the path of the {what} file, but got what looks like a file's contents ({error})"
        ))),
        Err(error) => Err(Error::io(format_args!("cannot read the {what} file {path:?}"), error)),
        Ok(length) if length > limit => Err(Error::invalid(format!(
            "{path:?} is over {limit} bytes, too large for a {what} file; check the path"
        ))),
        Ok(_) => Ok(bytes),
    }
}

/// Decodes a file's bytes into text that is wiped when dropped.
pub(super) fn decode(bytes: &[u8]) -> Result<Zeroizing<String>> {
    Ok(Zeroizing::new(text::decode(bytes)?.into_owned()))
}

/// Whether a secret may have been passed in place of its path, which an error must then not repeat.
fn is_contents(path: &Path) -> bool {
    let path = path.to_string_lossy();
    // A key of any kind is one long word, where a path nearly always has a folder or an extension.
    let is_one_long_word = path.len() >= 32 && !path.contains(['.', '/', '\\']);
    is_one_long_word || path.contains("-----BEGIN") || secrets::hide(&path) != path
}
