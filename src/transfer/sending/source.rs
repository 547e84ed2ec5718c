//! What is to be sent.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use crate::{
    Error, Result, Tensor,
    sync::blocking,
    transfer::{
        format::Manifest,
        store::{Block, Contents, Earlier, Tree},
    },
};

/// A version to send: a file, a folder, or named tensors. Clones are cheap.
#[derive(Clone)]
pub struct Source {
    pub(super) contents: Arc<Contents>,
    pub(super) manifest: Arc<Manifest>,
    pub(super) encoded_manifest: Bytes,
    pub(super) base: Option<Arc<Earlier>>,
    pub(super) path: Option<PathBuf>,
}

impl Source {
    /// Lists the file or the folder at `path`. A symbolic link stands for what it leads to.
    ///
    /// The files are read as they are sent. If one changes before its last block is read, the
    /// transfer fails, so no receiver ever gets a mix of two versions.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            let source = Self::new(Contents::Disk(Tree::of_source(&path)?));
            let source = source.map_err(|error| error.context(format!("cannot send {path:?}")))?;
            Ok(Self { path: Some(std::path::absolute(path)?), ..source })
        })
        .await
    }

    /// Named tensors, which arrive in this order, and bit for bit whatever their encoding.
    pub fn from_tensors(
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Self> {
        Self::new(Contents::of_tensors(tensors))
    }

    /// Names an earlier version, of the same kind. A receiver that holds a block of it is sent only
    /// the values that differ, without loss. The others are sent the block.
    pub fn with_base(self, base: Self) -> Result<Self> {
        let [ours, theirs] = [self.manifest.kind(), base.manifest.kind()];
        if ours != theirs {
            let [ours, theirs] = [ours.noun(), theirs.noun()];
            return Err(Error::invalid(format!("the base is {theirs}, and the version is {ours}")));
        }
        Ok(Self { base: Some(Arc::new(Earlier::new(base.contents, &self.manifest))), ..self })
    }

    /// How many files or tensors it has.
    pub fn items(&self) -> u64 {
        self.manifest.items()
    }

    /// The size of all of them.
    pub fn bytes(&self) -> u64 {
        self.manifest.byte_len()
    }

    pub(super) fn read(&self, block: u32) -> Result<Block> {
        Block::read(&self.manifest, block, |piece, out| {
            self.contents.read(piece.entry, piece.offset, out)
        })
    }

    pub(super) fn read_base(&self, block: u32) -> Option<Block> {
        self.base.as_ref()?.read(&self.manifest, block)
    }

    fn new(contents: Contents) -> Result<Self> {
        let manifest = Manifest::new(contents.kind(), contents.entries().to_vec())?;
        Ok(Self {
            encoded_manifest: manifest.encode()?.into(),
            manifest: Arc::new(manifest),
            contents: Arc::new(contents),
            base: None,
            path: None,
        })
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} items, {} bytes)", self.items(), self.bytes())
    }
}
