//! `tensorduct keygen`.

use std::path::PathBuf;

use tensorduct::{ClusterKey, Result};

use crate::common::say;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the key; an existing file is never overwritten
    file: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let key = ClusterKey::generate()?;
    key.save(&args.file)?;
    say(format!(
        "wrote key {} to {:?}; copy it to every node, and keep it secret",
        key.fingerprint(),
        args.file
    ))
}
