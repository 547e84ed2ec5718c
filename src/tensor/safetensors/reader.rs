//! Reading a safetensors file a piece at a time.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use super::{
    Header, check_regular,
    header::{PREFIX_LEN, declared_len},
    reading,
};
use crate::{Error, ErrorKind, Result, Tensor, TensorMut};

/// An open safetensors file, of which only the header is held in memory.
///
/// ```
/// # use tensorduct::{Tensor, safetensors::{self, Metadata, Reader}};
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("model.safetensors");
/// # safetensors::save(&path, &[("bias", Tensor::from(vec![0.5f32]))], &Metadata::new())?;
/// let reader = Reader::open(&path)?;
/// assert_eq!(reader.read_tensor("bias")?.as_slice::<f32>()?, [0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    // Read rather than mapped: a map raises SIGBUS if another process truncates the file.
    file: Mutex<File>,
    header: Header,
}

impl Reader {
    /// Reads the header, and checks it against the length of the file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, header) = open(path).map_err(|error| reading(path, error))?;
        Ok(Self { path: path.to_owned(), file: Mutex::new(file), header })
    }

    /// The file's header.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Reads one tensor. Fails with [`ErrorKind::NotFound`] if none is called `name`.
    pub fn read_tensor(&self, name: &str) -> Result<Tensor> {
        let failed = |error| reading(&self.path, error);
        let entry = self.header.get(name).ok_or_else(|| {
            failed(Error::new(ErrorKind::NotFound, format!("it has no tensor named {name:?}")))
        })?;
        let mut tensor = TensorMut::zeroed(entry.spec().clone()).map_err(failed)?;
        self.read_at(entry.range().start, tensor.as_bytes_mut()?)?;
        Ok(tensor.freeze())
    }

    /// Fills `buffer` with the data at `offset`, which counts from the end of the header.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.fill(offset, buffer).map_err(|error| reading(&self.path, error))
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (len, data_len) = (buffer.len() as u64, self.header.data_len());
        if offset.checked_add(len).is_none_or(|end| end > data_len) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} run past its {data_len} bytes of data"
            )));
        }
        // Each read seeks first, so a poisoned lock guards nothing stale.
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.header.as_bytes().len() as u64 + offset))?;
        file.read_exact(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::invalid("it was truncated after it was opened"),
            _ => error.into(),
        })
    }
}

fn open(path: &Path) -> Result<(File, Header)> {
    check_regular(&fs::metadata(path)?)?;
    let file = File::open(path)?;
    let file_len = file.metadata()?.len();
    let truncated = |needed: u64| {
        Error::invalid(format!(
            "it is truncated: it has {file_len} bytes, and its header calls for {needed}; fetch it again"
        ))
    };

    let mut bytes = Vec::new();
    (&file).take(PREFIX_LEN as u64).read_to_end(&mut bytes)?;
    let header_len = declared_len(&bytes)? as u64;
    if header_len > file_len {
        return Err(truncated(header_len));
    }
    (&file).take(header_len - PREFIX_LEN as u64).read_to_end(&mut bytes)?;
    let header = Header::parse(bytes)?;

    let needed = header_len.saturating_add(header.data_len());
    match file_len.checked_sub(needed) {
        None => Err(truncated(needed)),
        Some(0) => Ok((file, header)),
        Some(extra) => Err(Error::invalid(format!(
            "it has {extra} bytes after its last tensor, which the format forbids"
        ))),
    }
}
