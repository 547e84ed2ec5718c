//! The blocks of a version that is arriving: finding, storing and serving them. All of it blocks.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::{
    Error, ErrorKind, Result,
    sync::lock,
    transfer::{
        format::{Hash, Hashes, Manifest, Piece, Verdict, delta, hash},
        store::{Block, Contents, Earlier, Staging},
    },
};

pub(super) struct Version {
    pub(super) manifest: Arc<Manifest>,
    staging: Arc<dyn Staging>,
    /// What the receiver held before, until that is replaced.
    earlier: Mutex<Option<Arc<Earlier>>>,
}

/// Looks at each block in turn.
pub(super) struct Checker {
    version: Arc<Version>,
    /// The first blocks of one entry, all as they were. They are copied only if a later one differs.
    uncopied: Vec<(u32, Hash)>,
}

impl Version {
    pub(super) fn new(manifest: Arc<Manifest>, staging: Arc<dyn Staging>, held: Contents) -> Self {
        let earlier = Mutex::new(Some(Arc::new(Earlier::new(Arc::new(held), &manifest))));
        Self { manifest, staging, earlier }
    }

    /// Stores what came for `block`. Returns false if that does not give the bytes with `expected`.
    pub(super) fn store(
        &self,
        block: u32,
        expected: &Hash,
        payload: &[u8],
        is_delta: bool,
    ) -> Result<bool> {
        let mut patched = None;
        if is_delta {
            let Some(mut old) = self.read_earlier(block) else { return Ok(false) };
            if delta::apply(old.bytes_mut(), payload).is_err() {
                return Ok(false);
            }
            patched = Some(old);
        }
        let bytes = patched.as_ref().map_or(payload, Block::bytes);
        if bytes.len() != self.manifest.block_len(block) || hash(bytes) != *expected {
            return Ok(false);
        }
        self.manifest.pieces(block).try_for_each(|piece| self.write(&piece, bytes))?;
        Ok(true)
    }

    /// What to send another receiver for `block`, and whether that is a delta. That one
    /// checks it against the sender's hash.
    pub(super) fn payload(&self, block: u32, as_delta: bool) -> Option<(Bytes, bool)> {
        let base = if as_delta { Some(self.read_earlier(block)?) } else { None };
        let bytes = self.read_staged(block).or_else(|| self.read_earlier(block))?;
        bytes.into_payload(base).ok()
    }

    /// Lets go of what the receiver held, and ends a long copy from it.
    pub(super) fn close(&self) {
        let _earlier = lock(&self.earlier).take();
    }

    /// What the user knows `block` by.
    pub(super) fn describe(&self, block: u32) -> String {
        let piece = self.manifest.pieces(block).next().expect("a block has bytes");
        let entry = &self.manifest.entries()[piece.entry];
        if entry.name.is_empty() { "the file".to_owned() } else { format!("{:?}", entry.path()) }
    }

    fn earlier(&self) -> Option<Arc<Earlier>> {
        lock(&self.earlier).clone()
    }

    fn read_earlier(&self, block: u32) -> Option<Block> {
        self.earlier()?.read(&self.manifest, block)
    }

    fn read_staged(&self, block: u32) -> Option<Block> {
        let read =
            |piece: &Piece, out: &mut [u8]| self.staging.read(piece.entry, piece.offset, out);
        Block::read(&self.manifest, block, read).ok()
    }

    fn write(&self, piece: &Piece, block: &[u8]) -> Result<()> {
        self.staging.write(piece.entry, piece.offset, &block[piece.within.clone()])
    }
}

impl Checker {
    pub(super) fn new(version: Arc<Version>) -> Self {
        Self { version, uncopied: Vec::new() }
    }

    /// Gives the verdict on `block`, which follows the last. One that is held is taken care of.
    pub(super) fn check(&mut self, block: u32, hashes: &Hashes) -> Result<Verdict> {
        let version = self.version.clone();
        let old = version.read_earlier(block);
        let old_hash = old.as_ref().map(|old| hash(old.bytes()));
        if let Some(old) = old.filter(|_| old_hash == Some(hashes.new)) {
            for piece in version.manifest.pieces(block) {
                if !self.keep(block, hashes.new, &piece) {
                    self.copy_uncopied()?;
                    version.write(&piece, old.bytes())?;
                }
            }
            return Ok(Verdict::Held);
        }
        self.copy_uncopied()?;
        let mut pieces = version.manifest.pieces(block);
        if pieces.all(|piece| version.staging.has_leftovers(piece.entry))
            && version.read_staged(block).is_some_and(|left| hash(left.bytes()) == hashes.new)
        {
            return Ok(Verdict::Held);
        }
        Ok(if old_hash == Some(hashes.base) { Verdict::Delta } else { Verdict::Whole })
    }

    /// Returns whether `piece`, which is as it was, needs no copy for now.
    fn keep(&mut self, block: u32, hash: Hash, piece: &Piece) -> bool {
        let Version { manifest, staging, .. } = &*self.version;
        let Some(earlier) = self.version.earlier() else { return false };
        let is_unchanged_so_far = piece.offset == 0 || !self.uncopied.is_empty();
        let Some(twin) = earlier.twin(manifest, piece.entry).filter(|_| is_unchanged_so_far) else {
            return false;
        };
        if piece.offset + (piece.within.len() as u64) < manifest.entries()[piece.entry].len() {
            self.uncopied.push((block, hash));
            return true;
        }
        let is_kept = staging.keep(piece.entry, &earlier.contents, twin);
        if is_kept {
            self.uncopied.clear();
        }
        is_kept
    }

    fn copy_uncopied(&mut self) -> Result<()> {
        let version = &self.version;
        for (block, hash) in self.uncopied.drain(..) {
            let old = version.read_earlier(block);
            if !old.map_or(Ok(false), |old| version.store(block, &hash, old.bytes(), false))? {
                let name = version.describe(block);
                let text = format!("the copy of {name} that it held changed during the transfer");
                return Err(Error::new(ErrorKind::Aborted, text));
            }
        }
        Ok(())
    }
}
