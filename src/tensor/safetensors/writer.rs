//! Writing a safetensors file a piece at a time, atomically.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::{Header, check_regular, staged::Staged, writing};
use crate::{Error, Result};

/// A safetensors file being written, which appears at its path only on [`commit`](Self::commit).
///
/// Dropping the writer leaves nothing behind. On Linux, neither does killing its process.
///
/// ```
/// use tensorduct::{DType, TensorSpec, safetensors::{Header, Metadata, Writer}};
///
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("model.safetensors");
/// let header = Header::new([("mask", TensorSpec::new(DType::U8, &[4])?)], &Metadata::new())?;
/// let mut writer = Writer::create(&path, &header)?;
/// writer.append(&[1, 0])?;
/// writer.append(&[0, 1])?;
/// writer.commit()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    file: Staged,
    remaining: u64,
    // A failed write may have stored part of its data, so nothing after it can be trusted.
    failure: Option<Error>,
}

impl Writer {
    /// Starts a file with `header`. A file already at `path` is untouched until the commit.
    pub fn create(path: impl AsRef<Path>, header: &Header) -> Result<Self> {
        let path = path.as_ref();
        Self::start(path, header).map_err(|error| writing(path, error))
    }

    fn start(path: &Path, header: &Header) -> Result<Self> {
        if path.file_name().is_none() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(Error::invalid("it names a directory or nothing; add a file name"));
        }
        // The working directory may change before the commit.
        let path = std::path::absolute(path)?;
        match fs::metadata(&path) {
            Ok(existing) => check_regular(&existing)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        let mut file = Staged::create(&path)?;
        file.file.write_all(header.as_bytes())?;
        Ok(Self { path, file, remaining: header.data_len(), failure: None })
    }

    /// The bytes of data still to be appended.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// Writes the next bytes of data, which need not end where a tensor does.
    ///
    /// More than [`remaining`](Self::remaining) is refused, and changes nothing. Once the system
    /// has failed a write, every later call fails too.
    pub fn append(&mut self, data: &[u8]) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Some(remaining) = self.remaining.checked_sub(data.len() as u64) else {
            let (given, room) = (data.len(), self.remaining);
            let message =
                format!("{given} bytes were given, but the header has room for {room} more");
            return Err(writing(&self.path, Error::invalid(message)));
        };
        if let Err(error) = self.file.file.write_all(data) {
            return Err(self.failure.insert(writing(&self.path, error)).clone());
        }
        self.remaining = remaining;
        Ok(())
    }

    /// Checks that the data is complete, and moves the file to its path, replacing any other.
    ///
    /// Success means that the file and its name are on disk.
    pub fn commit(self) -> Result<()> {
        let Self { path, file, remaining, failure } = self;
        failure.map_or(Ok(()), Err)?;
        if remaining > 0 {
            let message = format!("{remaining} bytes of data are missing; append them first");
            return Err(writing(&path, Error::invalid(message)));
        }
        file.persist(&path).map_err(|error| writing(&path, error))
    }
}
