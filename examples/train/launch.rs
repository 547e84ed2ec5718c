//! Starting every role as a process on this host.

use std::{env, path::Path, process::Stdio};

use futures::future::try_join_all;
use tensorduct::ClusterKey;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::{Args, Result};

struct Process {
    role: &'static str,
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

pub(crate) async fn all(args: &Args) -> Result {
    let scratch = tempfile::tempdir()?;
    let own_key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&own_key)?;
    let start = |role, flags: &[&str]| {
        Process::start(role, args, args.key.as_ref().unwrap_or(&own_key), flags)
    };

    let (mut servers, mut kv) =
        (Vec::new(), Vec::from_iter(args.kv.iter().map(|address| address.to_string())));
    while args.kv.is_empty() && servers.len() < 2 {
        let mut server = start("kv", &[])?;
        kv.push(server.address().await?);
        servers.push(server);
    }
    let (kv, store) = (kv.join(","), format!("train-{:x}", rand::random::<u64>()));
    let mut finite = vec![start("store", &["--kv", &kv, "--store", &store])?];
    let ranks = || (0..args.workers).map(|rank| rank.to_string());
    let mut trainers = Vec::new();
    for rank in ranks() {
        let mut trainer = start("trainer", &["--kv", &kv, "--rank", &rank])?;
        trainers.push(trainer.address().await?);
        finite.push(trainer);
    }
    for rank in ranks() {
        finite.push(start(
            "sampler",
            &["--trainers", &trainers.join(","), "--store", &store, "--rank", &rank],
        )?);
    }
    // The first failure returns, and dropping the rest ends them.
    try_join_all(finite.iter_mut().map(Process::finish)).await.map(drop)
}

impl Process {
    fn start(role: &'static str, args: &Args, key: &Path, flags: &[&str]) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--until-eof", "--role", role]).args(flags).arg("--key").arg(key);
        for (flag, value) in
            [("--seed", args.seed), ("--epochs", args.epochs), ("--workers", args.workers.into())]
        {
            command.arg(flag).arg(value.to_string());
        }
        command.arg("--encoding").arg(args.encoding.to_string());
        if let Some(directory) = &args.data {
            command.arg("--data").arg(directory);
        }
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Ok(Self { role, child, lines })
    }

    async fn address(&mut self) -> Result<String> {
        let line = self.lines.next_line().await?.unwrap_or_default();
        let address = line.strip_prefix("listening on ");
        Ok(address.ok_or_else(|| format!("the {} did not start", self.role))?.into())
    }

    async fn finish(&mut self) -> Result {
        // `wait` would close it, and so end the process.
        let _stdin = self.child.stdin.take();
        while let Some(line) = self.lines.next_line().await? {
            println!("{line}");
        }
        match self.child.wait().await? {
            status if status.success() => Ok(()),
            status => Err(format!("the {} failed ({status})", self.role).into()),
        }
    }
}
