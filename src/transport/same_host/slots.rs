//! The shared memory: a ring of slots for each direction.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, Advice},
    process::{Resource, getrlimit},
};

use crate::wire::SlotRecord;

const RING_BYTES: usize = SlotRecord::SLOTS * SlotRecord::SLOT_BYTES;

/// The client's ring, and then the server's.
const BYTES: usize = 2 * RING_BYTES;

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// From `linux/magic.h`.
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// One end's view. No reference to the memory is ever made, since the peer may write at any time.
pub(crate) struct Slots {
    map: MmapRaw,
    /// Where the ring that this end writes begins, and the one that it reads.
    ours: usize,
    theirs: usize,
}

impl Slots {
    /// New memory as a server sees it, and the file to hand to the client. It takes no pages yet.
    pub(super) fn create() -> io::Result<(Self, OwnedFd)> {
        // Passing this limit raises SIGXFSZ, even for a file in memory.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < BYTES as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("tensorduct-slots", flags)?;
        fs::ftruncate(&file, BYTES as u64)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
        Ok((Self { map: map(file.as_fd())?, ours: RING_BYTES, theirs: 0 }, file))
    }

    /// The server's memory as a client sees it, unless touching it could ever raise a signal.
    pub(super) fn attach(file: BorrowedFd<'_>) -> io::Result<Self> {
        // The seals come first: until they are known, the size could change after it is read. A hole
        // in a file of huge pages raises SIGBUS when their pool is empty.
        let sound = fs::fcntl_get_seals(file)?.contains(FIXED_SIZE)
            && fs::fstatfs(file)?.f_type == TMPFS_MAGIC
            && usize::try_from(fs::fstat(file)?.st_size) == Ok(BYTES);
        if !sound {
            return Err(io::Error::other("it is not sealed memory of the right size"));
        }
        Ok(Self { map: map(file)?, ours: 0, theirs: RING_BYTES })
    }

    /// Finds pages for this end's ring now, where a lack of them is an error and not a signal.
    pub(crate) fn reserve(&self) -> io::Result<()> {
        let ring = self.place(self.ours, 0, 0, 0);
        // SAFETY: The ring is a page-aligned part of the mapping, and this advice changes no byte.
        match unsafe { mm::madvise(ring.cast(), RING_BYTES, Advice::LinuxPopulateWrite) } {
            // Linux before 5.14 does not know the advice, and finds each page at its first use.
            Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Copies `bytes` to `offset` in the slot that this end fills after `count` others.
    pub(crate) fn write(&mut self, count: u64, offset: usize, bytes: &[u8]) {
        let place = self.place(self.ours, count, offset, bytes.len());
        // SAFETY: `place` has room for the bytes, in a mapping that cannot shrink and that no
        // reference points into.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) }
    }

    /// Fills `out` from `offset` in the slot that the peer fills after `count` others.
    pub(crate) fn read(&self, count: u64, offset: usize, out: &mut [u8]) {
        let place = self.place(self.theirs, count, offset, out.len());
        // SAFETY: As in `write`. A peer that breaks the protocol may change the bytes meanwhile. Each
        // is read once, by this copy, and any value is valid: that only changes what the peer sent.
        unsafe { ptr::copy_nonoverlapping(place, out.as_mut_ptr(), out.len()) }
    }

    /// Panics unless the slot has `len` bytes at `offset`.
    fn place(&self, ring: usize, count: u64, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= SlotRecord::SLOT_BYTES && len <= SlotRecord::SLOT_BYTES - offset);
        let slot = (count % SlotRecord::SLOTS as u64) as usize;
        self.map.as_mut_ptr().wrapping_add(ring + slot * SlotRecord::SLOT_BYTES + offset)
    }
}

fn map(file: BorrowedFd<'_>) -> io::Result<MmapRaw> {
    MmapOptions::new().len(BYTES).map_raw(&file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_end_reads_what_the_other_wrote_and_slots_come_round_again() {
        let (mut server, file) = Slots::create().unwrap();
        let mut client = Slots::attach(file.as_fd()).unwrap();
        client.reserve().unwrap();
        let last = SlotRecord::SLOT_BYTES - 2;
        server.write(7, last, b"to");
        client.write(7, last, b"up");
        let (mut down, mut up) = ([0; 2], [0; 2]);
        client.read(7 + SlotRecord::SLOTS as u64, last, &mut down);
        server.read(7, last, &mut up);
        assert_eq!((&down, &up), (b"to", b"up"));
        assert!(fs::ftruncate(&file, 0).is_err());
    }

    #[test]
    fn memory_that_could_shrink_or_is_too_small_is_refused() {
        for (len, seals) in [(BYTES, SealFlags::GROW), (BYTES - 1, FIXED_SIZE)] {
            let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
            fs::ftruncate(&file, len as u64).unwrap();
            fs::fcntl_add_seals(&file, seals).unwrap();
            assert!(Slots::attach(file.as_fd()).is_err());
        }
        assert!(Slots::attach(tempfile::tempfile().unwrap().as_fd()).is_err());
    }
}
