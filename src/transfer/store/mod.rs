//! Where versions are read from and written to: disk or memory. All of it blocks.

mod contents;
mod disk;
mod earlier;
mod memory;
mod tree;

pub(super) use contents::Contents;
pub(super) use disk::{DiskStaging, Workspace};
pub(super) use earlier::Earlier;
pub(super) use memory::MemoryStaging;
pub(super) use tree::Tree;

use super::format::{Manifest, Piece, delta};
use crate::{DType, Result, TensorMut, TensorSpec};

/// A version that is arriving, and that nobody else sees yet. Entries go by their place in its
/// manifest.
pub(super) trait Staging: Send + Sync {
    /// Whether an earlier attempt has left bytes of `entry` here.
    fn has_leftovers(&self, entry: usize) -> bool;

    /// On disk, it also works once the version is in place.
    fn read(&self, entry: usize, offset: u64, out: &mut [u8]) -> Result<()>;

    fn write(&self, entry: usize, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Takes the entry `old` of `earlier`, which has the same name and bytes, for `entry` without
    /// copying it. Returns false if it cannot.
    fn keep(&self, entry: usize, earlier: &Contents, old: usize) -> bool;
}

/// Memory for one block.
pub(super) struct Block(TensorMut);

impl Block {
    /// The bytes of `block`, each piece of which `read` fills.
    pub(super) fn read(
        manifest: &Manifest,
        block: u32,
        mut read: impl FnMut(&Piece, &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let spec = TensorSpec::new(DType::U8, &[manifest.block_len(block)])?;
        let mut memory = TensorMut::to_overwrite(spec)?;
        for piece in manifest.pieces(block) {
            read(&piece, &mut memory.bytes_mut()[piece.within.clone()])?;
        }
        Ok(Self(memory))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }

    /// What to send for it, and whether that is its delta from `base`.
    pub(super) fn into_payload(self, base: Option<Self>) -> Result<(bytes::Bytes, bool)> {
        if let Some(base) = base
            && let Some(delta) = delta::encode(base.bytes(), self.bytes())?
        {
            return Ok((delta.into(), true));
        }
        Ok((self.0.freeze().to_bytes()?, false))
    }
}
