//! The memory that an all-reduce of 1 GB takes beyond its tensor, among four processes on loopback.

use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use tensorduct::ClusterKey;

use crate::report::{self, at_most};
use crate::{command, helper};

const BYTES: u64 = 1_000_000_000;
const RANKS: u32 = 4;
const ALLOWED: u64 = 512 << 20;

pub fn run() -> Result<()> {
    let mut bars = Vec::new();
    for (kind, flags, allowed) in
        [("fixed", "", ALLOWED), ("elastic", "--elastic", ALLOWED + BYTES)]
    {
        let beyond = highest_peak(flags)?.saturating_sub(BYTES);
        println!("A member of the {kind} group peaks at {} MiB beyond the tensor.", beyond >> 20);
        bars.push(at_most(kind, "that ÷ what is allowed", beyond as f64 / allowed as f64, 1.0));
    }
    println!("\n{}", report::bars(&bars));
    Ok(())
}

fn highest_peak(flags: &str) -> Result<u64> {
    let (program, scratch) = (command::build()?, tempfile::tempdir()?);
    let key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&key)?;
    let meet = UdpSocket::bind("127.0.0.1:0")?.local_addr()?;
    let line = format!("group bench --meet {meet} --bytes {BYTES} --rounds 3 --timeout 60 {flags}");
    let start = |rank: u32| {
        let mut command = Command::new(&program);
        command.args(line.split_whitespace()).arg("--key").arg(&key).stdout(Stdio::null());
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", RANKS.to_string()).spawn()
    };
    let mut running = (0..RANKS).map(start).collect::<Result<Vec<_>, _>>()?;
    let mut peak = 0;
    while let Some(last) = running.last_mut() {
        if let Some(status) = last.try_wait()? {
            ensure!(status.success(), "a rank has failed");
            running.pop();
        }
        // One that has just ended has no figure, and its last was read a moment ago.
        let peaks = running.iter().flat_map(|rank| helper::memory(rank.id(), "status", "VmHWM"));
        peak = peaks.fold(peak, u64::max);
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(peak)
}
