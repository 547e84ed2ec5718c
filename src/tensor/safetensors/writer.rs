//! Writing a safetensors file a piece at a time, atomically.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::{Header, check_regular, writing};
use crate::{Error, Result};

/// A safetensors file being written, which appears at its path only on [`commit`](Self::commit).
///
/// The data goes to a hidden file in the same directory, which dropping the writer removes.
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
    file: NamedTempFile,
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
        let mut builder = tempfile::Builder::new();
        builder.prefix(".tensorduct-").suffix(".partial");
        // Temporary files are private by default. The umask narrows this mode, as for any file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut file = builder.tempfile_in(directory(&path))?;
        file.as_file_mut().write_all(header.as_bytes())?;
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
        if let Err(error) = self.file.as_file_mut().write_all(data) {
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
        persist(file, &path).map_err(|error| writing(&path, error))
    }
}

fn persist(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    #[cfg(unix)]
    match fs::File::open(directory(path)).and_then(|directory| directory.sync_all()) {
        // Some network and FUSE file systems cannot sync a directory at all.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {
        }
        synced => synced?,
    }
    Ok(())
}

fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
