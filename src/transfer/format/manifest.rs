//! The list of a version's entries, and how they are cut into blocks.

use std::{collections::HashMap, io::Read, ops::Range};

use bytes::BufMut;

use super::{Content, Entry, MAX_PATH_BYTES};
use crate::{Error, ErrorKind, Result, wire::Cursor};

/// The most files, directories or tensors in a version, and the most bytes in all of them.
pub(in crate::transfer) const MAX_ENTRIES: usize = 1_000_000;
const MAX_BYTES: u64 = 16 << 40;

/// The most bytes in a manifest before it is compressed: about 100 for each of the most entries.
const MAX_LIST_BYTES: usize = 128 << 20;

/// A receiver passes a block on only once it is whole, which takes 20 ms at 100 Mbit/s for the least
/// size. Blocks are larger where there would be more than `USUAL_BLOCKS`.
const LEAST_BLOCK_BYTES: u64 = 256 << 10;
const MOST_BLOCK_BYTES: u64 = 4 << 20;
const USUAL_BLOCKS: u64 = 1 << 16;

/// Entries under this size share blocks of up to `SHARED_BLOCK_BYTES`, so that the hashes stay under
/// 0.2% of a folder of small files, and a change to one of them costs little.
pub(in crate::transfer) const SMALL_BYTES: u64 = 16 << 10;
const SHARED_BLOCK_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::transfer) enum Kind {
    File,
    Folder,
    Tensors,
}

/// It is valid: in a folder, no path repeats or leaves it, and each directory precedes its contents.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::transfer) struct Manifest {
    kind: Kind,
    entries: Vec<Entry>,
    byte_len: u64,
    blocks: Vec<Block>,
}

/// A part of one entry, or all of several small ones.
#[derive(Debug, PartialEq, Eq)]
struct Block {
    entries: Range<u32>,
    offset: u64,
    len: u32,
}

/// The bytes of one entry that are in a block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::transfer) struct Piece {
    pub(in crate::transfer) entry: usize,
    pub(in crate::transfer) offset: u64,
    /// Where they lie in the block.
    pub(in crate::transfer) within: Range<usize>,
}

impl Manifest {
    pub(in crate::transfer) fn new(kind: Kind, entries: Vec<Entry>) -> Result<Self> {
        within(entries.len() as u64, MAX_ENTRIES as u64, "files, directories or tensors")?;
        let byte_len = entries.iter().fold(0, |sum: u64, entry| sum.saturating_add(entry.len()));
        within(byte_len, MAX_BYTES, "bytes")?;
        check_entries(kind, &entries)?;
        let blocks = cut(&entries, byte_len);
        Ok(Self { kind, entries, byte_len, blocks })
    }

    pub(in crate::transfer) fn kind(&self) -> Kind {
        self.kind
    }

    pub(in crate::transfer) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How many files or tensors there are.
    pub(in crate::transfer) fn items(&self) -> u64 {
        self.entries.iter().filter(|entry| !entry.is_directory()).count() as u64
    }

    pub(in crate::transfer) fn byte_len(&self) -> u64 {
        self.byte_len
    }

    pub(in crate::transfer) fn block_count(&self) -> u32 {
        self.blocks.len() as u32
    }

    pub(in crate::transfer) fn block_len(&self, block: u32) -> usize {
        self.blocks[block as usize].len as usize
    }

    /// Fails unless a peer's `block` exists.
    pub(in crate::transfer) fn check_block(&self, block: u32) -> Result<()> {
        if block < self.block_count() {
            return Ok(());
        }
        Err(Error::protocol(format!("there is no block {block}")))
    }

    /// The first blocks of `blocks` that come to about `bytes`, and at least one.
    pub(in crate::transfer) fn first_blocks(&self, blocks: Range<u32>, bytes: usize) -> Range<u32> {
        let mut sum = 0;
        let has_room = |&block: &u32| {
            let had_room = sum < bytes;
            sum += self.block_len(block);
            had_room
        };
        blocks.start..blocks.start + blocks.take_while(has_room).count() as u32
    }

    pub(in crate::transfer) fn pieces(&self, block: u32) -> impl Iterator<Item = Piece> {
        let Block { entries, offset, len } = &self.blocks[block as usize];
        let mut start = 0;
        let pieces = entries.clone().map(move |entry| {
            let entry = entry as usize;
            let end = start + (self.entries[entry].len() - offset).min((*len).into()) as usize;
            Piece { entry, offset: *offset, within: std::mem::replace(&mut start, end)..end }
        });
        pieces.filter(|piece| !piece.within.is_empty())
    }

    pub(in crate::transfer) fn encode(&self) -> Result<Vec<u8>> {
        let mut list = vec![self.kind as u8];
        list.put_u32_le(self.entries.len() as u32);
        self.entries.iter().for_each(|entry| entry.encode(&mut list));
        within(list.len() as u64, MAX_LIST_BYTES as u64, "bytes of names")?;
        Ok(zstd::bulk::compress(&list, 1)?)
    }

    pub(in crate::transfer) fn decode(compressed: &[u8]) -> Result<Self> {
        let mut list = Vec::new();
        let read = zstd::Decoder::with_buffer(compressed)
            .and_then(|decoder| decoder.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut list));
        read.map_err(|error| Error::caused(ErrorKind::Protocol, "the manifest is damaged", error))?;
        within(list.len() as u64, MAX_LIST_BYTES as u64, "bytes of names")?;
        Self::decode_list(&list)
    }

    pub(in crate::transfer) fn decode_list(list: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(list, "manifest");
        let code = cursor.u8()?;
        let kinds = [Kind::File, Kind::Folder, Kind::Tensors];
        let unknown = || Error::protocol(format!("the version is of the unknown kind {code}"));
        let kind = *kinds.get(usize::from(code)).ok_or_else(unknown)?;
        let count = cursor.u32()?;
        within(count.into(), MAX_ENTRIES as u64, "files, directories or tensors")?;
        let entries = (0..count).map(|_| Entry::decode(&mut cursor)).collect::<Result<_>>()?;
        cursor.end()?;
        Self::new(kind, entries)
    }
}

impl Kind {
    pub(in crate::transfer) fn noun(self) -> &'static str {
        match self {
            Self::File => "a file",
            Self::Folder => "a folder",
            Self::Tensors => "tensors in memory",
        }
    }
}

fn within(found: u64, limit: u64, what: &str) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    let text = format!("the version has {found} {what}, over the limit of {limit}; split it");
    Err(Error::new(ErrorKind::TooLarge, text))
}

fn check_entries(kind: Kind, entries: &[Entry]) -> Result<()> {
    if kind == Kind::File && !matches!(entries, [only] if only.name.is_empty()) {
        return Err(Error::invalid("a version that is a file must have one entry, with no name"));
    }
    let mut is_directory = HashMap::with_capacity(entries.len());
    for entry in entries {
        let name = entry.path();
        if entry.name.len() > MAX_PATH_BYTES {
            let text = format!("{name:?} is over the limit of {MAX_PATH_BYTES} bytes for a path");
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let fits = match (&entry.content, kind) {
            (Content::File { len, head, .. }, Kind::File | Kind::Folder) => head <= len,
            (Content::Directory, Kind::Folder) => true,
            (Content::Tensor(_), Kind::Tensors) => str::from_utf8(&entry.name).is_ok(),
            _ => false,
        };
        if !fits {
            return Err(Error::invalid(format!("{name:?} cannot be a part of {}", kind.noun())));
        }
        if kind == Kind::Folder {
            entry.check_path()?;
            if let Some(slash) = entry.name.iter().rposition(|&byte| byte == b'/')
                && is_directory.get(&entry.name[..slash]) != Some(&true)
            {
                return Err(Error::invalid(format!("{name:?} is in no directory of the folder")));
            }
        }
        if is_directory.insert(&entry.name[..], entry.is_directory()).is_some() {
            return Err(Error::invalid(format!("the name {name:?} is used twice")));
        }
    }
    Ok(())
}

fn cut(entries: &[Entry], byte_len: u64) -> Vec<Block> {
    let size = (byte_len / USUAL_BLOCKS).next_power_of_two();
    let size = size.clamp(LEAST_BLOCK_BYTES, MOST_BLOCK_BYTES);
    let mut blocks = Vec::<Block>::new();
    let mut last_is_shared = false;
    for (index, entry) in (0..).zip(entries).filter(|(_, entry)| entry.len() > 0) {
        let len = entry.len();
        let is_small = len < SMALL_BYTES;
        if is_small
            && last_is_shared
            && let Some(last) = blocks.last_mut()
            && u64::from(last.len) + len <= SHARED_BLOCK_BYTES
        {
            last.entries.end = index + 1;
            last.len += len as u32;
            continue;
        }
        last_is_shared = is_small;
        let head = if is_small { 0 } else { entry.head() };
        for section in [0..head, head..len] {
            blocks.extend(section.clone().step_by(size as usize).map(|offset| Block {
                entries: index..index + 1,
                offset,
                len: size.min(section.end - offset) as u32,
            }));
        }
    }
    blocks
}
