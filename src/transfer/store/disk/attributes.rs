//! What a file or a directory passes on to the one that replaces it.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown},
    path::Path,
};

use rustix::{
    fs::{self as sys, AtFlags, CWD, StatxAttributes, StatxFlags, XattrFlags},
    io::Errno,
};

use crate::{Error, Result};

/// Where a file has an access list, its mode alone would grant its group too much.
const ACCESS_LISTS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];

/// The most that Linux keeps in one attribute.
const LIST_BYTES: usize = 64 << 10;

/// Gives `new` the owner, the group, the mode and the access lists of `old`. What arrives never runs
/// with its owner's rights, so a file's set-id bits are left out.
pub(super) fn pass_on(old: &Path, new: &Path) -> io::Result<()> {
    let [theirs, ours] = [fs::symlink_metadata(old)?, fs::symlink_metadata(new)?];
    if theirs.ino() == ours.ino() {
        return Ok(());
    }
    if (theirs.uid(), theirs.gid()) != (ours.uid(), ours.gid()) {
        lchown(new, Some(theirs.uid()), Some(theirs.gid()))?;
    }
    let mut list = Vec::with_capacity(LIST_BYTES);
    for name in ACCESS_LISTS.into_iter().take(if theirs.is_dir() { 2 } else { 1 }) {
        list.clear();
        match sys::lgetxattr(old, name, rustix::buffer::spare_capacity(&mut list)) {
            Ok(_) => sys::lsetxattr(new, name, &list, XattrFlags::empty())?,
            // The new one may have inherited a list that the old one lacks.
            Err(Errno::NODATA) => drop(sys::lremovexattr(new, name)),
            Err(Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let mode = theirs.mode() & if theirs.is_dir() { 0o7777 } else { 0o777 };
    if mode != ours.mode() & 0o7777 {
        sys::chmod(new, sys::Mode::from_raw_mode(mode))?;
    }
    Ok(())
}

/// Fails if the system would not let what is at `path` be moved away, or a directory be emptied.
/// `device` is the one that holds the workspace.
pub(super) fn check_replaceable(
    path: &Path,
    metadata: &Metadata,
    device: Option<u64>,
    is_top: bool,
) -> Result<()> {
    let flags = sys::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    let flags = flags.map_or(StatxAttributes::empty(), |status| status.stx_attributes);
    // Linux before 5.8 has no such flag, and a subvolume of btrfs lacks it.
    let is_other_device =
        metadata.is_dir() && device.is_some_and(|device| device != metadata.dev());
    if flags.contains(StatxAttributes::MOUNT_ROOT) || is_other_device {
        let advice = match (is_top, metadata.is_dir()) {
            (true, true) => "name a folder inside it",
            (true, false) => "mount its directory instead",
            (false, _) => "mount it outside the destination",
        };
        return Err(Error::invalid(format!(
            "it is a mount point, which cannot be moved; {advice}"
        )));
    }
    if flags.intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND) {
        return Err(Error::invalid("it is marked immutable or append-only"));
    }
    if metadata.is_dir() {
        let access = sys::Access::READ_OK | sys::Access::WRITE_OK | sys::Access::EXEC_OK;
        sys::accessat(CWD, path, access, AtFlags::EACCESS).map_err(|errno| {
            Error::io("each directory of a folder that is replaced must be writable", errno)
        })?;
    }
    Ok(())
}
