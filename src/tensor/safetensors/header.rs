//! The header of a safetensors file, with no I/O.

use std::{cmp::Reverse, collections::HashMap, fmt, ops::Range, sync::Arc};

use ::safetensors::tensor::{Metadata as Layout, TensorInfo};
use bytes::Bytes;

use super::{
    Metadata,
    json::{Listing, METADATA_KEY},
    specs,
};
use crate::{Error, ErrorKind, Result, TensorSpec};

/// The size of the little-endian length with which a file starts.
pub(super) const PREFIX_LEN: usize = 8;

/// Everything in a safetensors file before the data, validated. Clones are cheap.
///
/// ```
/// use tensorduct::{DType, TensorSpec, safetensors::{Header, Metadata}};
///
/// let header = Header::new([("bias", TensorSpec::new(DType::F32, &[3])?)], &Metadata::new())?;
/// let copy = Header::parse(header.as_bytes().clone())?;
/// assert_eq!(copy.entries()[0].range(), 0..12);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct Header(Arc<Parsed>);

struct Parsed {
    bytes: Bytes,
    entries: Vec<Entry>,
    by_name: HashMap<String, usize>,
    metadata: Metadata,
}

/// One tensor in a [`Header`].
#[derive(Debug, Clone)]
pub struct Entry {
    name: String,
    spec: TensorSpec,
    range: Range<u64>,
    position: usize,
}

impl Header {
    /// The most bytes in a header: the length prefix, and the format's limit of 100 MB of JSON.
    pub const MAX_LEN: usize = PREFIX_LEN + 100_000_000;

    /// Describes a file whose data is these tensors, in this order.
    ///
    /// The format allows no padding, so list wider dtypes first if readers will map the file.
    pub fn new(
        tensors: impl IntoIterator<Item = (impl Into<String>, TensorSpec)>,
        metadata: &Metadata,
    ) -> Result<Self> {
        Self::build(tensors, metadata, |_| ())
    }

    /// Lists the tensors in this order, and places their data widest dtype first.
    pub(super) fn aligned<'a>(
        tensors: impl Iterator<Item = (&'a str, TensorSpec)>,
        metadata: &Metadata,
    ) -> Result<Self> {
        Self::build(tensors, metadata, |spec| Reverse(spec.dtype().size()))
    }

    fn build<K: Ord>(
        tensors: impl IntoIterator<Item = (impl Into<String>, TensorSpec)>,
        metadata: &Metadata,
        data_order: impl Fn(&TensorSpec) -> K,
    ) -> Result<Self> {
        let mut listing = Listing { tensors: Vec::new(), metadata: metadata.clone() };
        let mut placed = Vec::new();
        for (position, (name, spec)) in tensors.into_iter().enumerate() {
            let name = name.into();
            if name == METADATA_KEY {
                return Err(Error::invalid(format!(
                    "the name {name:?} is reserved; rename the tensor"
                )));
            }
            let (dtype, shape) = specs::to_file(&spec)?;
            listing.tensors.push((name, TensorInfo { dtype, shape, data_offsets: (0, 0) }));
            placed.push((data_order(&spec), position, spec.byte_len()));
        }
        placed.sort_unstable();
        let mut start = 0usize;
        for (_, position, len) in placed {
            let end = start.checked_add(len).ok_or_else(|| {
                Error::new(ErrorKind::TooLarge, "the tensors' total size overflows; split the file")
            })?;
            listing.tensors[position].1.data_offsets = (start, end);
            start = end;
        }

        let mut bytes = vec![0; PREFIX_LEN];
        serde_json::to_writer(&mut bytes, &listing).map_err(Error::invalid)?;
        // Trailing spaces start the data at a multiple of the widest dtype.
        bytes.resize(bytes.len().next_multiple_of(8), b' ');
        if bytes.len() > Self::MAX_LEN {
            let (len, max) = (bytes.len(), Self::MAX_LEN);
            let message =
                format!("the header needs {len} bytes, over the limit of {max}; split the file");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let json_len = (bytes.len() - PREFIX_LEN) as u64;
        bytes[..PREFIX_LEN].copy_from_slice(&json_len.to_le_bytes());
        Self::validate(bytes.into(), listing)
    }

    /// Validates the bytes of a file up to its data: the 8-byte length, then the JSON.
    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let (declared, given) = (declared_len(&bytes)?, bytes.len());
        if declared != given {
            return Err(Error::invalid(format!(
                "the safetensors header declares {declared} bytes, but {given} were given"
            )));
        }
        let listing = Listing::parse(&bytes[PREFIX_LEN..])?;
        Self::validate(bytes, listing)
    }

    fn validate(bytes: Bytes, Listing { tensors, metadata }: Listing) -> Result<Self> {
        let mut entries = Vec::with_capacity(tensors.len());
        for (position, (name, info)) in tensors.iter().enumerate() {
            let entry = Entry::new(name, info, position);
            entries.push(entry.map_err(|error| error.context(format!("tensor {name:?}")))?);
        }
        entries.sort_by_key(|entry| (entry.range.start, entry.range.end));

        let mut by_name = HashMap::with_capacity(entries.len());
        for (index, Entry { name, .. }) in entries.iter().enumerate() {
            if by_name.insert(name.clone(), index).is_some() {
                return Err(Error::invalid(format!("two tensors are named {name:?}; rename one")));
            }
        }

        let mut tensors = tensors;
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        Layout::new(None, tensors).map_err(|error| {
            Error::invalid(format!(
                "the tensors must cover the data with no gap or overlap: {error}"
            ))
        })?;
        Ok(Self(Arc::new(Parsed { bytes, entries, by_name, metadata })))
    }

    /// The exact bytes of the header. These, followed by the data, are the file.
    pub fn as_bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// The tensors, in the order of their data.
    pub fn entries(&self) -> &[Entry] {
        &self.0.entries
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.0.by_name.get(name).map(|&index| &self.0.entries[index])
    }

    /// The file's `__metadata__`, which is empty if it has none.
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// The number of bytes that follow the header.
    pub fn data_len(&self) -> u64 {
        self.entries().last().map_or(0, |entry| entry.range.end)
    }
}

impl fmt::Debug for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Header({} tensors, {} bytes of data)", self.entries().len(), self.data_len())
    }
}

impl Entry {
    fn new(name: &str, info: &TensorInfo, position: usize) -> Result<Self> {
        let spec = specs::from_file(info.dtype, &info.shape)?;
        let (start, end) = info.data_offsets;
        if end.checked_sub(start) != Some(spec.byte_len()) {
            return Err(Error::invalid(format!(
                "{spec} needs {} bytes, but its offsets are {start}..{end}",
                spec.byte_len()
            )));
        }
        Ok(Self { name: name.to_owned(), spec, range: start as u64..end as u64, position })
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensor's dtype and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Where the tensor's bytes lie, counted from the end of the header.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// The tensor's place in the header's list.
    pub(super) fn position(&self) -> usize {
        self.position
    }
}

/// The length of the whole header, according to the first bytes of a file.
pub(super) fn declared_len(start: &[u8]) -> Result<usize> {
    let Some(&prefix) = start.first_chunk::<PREFIX_LEN>() else {
        return Err(Error::invalid(format!(
            "it is truncated: {} bytes are too few for a safetensors header",
            start.len()
        )));
    };
    let len = u64::from_le_bytes(prefix).saturating_add(PREFIX_LEN as u64);
    if len <= Header::MAX_LEN as u64 {
        return Ok(len as usize);
    }
    // Only now is it safe to guess: a valid length can begin with a pickle's two magic bytes.
    Err(Error::invalid(match &prefix {
        b"version " => {
            "it looks like a Git LFS pointer; fetch the real file with `git lfs pull`".into()
        }
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, such as a PyTorch checkpoint; convert it to safetensors".into()
        }
        [0x80, 2..=5, ..] => "it is a Python pickle; convert it to safetensors".into(),
        _ => format!(
            "it is not a safetensors file: its header would be {len} bytes, and the limit is {}",
            Header::MAX_LEN
        ),
    }))
}
