//! A server that a benchmark starts for itself, on loopback with a throwaway key.

use std::{ffi::OsString, process::Stdio, sync::OnceLock};

use tensorduct::{Address, Carrier, ClusterKey, Credentials, Error, ErrorKind, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    runtime::Handle,
};

use crate::common::Node;

/// The program and first arguments that start this command, where it is not a program of its own.
pub(crate) static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

/// This program, run again as a server. It ends when this is dropped or this process dies.
pub(crate) struct LocalServer {
    pub(crate) address: Address,
    pub(crate) credentials: Credentials,
    child: Child,
}

impl LocalServer {
    /// The most bytes that it has had resident, where the system tells.
    pub(crate) fn peak_memory(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()?)).ok()?;
        let kib =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
        Some(kib.trim().parse::<u64>().ok()? * 1024)
    }

    pub(crate) async fn start(command: &[&str], node: &Node) -> Result<Self> {
        let (directory, key) = (tempfile::tempdir()?, ClusterKey::generate()?);
        let path = directory.path().join("cluster.key");
        key.save(&path)?;
        let (program, first_arguments) = match LAUNCHER.get().and_then(|all| all.split_first()) {
            Some((program, rest)) => (program.into(), rest),
            None => (std::env::current_exe()?, &[][..]),
        };
        let mut child = Command::new(program)
            .args(first_arguments)
            .args(command)
            .args(["--listen", "127.0.0.1:0", "--until-eof", "--key"])
            .arg(&path)
            .args(node.socket_buffer.map(|bytes| format!("--socket-buffer={bytes}")))
            .args(node.cubic.then_some("--cubic"))
            .args((node.tcp || node.connect_over == Some(Carrier::Tcp)).then_some("--tcp"))
            .args(node.no_shared_memory.then_some("--no-shared-memory"))
            .arg(format!("--threads={}", Handle::current().metrics().num_workers()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().expect("standard output is piped"))
            .read_line(&mut line)
            .await?;
        let address = line.trim_end().strip_prefix("listening on ");
        let address =
            address.ok_or_else(|| Error::new(ErrorKind::Io, "the local server did not start"))?;
        Ok(Self { address: address.parse()?, credentials: Credentials::from_key(key), child })
    }
}
