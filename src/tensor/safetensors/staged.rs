//! A file that gets its name only when it is whole.

use std::{fs::File, io, path::Path};

use tempfile::{Builder, TempPath};

/// A file in the directory of its target. On Linux it has no name at all, where the file system
/// allows, so that even a killed process leaves nothing behind. Otherwise it is hidden.
#[derive(Debug)]
pub(crate) struct Staged {
    pub(crate) file: File,
    name: Option<TempPath>,
}

impl Staged {
    /// How the name of a file that is being written starts, where it needs one.
    pub(crate) const PREFIX: &str = ".tensorduct-";

    pub(crate) fn create(target: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if let Some(file) = unnamed::create(directory(target)) {
            return Ok(Self { file, name: None });
        }
        let mut builder = hidden();
        // Temporary files are private by default. The umask narrows this mode, as for any file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let (file, name) = builder.tempfile_in(directory(target))?.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    /// Puts the file and its name on disk, replacing whatever is at `target`.
    pub(crate) fn persist(self, target: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        let name = self.name;
        // A link cannot replace a file, so it takes a hidden name first.
        #[cfg(target_os = "linux")]
        let name = match name {
            None => Some(
                hidden()
                    .make_in(directory(target), |name| unnamed::link(&self.file, name))?
                    .into_temp_path(),
            ),
            name => name,
        };
        name.expect("only Linux has unnamed files").persist(target)?;
        sync_directory(directory(target))
    }
}

/// Makes the names in `directory` last.
pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // Windows, and some network and FUSE file systems, cannot sync a directory at all.
        Err(error) if cfg!(windows) || matches!(error.kind(), InvalidInput | Unsupported) => Ok(()),
        synced => synced,
    }
}

fn hidden() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(Staged::PREFIX).suffix(".partial");
    builder
}

fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::{
        fs::File,
        io,
        os::fd::AsRawFd,
        path::{Path, PathBuf},
    };

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    pub(super) fn create(directory: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(directory, flags, Mode::from(0o666)).ok()?);
        // Without /proc it could never be given a name.
        handle(&file).exists().then_some(file)
    }

    pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, handle(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }
}
