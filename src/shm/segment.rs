//! Unnamed memory files whose size can never change.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::{Errno, retry_on_intr},
    process::{Resource, getrlimit},
};

use crate::tensor::available_memory;
use crate::{Error, ErrorKind, Result, TensorSpec};

/// Memory is reserved in steps, so that a signal undoes only one of them and so that others who
/// allocate at the same time are noticed.
const STEP: u64 = 64 << 20;

/// From `linux/magic.h`.
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// A memfd of ordinary pages, verified to be sealed at exactly `len` bytes.
pub(super) struct Segment {
    fd: OwnedFd,
    len: usize,
    seals: SealFlags,
}

impl Segment {
    /// Makes a segment for `spec` that holds `contents` and then zeros, with `seals` on top of
    /// those that every segment has.
    pub(super) fn create(spec: &TensorSpec, contents: &[u8], seals: SealFlags) -> Result<Self> {
        let failed = |error| Error::io(format!("cannot make shared memory for {spec}"), error);
        let file = fs::memfd_create("tensorduct", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map(File::from)
            .map_err(|errno| failed(io::Error::from(errno)))?;
        reserve(&file, spec)?;
        file.write_all_at(contents, 0).map_err(failed)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL | seals)
            .map_err(|errno| failed(errno.into()))?;
        Self::verify(file.into(), spec)
    }

    /// Checks a descriptor, trusting nothing that its sender said about it.
    pub(super) fn verify(fd: OwnedFd, spec: &TensorSpec) -> Result<Self> {
        let failed = |errno| Error::io(format!("cannot inspect the segment for {spec}"), errno);
        // The seals come first: until they are known, the size could change after it is read.
        let seals = fs::fcntl_get_seals(&fd).unwrap_or(SealFlags::empty());
        if !seals.contains(FIXED_SIZE) {
            return Err(refused(spec, "is not sealed against resizing"));
        }
        // A hole in a file of huge pages raises SIGBUS when their pool is empty.
        if fs::fstatfs(&fd).map_err(failed)?.f_type != TMPFS_MAGIC {
            return Err(refused(spec, "is not made of ordinary pages"));
        }
        let (size, len) = (fs::fstat(&fd).map_err(failed)?.st_size, spec.byte_len());
        if usize::try_from(size) != Ok(len) {
            return Err(refused(spec, &format!("has {size} bytes, not {len}")));
        }
        Ok(Self { fd, len, seals })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether no process can ever change the contents. `FUTURE_WRITE` is not enough, because it
    /// spares the mappings that exist already.
    pub(super) fn is_immutable(&self) -> bool {
        self.seals.contains(SealFlags::WRITE)
    }
}

/// The error for a segment that is not what its sender claimed.
pub(super) fn refused(spec: &TensorSpec, why: &str) -> Error {
    Error::protocol(format!("refused the shared segment for {spec}: it {why}"))
}

/// Backs every page now, so that touching one later cannot fail.
fn reserve(file: &File, spec: &TensorSpec) -> Result<()> {
    let len = spec.byte_len() as u64;
    let lacking = |why: String| {
        let message = format!("{spec} needs {len} bytes of shared memory, but {why}");
        Error::new(ErrorKind::OutOfMemory, message)
    };
    // Passing this limit raises SIGXFSZ, even for a file in memory.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
        return Err(lacking(format!("files are limited to {limit} bytes; raise `ulimit -f`")));
    }
    let mut done = 0;
    while done < len {
        // A memfd has no quota, so `fallocate` would sooner wake the OOM killer than fail.
        if let Some(free) = available_memory().filter(|&free| free < len - done) {
            let free = free + done;
            return Err(lacking(format!("only {free} are available; free memory or split it")));
        }
        let step = STEP.min(len - done);
        match retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), done, step)) {
            Ok(()) => done += step,
            Err(Errno::NOMEM | Errno::NOSPC | Errno::FBIG) => {
                return Err(lacking("the system refused them; free memory or split it".into()));
            }
            Err(errno) => return Err(Error::io(format!("cannot reserve {len} bytes"), errno)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;
    use crate::DType;

    fn bytes(len: usize) -> TensorSpec {
        TensorSpec::new(DType::U8, &[len]).unwrap()
    }

    fn refusal(len: u64, seals: SealFlags) -> Option<String> {
        let fd = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&fd, len).unwrap();
        fs::fcntl_add_seals(&fd, seals).unwrap();
        Segment::verify(fd, &bytes(8)).err().map(|error| error.to_string())
    }

    #[test]
    fn a_new_segment_is_backed_fixed_in_size_and_closed_on_exec() {
        let len = STEP + 1;
        let segment = Segment::create(&bytes(len as usize), &[], SealFlags::empty()).unwrap();
        assert!(fs::fstat(segment.fd()).unwrap().st_blocks as u64 * 512 >= len);
        assert_eq!(fs::ftruncate(segment.fd(), len - 1), Err(Errno::PERM));
        assert_eq!(fs::ftruncate(segment.fd(), len + 1), Err(Errno::PERM));
        assert!(fcntl_getfd(segment.fd()).unwrap().contains(FdFlags::CLOEXEC));
    }

    #[test]
    fn an_unsealed_segment_or_a_plain_file_is_refused() {
        for seals in [SealFlags::empty(), SealFlags::SHRINK, SealFlags::GROW] {
            assert!(refusal(8, seals).unwrap().contains("not sealed"));
        }
        assert!(Segment::verify(tempfile::tempfile().unwrap().into(), &bytes(0)).is_err());
    }

    #[test]
    fn a_segment_of_another_size_is_refused() {
        assert!(refusal(7, FIXED_SIZE).unwrap().contains("7 bytes, not 8"));
        assert_eq!(refusal(8, FIXED_SIZE), None);
        assert!(refusal(9, FIXED_SIZE).unwrap().contains("9 bytes, not 8"));
    }

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn an_impossible_size_is_an_error_that_names_it() {
        // With no figure to check against, the attempt would take all of the host's memory.
        available_memory().expect("/proc is mounted");
        let error = Segment::create(&bytes(1 << 60), &[], SealFlags::empty()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("needs 1152921504606846976 bytes"), "{error}");
    }
}
