//! A child process that talks in lines, for the suites that need no runtime to drive one.

use std::io::{self, BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};

/// Killed when dropped. Its standard input stays open until then.
pub struct Helper(Child, Lines<BufReader<ChildStdout>>);

impl Helper {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Ok(Self(child, lines))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn line(&mut self) -> Result<String> {
        Ok(self.1.next().context("a helper process ended early")??)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The bytes that a file of `/proc/PROCESS` gives for `field`.
pub fn memory(process: u32, file: &str, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/{file}"))?;
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
    Ok(kib.with_context(|| format!("the kernel reports no {field}"))?.trim().parse::<u64>()? * 1024)
}

/// Ends this process once its standard input closes.
pub fn exit_with_parent() {
    when_parent_goes(|| std::process::exit(0));
}

/// Calls `act`, on a thread of its own, once standard input closes.
pub fn when_parent_goes(act: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        // A read error means the same as the end of input.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        act();
    });
}
