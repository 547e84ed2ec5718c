//! What a destination folder holds that no transfer put there, and that must outlast its replacement.
//!
//! Before the folders change places, each such file gets a second name in the new one. Afterwards,
//! whatever is left in the old one and is neither ours nor in the new one is moved across.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{attributes, record::Record, writing};
use crate::{
    Error, Result,
    transfer::{
        format::Entry,
        store::tree::{Stamp, Tree, within},
    },
};

/// The entries of `old` that are to be kept, in order. `has_directory_at` says what the new version
/// has in an entry's place. It fails if one of them is in the way.
pub(super) fn find(
    old: &Tree,
    record: &Record,
    has_directory_at: impl Fn(&Entry) -> Option<bool>,
) -> Result<Vec<usize>> {
    let mut kept = Vec::new();
    let mut parents = HashSet::new();
    for (index, entry) in old.entries.iter().enumerate().rev() {
        let replacement = has_directory_at(entry);
        let is_ours = record.is_ours(entry, &old.stamps[index]) && !parents.contains(entry.path());
        if is_ours || replacement == Some(entry.is_directory()) {
            continue;
        }
        if let Some(is_directory) = replacement {
            let what = if is_directory { "directory" } else { "file" };
            let text = format!(
                "the version has a {what} there, which would delete what no transfer has put \
                 there; move that away"
            );
            return Err(writing(&old.path(index), Error::invalid(text)));
        }
        parents.extend(entry.path().parent());
        kept.push(index);
    }
    kept.reverse();
    Ok(kept)
}

/// Puts the `kept` entries of `old` in the folder `new` too.
pub(super) fn link(old: &Tree, kept: &[usize], new: &Path) -> Result<()> {
    for &index in kept {
        let from = old.path(index);
        let to = within(new, &old.entries[index]);
        if old.entries[index].is_directory() {
            let made = fs::create_dir(&to).and_then(|()| attributes::pass_on(&from, &to));
            made.map_err(|error| writing(&from, error))?;
        } else if let Err(error) = fs::hard_link(&from, &to) {
            tracing::debug!(path = ?from, %error, "cannot link a file, so it is moved afterwards");
        }
    }
    Ok(())
}

/// Empties and removes the folder `old`, which the one at `target` has replaced.
pub(super) fn clear(old: &Path, was: &Record, target: &Path, is: &Record) -> Result<()> {
    bring_back_directories(&Tree::of_destination(old)?, was, target, is);
    let tree = Tree::of_destination(old)?;
    for (index, (entry, stamp)) in tree.entries.iter().zip(&tree.stamps).enumerate().rev() {
        let from = tree.path(index);
        let to = within(target, entry);
        let is_linked =
            || fs::symlink_metadata(&to).is_ok_and(|it| Stamp::of(&it).inode == stamp.inode);
        let cleared = if entry.is_directory() {
            let is_wanted = !was.is_ours(entry, stamp) && is.has_directory_at(entry).is_none();
            let made = if is_wanted { fs::create_dir_all(&to) } else { Ok(()) };
            made.and_then(|()| fs::remove_dir(&from))
        } else if was.is_ours(entry, stamp)
            || is.has_directory_at(entry) == Some(false)
            || is_linked()
        {
            fs::remove_file(&from)
        } else {
            move_across(&from, to)
        };
        cleared.map_err(|error| writing(&from, error))?;
    }
    fs::remove_dir(old).map_err(|error| writing(old, error))
}

/// Exchanges each of the user's own directories with its copy, so that a program which works in it
/// notices nothing. Where that fails, the copy stays.
fn bring_back_directories(old: &Tree, was: &Record, target: &Path, is: &Record) {
    let mut last: Option<&Path> = None;
    for (index, entry) in old.entries.iter().enumerate() {
        let is_users =
            was.has_directory_at(entry).is_none() && is.has_directory_at(entry).is_none();
        if entry.is_directory()
            && is_users
            && last.is_none_or(|last| !entry.path().starts_with(last))
        {
            last = Some(entry.path());
            let _ = renameat_with(
                CWD,
                old.path(index),
                CWD,
                within(target, entry),
                RenameFlags::EXCHANGE,
            );
        }
    }
}

/// If its name has been taken meanwhile, both files stay.
fn move_across(from: &Path, mut to: PathBuf) -> io::Result<()> {
    fs::create_dir_all(to.parent().expect("it is within a folder"))?;
    while to.symlink_metadata().is_ok() {
        to.as_mut_os_string().push(".kept");
    }
    fs::rename(from, to)
}
