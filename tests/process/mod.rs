//! Runs the `tensorduct` command as real processes.
#![allow(missing_docs, clippy::new_without_default)]

use std::{
    fs,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tensorduct::ClusterKey;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

/// Only turns a hang into a failure, so it is far longer than anything takes.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A scratch directory in which commands run. It starts with a key, `cluster.key`.
#[derive(Debug)]
pub struct Sandbox(TempDir);

/// A running command, killed when this is dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

/// How a command ended, and what it printed that was not read before.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        ClusterKey::generate().unwrap().save(sandbox.path("cluster.key")).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The names in the directory, hidden ones too, in order.
    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The command with the arguments in `line`, and `cluster.key` in its environment.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorduct"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        command.env("TENSORDUCT_KEY_FILE", "cluster.key");
        command
    }

    pub fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    pub async fn run(&self, line: &str) -> Outcome {
        self.start(line).wait().await
    }

    /// Starts a server on a free loopback port, and returns it with its address once it is ready.
    pub async fn serve(&self, line: &str) -> (Process, String) {
        self.serve_after("true", line).await
    }

    /// As `start`, in a shell that has run `setup`.
    pub fn start_after(&self, setup: &str, line: &str) -> Process {
        let plain = self.command(line);
        let plain = plain.as_std();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#)]);
        shell.arg(plain.get_program()).args(plain.get_args()).current_dir(&self.0);
        Process::start(shell.env("TENSORDUCT_KEY_FILE", "cluster.key"))
    }

    /// As `serve`, in a shell that has run `setup`.
    pub async fn serve_after(&self, setup: &str, line: &str) -> (Process, String) {
        let mut server = self.start_after(setup, &format!("{line} --listen 127.0.0.1:0"));
        let first = server.line().await;
        match first.trim_end().strip_prefix("listening on ") {
            Some(address) => (server, address.to_owned()),
            None => panic!("`{line}` printed {first:?}: {:?}", server.wait().await),
        }
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// The next line of its standard output.
    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        timeout(PATIENCE, self.stdout.read_line(&mut line)).await.unwrap().unwrap();
        line
    }

    /// The next line of its standard error.
    pub async fn error_line(&mut self) -> String {
        // One byte at a time, so that the rest is left for `wait`.
        let mut stderr = BufReader::with_capacity(1, self.child.stderr.as_mut().unwrap());
        let mut line = String::new();
        timeout(PATIENCE, stderr.read_line(&mut line)).await.unwrap().unwrap();
        line
    }

    pub fn signal(&self, signal: Signal) {
        let id = self.id().try_into().unwrap();
        kill_process(Pid::from_raw(id).unwrap(), signal).unwrap();
    }

    pub async fn wait(mut self) -> Outcome {
        let mut stdout = String::new();
        let both = async {
            tokio::try_join!(self.stdout.read_to_string(&mut stdout), self.child.wait_with_output())
        };
        let (_, output) = timeout(PATIENCE, both).await.expect("the command hangs").unwrap();
        Outcome { status: output.status, stdout, stderr: String::from_utf8(output.stderr).unwrap() }
    }
}

impl Outcome {
    /// Asserts a success with nothing on standard error, and each of `words` on standard output.
    #[track_caller]
    pub fn succeeds(&self, words: &[&str]) {
        assert!(self.status.success() && self.stderr.is_empty(), "{self:?}");
        for word in words {
            assert!(self.stdout.contains(word), "{self:?} does not say {word:?}");
        }
    }

    /// Asserts exit code 1, and one plain line on standard error with each of `words`.
    #[track_caller]
    pub fn fails(&self, words: &[&str]) {
        assert_eq!((self.status.code(), &*self.stdout), (Some(1), ""), "{self:?}");
        let line = self.stderr.strip_suffix('\n');
        assert!(line.is_some_and(|line| !line.contains(char::is_control)), "{self:?}");
        for word in words {
            assert!(self.stderr.contains(word), "{self:?} does not say {word:?}");
        }
    }

    /// Asserts a success that printed one line of JSON and nothing else, and returns it.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        self.succeeds(&[]);
        assert_eq!(self.stdout.lines().count(), 1, "{self:?}");
        serde_json::from_str(&self.stdout).unwrap()
    }
}
