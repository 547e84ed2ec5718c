//! Reading and writing safetensors files.
//!
//! [`load`] and [`save`] handle whole files. [`Reader`] and [`Writer`] handle files of any size,
//! a piece at a time. All of them block, so call them from [`tokio::task::spawn_blocking`] in
//! async code.
//!
//! ```
//! use tensorduct::{Tensor, safetensors::{self, Metadata}};
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("model.safetensors");
//! let bias = Tensor::from(vec![0.5f32, 1.5]);
//! safetensors::save(&path, &[("bias", bias.clone())], &Metadata::new())?;
//!
//! let (tensors, _metadata) = safetensors::load(&path)?;
//! assert_eq!(tensors, [("bias".to_owned(), bias)]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod header;
mod json;
mod reader;
mod specs;
mod staged;
mod writer;

#[cfg(any(feature = "kv", feature = "transfer"))]
pub(crate) use staged::{Staged, sync_directory};

use std::{collections::BTreeMap, fs, path::Path};

pub use header::{Entry, Header};
pub use reader::Reader;
pub use writer::Writer;

use crate::{Error, Result, Tensor};

/// The free-form text in a file's `__metadata__`.
pub type Metadata = BTreeMap<String, String>;

/// Reads a file's tensors, in the order that its header lists them, and its metadata.
pub fn load(path: impl AsRef<Path>) -> Result<(Vec<(String, Tensor)>, Metadata)> {
    let reader = Reader::open(path)?;
    let mut entries: Vec<_> = reader.header().entries().iter().collect();
    entries.sort_by_key(|entry| entry.position());
    let tensors = entries
        .into_iter()
        .map(|entry| Ok((entry.name().to_owned(), reader.read_tensor(entry.name())?)))
        .collect::<Result<_>>()?;
    Ok((tensors, reader.header().metadata().clone()))
}

/// Writes a file, atomically replacing any that is at `path`.
///
/// The header lists the tensors in the order given. Their data goes widest dtype first, so that
/// each is aligned for a reader that maps the file.
pub fn save(
    path: impl AsRef<Path>,
    tensors: &[(impl AsRef<str>, Tensor)],
    metadata: &Metadata,
) -> Result<()> {
    let path = path.as_ref();
    let specs = tensors.iter().map(|(name, tensor)| (name.as_ref(), tensor.spec().clone()));
    let header = Header::aligned(specs, metadata).map_err(|error| writing(path, error))?;
    let mut writer = Writer::create(path, &header)?;
    for entry in header.entries() {
        writer.append(tensors[entry.position()].1.as_bytes()?)?;
    }
    writer.commit()
}

fn reading(path: &Path, error: impl Into<Error>) -> Error {
    error.into().context(format!("cannot read {path:?}")).without_secrets()
}

fn writing(path: &Path, error: impl Into<Error>) -> Error {
    error.into().context(format!("cannot write {path:?}")).without_secrets()
}

/// Opening a FIFO would block, and renaming over a device would replace it.
fn check_regular(file: &fs::Metadata) -> Result<()> {
    if file.is_file() {
        return Ok(());
    }
    let what = if file.is_dir() { "a directory" } else { "not a regular file" };
    Err(Error::invalid(format!("it is {what}; give the path of a safetensors file")))
}
