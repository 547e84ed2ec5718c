//! A `tensorduct kv serve` process, with a scratch directory for its snapshots.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tensorduct::{ClusterKey, Credentials, Endpoint, kv::Client};

use crate::command::json_lines;
use crate::helper::{self, Helper};

const KEY: &str = "cluster.key";

/// Killed when dropped.
pub struct KvServer {
    process: Helper,
    program: PathBuf,
    address: String,
    scratch: TempDir,
}

impl KvServer {
    pub fn start(program: &Path) -> Result<Self> {
        let (program, scratch) = (program.canonicalize()?, tempfile::tempdir()?);
        ClusterKey::generate()?.save(scratch.path().join(KEY))?;
        let line = "serve --clients 1 --listen 127.0.0.1:0 --snapshot-dir snapshots --until-eof";
        let mut process = Helper::start(&mut kv_command(&program, scratch.path(), line))?;
        let ready = process.line()?;
        let address = ready.strip_prefix("listening on ").context("the server did not start")?;
        Ok(Self { address: address.to_owned(), process, program, scratch })
    }

    /// A client with a connection of its own.
    pub async fn client(&self) -> Result<Client> {
        let endpoint = Endpoint::new(Credentials::from_key_file(self.scratch.path().join(KEY))?)?;
        Ok(Client::connect_unranked(&endpoint, [&self.address]).await?)
    }

    /// Runs a `kv` command of the server's own program against it.
    pub fn run(&self, line: &str) -> Result<()> {
        let line = format!("{line} --connect {}", self.address);
        json_lines(&mut kv_command(&self.program, self.scratch.path(), &line)).map(drop)
    }

    /// A `field` of its status in `/proc`, in MiB.
    pub fn memory(&self, field: &str) -> Result<u64> {
        Ok(helper::memory(self.process.id(), "status", field)? >> 20)
    }
}

fn kv_command(program: &Path, directory: &Path, line: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).arg("kv").args(line.split(' ')).args(["--key", KEY]);
    command
}
