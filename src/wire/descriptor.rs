//! What a message holds, without the tensors' bytes.

use bytes::{BufMut, Bytes, BytesMut};
use compact_str::CompactString;
use smallvec::SmallVec;

use super::{Cursor, Limits, limits::within};
use crate::{DType, Encoding, Error, Result, TensorMut, TensorSpec};

/// What a message and each of its tensors cost in credit beyond their bytes: about the memory of
/// the structures that hold them, so that a flood of empty messages is bounded too.
const OVERHEAD: u64 = 256;

/// A tensor's entry without its name and dimensions.
const ENTRY_BYTES: usize = 7;

/// A message's metadata and the name, dtype and shape of each of its tensors.
///
/// [`Pipe::recv_offer`](crate::Pipe::recv_offer) shows it before the tensors arrive.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Descriptor {
    pub(super) metadata: Bytes,
    pub(super) entries: SmallVec<[Entry; 1]>,
    /// Totals over the entries, which every step of a small message's way asks for.
    byte_len: u64,
    entries_len: usize,
    longest_name: usize,
    lossy: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) name: CompactString,
    pub(super) spec: TensorSpec,
    pub(super) encoding: Encoding,
}

impl Descriptor {
    /// The bytes that the sender attached.
    pub fn metadata(&self) -> &Bytes {
        &self.metadata
    }

    /// Each tensor's name, dtype and shape, in order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &TensorSpec)> {
        self.entries.iter().map(|entry| (entry.name.as_str(), &entry.spec))
    }

    /// How each tensor travels, in order.
    pub fn encodings(&self) -> impl ExactSizeIterator<Item = Encoding> {
        self.entries.iter().map(|entry| entry.encoding)
    }

    /// Whether any tensor has a lossy encoding.
    pub(crate) fn is_lossy(&self) -> bool {
        self.lossy
    }

    /// The size of all the tensors together, in memory.
    pub fn byte_len(&self) -> u64 {
        self.byte_len
    }

    #[inline]
    pub(super) fn push(&mut self, name: &str, spec: TensorSpec, encoding: Encoding) {
        self.lossy |= encoding != Encoding::Exact;
        self.byte_len = self.byte_len.saturating_add(spec.byte_len() as u64);
        self.entries_len += ENTRY_BYTES + name.len() + 8 * spec.shape().len();
        self.longest_name = self.longest_name.max(name.len());
        self.entries.push(Entry { name: name.into(), spec, encoding });
    }

    /// The bytes of the metadata and the tensors.
    #[cfg(feature = "rpc")]
    pub(crate) fn memory(&self) -> u64 {
        self.byte_len.saturating_add(self.metadata.len() as u64)
    }

    /// The credit that the message uses until it is taken.
    pub(crate) fn cost(&self) -> u64 {
        self.byte_len().saturating_add(self.cost_without_tensors())
    }

    /// The part of the cost that is not the tensors' bytes.
    pub(crate) fn cost_without_tensors(&self) -> u64 {
        OVERHEAD * (1 + self.entries.len() as u64) + self.encoded_len() as u64
    }

    /// A buffer for each tensor, to be written in full.
    pub(crate) fn allocate(&self) -> Result<Vec<TensorMut>> {
        self.entries.iter().map(|entry| TensorMut::to_overwrite(entry.spec.clone())).collect()
    }

    /// Checks that `buffers` are one for each tensor, of its dtype and shape.
    pub(crate) fn check_buffers(&self, buffers: &[TensorMut]) -> Result<()> {
        if buffers.len() != self.entries.len() {
            let (given, needed) = (buffers.len(), self.entries.len());
            return Err(Error::invalid(format!("{given} buffers were given for {needed} tensors")));
        }
        match self.entries.iter().zip(buffers).find(|(entry, buffer)| entry.spec != *buffer.spec())
        {
            None => Ok(()),
            Some((Entry { name, spec, .. }, buffer)) => Err(Error::invalid(format!(
                "tensor {name:?} is {spec}, but its buffer is {}",
                buffer.spec()
            ))),
        }
    }

    /// The rules for local and remote descriptors alike.
    pub(crate) fn check(&self, limits: &Limits) -> Result<()> {
        within(self.metadata.len() as u64, limits.metadata_bytes.into(), "bytes of metadata")?;
        within(self.entries.len() as u64, limits.tensors.into(), "tensors")?;
        within(self.byte_len(), limits.message_bytes, "bytes")?;
        self.check_format()
    }

    /// The rules that hold whatever the receiver's limits are.
    pub(super) fn check_format(&self) -> Result<()> {
        within(
            self.longest_name as u64,
            Limits::MAX_NAME_BYTES as u64,
            "bytes in a tensor's name",
        )?;
        let most = Limits::MAX_DESCRIPTOR_BYTES as u64;
        within(self.encoded_len() as u64, most, "bytes of metadata, names and shapes")?;
        match self.repeated_name() {
            None => Ok(()),
            Some(name) => Err(Error::invalid(format!("two tensors are named {name:?}"))),
        }
    }

    /// The rules for a message whose tensors follow its descriptor.
    pub(super) fn check_inline(&self) -> Result<()> {
        if self.lossy {
            return Err(Error::protocol("an inline message has a lossy encoding"));
        }
        within(self.byte_len, super::MAX_INLINE_BYTES, "inline bytes")
    }

    fn repeated_name(&self) -> Option<&str> {
        self.entries.get(1)?;
        let names = self.tensors().map(|(name, _)| name).filter(|name| !name.is_empty());
        let mut names: SmallVec<[&str; 8]> = names.collect();
        names.sort_unstable();
        names.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
    }

    pub(super) fn encoded_len(&self) -> usize {
        10 + self.metadata.len() + self.entries_len
    }

    /// The casts are safe after `check_format`.
    pub(super) fn encode(&self, out: &mut BytesMut) {
        out.put_u32_le(self.metadata.len() as u32);
        out.put_slice(&self.metadata);
        out.put_u32_le(self.entries.len() as u32);
        for Entry { name, spec, encoding } in &self.entries {
            out.put_u16_le(name.len() as u16);
            out.put_slice(name.as_bytes());
            out.put_slice(&[spec.dtype().code(), encoding.code(), spec.shape().len() as u8]);
            spec.shape().iter().for_each(|&size| out.put_u64_le(size as u64));
            out.put_u16_le(0);
        }
        out.put_u16_le(0);
    }

    /// Fills an empty descriptor.
    pub(super) fn decode(&mut self, cursor: &mut Cursor<'_>, limits: &Limits) -> Result<()> {
        let len = cursor.u32()?;
        within(len.into(), limits.metadata_bytes.into(), "bytes of metadata")?;
        // A copy, so that a few bytes do not keep a whole batch of packets alive.
        if len > 0 {
            self.metadata = Bytes::copy_from_slice(cursor.take(len as usize)?);
        }
        let count = cursor.u32()?;
        within(count.into(), limits.tensors.into(), "tensors")?;
        self.entries.reserve_exact((count as usize).min(cursor.remaining() / ENTRY_BYTES));
        for _ in 0..count {
            self.decode_entry(cursor)?;
        }
        cursor.short_bytes()?; // Fields of later versions.
        self.check(limits)
    }

    #[inline]
    fn decode_entry(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        let name = cursor.text()?;
        let [dtype, encoding, rank] = cursor.array()?;
        let unknown =
            |what, code| Error::protocol(format!("a tensor has the unknown {what} {code}"));
        let dtype = DType::from_code(dtype).ok_or_else(|| unknown("dtype", dtype))?;
        let encoding =
            Encoding::from_code(encoding).ok_or_else(|| unknown("encoding", encoding))?;
        encoding.check(dtype).map_err(Error::protocol)?;
        let mut shape = SmallVec::<[usize; 8]>::new();
        for _ in 0..rank {
            shape.push(usize::try_from(cursor.u64()?).unwrap_or(usize::MAX));
        }
        cursor.short_bytes()?; // Fields of later versions.
        self.push(name, TensorSpec::new(dtype, &shape)?, encoding);
        Ok(())
    }
}
