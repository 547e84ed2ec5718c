//! Making credentials again when the files that they came from change.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use super::LOG_TARGET;
use crate::{Result, sync::lock, telemetry::catalog::CREDENTIAL_RELOADS};

/// How often files are looked at. They are read once two looks in a row have found them the same,
/// so a change is taken up in two to three of these.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(1500);

/// The files behind a value, and the newest value that they have given. Every endpoint that has the
/// same credentials shares one.
pub(super) struct Followed<T> {
    paths: Vec<PathBuf>,
    state: Mutex<State<T>>,
}

struct State<T> {
    newest: T,
    next_look: Instant,
    /// What the last look found, and what the last one found that led to a good read.
    seen: Vec<Option<Stamp>>,
    read: Option<Vec<Option<Stamp>>>,
    /// What the last look found that led to a bad read, so that each is logged once.
    skipped: Option<Vec<Option<Stamp>>>,
}

/// What changes whenever a file's contents do, or a link to it is moved.
#[derive(Clone, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode_and_change: (u64, i64, i64),
}

/// `path` as it can be read again from any working directory. `None` for a pipe or a device.
pub(super) fn lasting_path(path: &Path) -> Option<PathBuf> {
    Stamp::of(path).and_then(|_| std::path::absolute(path).ok())
}

impl<T: Clone> Followed<T> {
    pub(super) fn new(paths: Vec<PathBuf>, value: T) -> Self {
        let seen = stamps(&paths);
        // The files may have changed since `value` was read, so the first look reads them again.
        let state =
            State { newest: value, next_look: Instant::now(), seen, read: None, skipped: None };
        Self { paths, state: Mutex::new(state) }
    }

    pub(super) fn newest(&self) -> T {
        lock(&self.state).newest.clone()
    }

    /// Whether the caller is the one to [`look`](Self::look) now.
    pub(super) fn claim_look(&self) -> bool {
        let mut state = lock(&self.state);
        let now = Instant::now();
        let is_due = now >= state.next_look;
        if is_due {
            state.next_look = now + LOOK_EVERY * 9 / 10;
        }
        is_due
    }

    /// Looks at the files, and if they have changed and settled, calls `read` with the value so far.
    /// That returns the new value if they no longer say the same, and whether all could be used. It blocks.
    pub(super) fn look(&self, read: impl FnOnce(&T) -> (Option<T>, Result<()>)) {
        let found = stamps(&self.paths);
        let before = {
            let mut state = lock(&self.state);
            let has_settled = std::mem::replace(&mut state.seen, found.clone()) == found;
            if !has_settled || state.read.as_ref() == Some(&found) {
                return;
            }
            state.newest.clone()
        };
        // A program may delete its secrets once it has read them.
        if found.iter().all(Option::is_none) {
            return;
        }
        let (changed, result) = read(&before);
        if stamps(&self.paths) != found {
            return;
        }
        if let Some(changed) = changed {
            lock(&self.state).newest = changed;
            CREDENTIAL_RELOADS.with(&[("outcome", "ok")]).add(1);
            tracing::info!(target: LOG_TARGET, files = ?self.paths, "the credentials have changed");
        }
        let Err(error) = result else {
            lock(&self.state).read = Some(found);
            return;
        };
        if lock(&self.state).skipped.replace(found.clone()) != Some(found) {
            CREDENTIAL_RELOADS.with(&[("outcome", "skipped")]).add(1);
            tracing::warn!(target: LOG_TARGET, %error, "the changed credential files are skipped; the old ones stay in use");
        }
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Option<Stamp>> {
    paths.iter().map(|path| Stamp::of(path)).collect()
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            len: file.len(),
            modified: file.modified().ok(),
            #[cfg(unix)]
            inode_and_change: (file.ino(), file.ctime(), file.ctime_nsec()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_file_is_read_once_it_has_settled_and_a_bad_one_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("number");
        fs::write(&path, "1").unwrap();
        let followed = Followed::new(vec![path.clone()], 1);
        let look = || {
            followed.look(|_| {
                let number = fs::read_to_string(&path).unwrap().parse().map_err(Error::invalid);
                (number.clone().ok(), number.map(drop))
            });
            followed.newest()
        };
        for (text, first_look, second_look) in [("22", 1, 22), ("bad", 22, 22), ("4444", 22, 4444)]
        {
            fs::write(&path, text).unwrap();
            assert_eq!([look(), look()], [first_look, second_look]);
        }
        followed.look(|_| panic!("a file that has not changed is read"));
    }

    #[cfg(unix)]
    #[test]
    fn a_device_is_not_followed() {
        assert_eq!(lasting_path(Path::new("/dev/null")), None);
    }
}
