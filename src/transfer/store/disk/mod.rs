//! A version that arrives on disk, and takes its destination's place in one step.

mod attributes;
mod others;
mod record;
mod staging;
mod workspace;

use std::path::Path;

pub(in crate::transfer) use staging::DiskStaging;
pub(in crate::transfer) use workspace::Workspace;

use crate::Error;

fn writing(path: &Path, error: impl Into<Error>) -> Error {
    error.into().context(format!("cannot write {path:?}")).without_secrets()
}
