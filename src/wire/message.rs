//! Metadata and named tensors that travel together.

use std::{collections::HashMap, fmt, sync::OnceLock};

use bytes::Bytes;
use compact_str::CompactString;
use smallvec::SmallVec;

use super::descriptor::Descriptor;
use crate::{Error, ErrorKind, Result, Tensor, TensorMut};

/// Metadata and a list of named tensors, which arrive whole or not at all.
///
/// Cloning a message shares its tensors' bytes. One that is received and sent on whole travels in
/// the encodings that it came in.
///
/// ```
/// use tensorduct::{Message, Tensor};
///
/// let grad = Tensor::from_vec(&[2, 2], vec![0.5f32; 4])?;
/// let message = Message::new().with_metadata("step 7").with_tensor("grad", grad);
/// assert_eq!(message.metadata(), "step 7");
/// assert_eq!(message.tensor("grad")?.shape(), [2, 2]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message(pub(super) Box<Parts>);

/// Boxed, since a small message is moved many times, and with room for one tensor in the box.
#[derive(Default)]
pub(super) struct Parts {
    pub(super) descriptor: Descriptor,
    pub(super) tensors: SmallVec<[Tensor; 1]>,
    /// Made at the first look-up by name among many tensors.
    by_name: OnceLock<Box<NameIndex>>,
}

/// The place of the first tensor that has each name.
#[derive(Default)]
struct NameIndex(HashMap<CompactString, usize>);

/// Up to this many tensors, comparing every name is faster than hashing one.
const FEW_TENSORS: usize = 16;

impl Message {
    /// A message with no metadata and no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the metadata: any bytes that the application likes.
    #[must_use]
    pub fn with_metadata(mut self, metadata: impl Into<Bytes>) -> Self {
        self.0.descriptor.metadata = metadata.into();
        self
    }

    /// Appends a tensor. Sending fails if two tensors share a name, unless it is empty.
    #[must_use]
    pub fn with_tensor(mut self, name: impl AsRef<str>, tensor: Tensor) -> Self {
        if let Some(index) = self.0.by_name.get_mut() {
            index.add(name.as_ref(), self.0.tensors.len());
        }
        self.0.descriptor.push(name.as_ref(), tensor.spec().clone(), tensor.encoding());
        self.0.tensors.push(tensor);
        self
    }

    /// The bytes that the sender attached.
    pub fn metadata(&self) -> &Bytes {
        &self.0.descriptor.metadata
    }

    /// The tensor called `name`, or an error that lists the names that there are.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        if let Some(place) = self.place_of(name) {
            return Ok(&self.0.tensors[place]);
        }
        let some: Vec<_> = self.tensors().map(|(name, _)| name).take(8).collect();
        let more = if self.0.tensors.len() > some.len() { " and more" } else { "" };
        let text = format!("the message has no tensor named {name:?}; it has {some:?}{more}");
        Err(Error::new(ErrorKind::NotFound, text))
    }

    /// The tensors and their names, in order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.descriptor.tensors().map(|(name, _)| name).zip(&self.0.tensors)
    }

    /// Takes the tensors and their names, in order.
    pub fn into_tensors(self) -> impl ExactSizeIterator<Item = (String, Tensor)> {
        self.0.descriptor.entries.into_iter().map(|entry| entry.name.into()).zip(self.0.tensors)
    }

    /// Everything but the tensors' bytes.
    pub fn descriptor(&self) -> &Descriptor {
        &self.0.descriptor
    }

    /// Takes the metadata, and the tensors without their names.
    #[cfg(feature = "rpc")]
    pub(crate) fn into_parts(self) -> (Bytes, SmallVec<[Tensor; 1]>) {
        let Parts { descriptor, tensors, .. } = *self.0;
        (descriptor.metadata, tensors)
    }

    /// Whether any of its tensors is on a GPU.
    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.0.tensors.iter().any(Tensor::is_on_device)
    }

    /// `buffers` match `descriptor` and are full.
    pub(crate) fn from_buffers(descriptor: Descriptor, buffers: Vec<TensorMut>) -> Self {
        Self(Box::new(Parts {
            descriptor,
            tensors: buffers.into_iter().map(TensorMut::freeze).collect(),
            by_name: OnceLock::new(),
        }))
    }

    /// Moves the contents into `buffers`, which match the descriptor. Neither is on a GPU.
    pub(crate) fn copied_into(self, mut buffers: Vec<TensorMut>) -> Result<Self> {
        for (buffer, tensor) in buffers.iter_mut().zip(&self.0.tensors) {
            buffer.as_bytes_mut()?.copy_from_slice(tensor.as_bytes()?);
        }
        Ok(Self::from_buffers(self.0.descriptor, buffers))
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        let mut names = self.0.descriptor.tensors().map(|(name, _)| name);
        if names.len() <= FEW_TENSORS {
            return names.position(|found| found == name);
        }
        let index = self.0.by_name.get_or_init(|| {
            let mut index = Box::<NameIndex>::default();
            for (place, name) in names.enumerate() {
                index.add(name, place);
            }
            index
        });
        index.0.get(name).copied()
    }
}

impl NameIndex {
    fn add(&mut self, name: &str, place: usize) {
        self.0.entry(name.into()).or_insert(place);
    }
}

// The index follows from the rest, so these leave it out.
impl Clone for Parts {
    fn clone(&self) -> Self {
        Self {
            descriptor: self.descriptor.clone(),
            tensors: self.tensors.clone(),
            by_name: OnceLock::new(),
        }
    }
}

impl PartialEq for Parts {
    fn eq(&self, other: &Self) -> bool {
        self.descriptor == other.descriptor && self.tensors == other.tensors
    }
}

impl fmt::Debug for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parts")
            .field("descriptor", &self.descriptor)
            .field("tensors", &self.tensors)
            .finish()
    }
}

impl<N: AsRef<str>> FromIterator<(N, Tensor)> for Message {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        tensors.into_iter().fold(Self::new(), |all, (name, tensor)| all.with_tensor(name, tensor))
    }
}
