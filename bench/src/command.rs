//! Running the `tensorduct` command, and other programs that print JSON.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Builds the command of this checkout if need be, and returns its path.
pub fn build() -> Result<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let arguments = "build --release --features cli --message-format json".split(' ');
    let built = json_lines(Command::new("cargo").current_dir(root).args(arguments))?;
    let path = built.iter().find_map(|line| line["executable"].as_str());
    Ok(path.context("cargo built no program")?.into())
}

/// What `kv bench` of `program` prints.
pub fn kv_bench(program: &Path, rows: u64, batch: u64) -> Result<Value> {
    kv_bench_with(program, rows, batch, &[])
}

/// The same, with further `flags`.
pub fn kv_bench_with(program: &Path, rows: u64, batch: u64, flags: &[&str]) -> Result<Value> {
    let arguments = format!("kv bench --json --rows {rows} --batch {batch}");
    let lines = json_lines(Command::new(program).args(arguments.split(' ')).args(flags))?;
    lines.into_iter().next().context("kv bench printed nothing")
}

/// Runs `command` to a successful end, and returns those of its lines that are JSON.
pub fn json_lines(command: &mut Command) -> Result<Vec<Value>> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect())
}
