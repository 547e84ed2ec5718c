//! What the ends of a transfer say to each other, with no I/O. `docs/protocol.md` describes it.

pub(super) mod delta;
mod entry;
mod manifest;
mod packet;
#[cfg(test)]
mod tests;

pub(super) use entry::{Content, Entry, MAX_PATH_BYTES};
pub(super) use manifest::{Kind, MAX_ENTRIES, Manifest, Piece, SMALL_BYTES};
pub(super) use packet::{
    Counts, FIRST_RELEASE_SERVICE, Hash, Hashes, Packet, SERVICE, Token, Verdict, hash,
};
