//! A whole version that can be read.

use super::Tree;
use crate::{
    Result, Tensor,
    transfer::format::{Content, Entry, Kind},
};

#[derive(Debug)]
pub(in crate::transfer) enum Contents {
    Disk(Tree),
    Memory(Vec<Entry>, Vec<Tensor>),
}

impl Contents {
    pub(in crate::transfer) fn of_tensors(
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Self {
        let pairs = tensors.into_iter().map(|(name, tensor)| {
            let content = Content::Tensor(tensor.spec().clone());
            (Entry { name: name.into().into_bytes(), content }, tensor)
        });
        let (entries, tensors) = pairs.unzip();
        Self::Memory(entries, tensors)
    }

    pub(in crate::transfer) fn nothing() -> Self {
        Self::Memory(Vec::new(), Vec::new())
    }

    pub(in crate::transfer) fn kind(&self) -> Kind {
        match self {
            Self::Disk(tree) => tree.kind,
            Self::Memory(..) => Kind::Tensors,
        }
    }

    pub(in crate::transfer) fn entries(&self) -> &[Entry] {
        match self {
            Self::Disk(tree) => &tree.entries,
            Self::Memory(entries, _) => entries,
        }
    }

    /// The entry has these bytes.
    pub(in crate::transfer) fn read(
        &self,
        entry: usize,
        offset: u64,
        out: &mut [u8],
    ) -> Result<()> {
        match self {
            Self::Disk(tree) => tree.read(entry, offset, out),
            Self::Memory(_, tensors) => {
                out.copy_from_slice(&tensors[entry].as_bytes()?[offset as usize..][..out.len()]);
                Ok(())
            }
        }
    }

    /// Fails if a source is no longer as it was listed.
    pub(in crate::transfer) fn check_unchanged(&self) -> Result<()> {
        match self {
            Self::Disk(tree) => tree.check_unchanged(),
            Self::Memory(..) => Ok(()),
        }
    }
}
