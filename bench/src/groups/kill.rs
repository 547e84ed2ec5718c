//! How soon an elastic group finishes an all-reduce in the middle of which a member is killed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tensorduct::group::{Group, GroupConfig, ReduceOp};
use tensorduct::{Credentials, DType, Endpoint, Rank, TensorMut};

use super::sites::{MEET, on_sites};
use crate::report::{self, at_most};

const ELEMENTS: usize = 10_000_000;

pub fn run() -> Result<()> {
    let mut bars = Vec::new();
    for profile in ["near", "rough"] {
        let command = [std::env::current_exe()?.into(), "group-member".into()];
        let json = on_sites(4, profile, command)?.json;
        let [usual, after_kill] =
            ["usual", "after_kill"].map(|key| json[key].as_f64().unwrap_or(f64::NAN));
        println!(
            "On {profile} it takes {usual:.2} s. The survivors return {after_kill:.2} s after the kill."
        );
        bars.push(at_most(
            profile,
            "that ÷ (6 s + twice the usual)",
            after_kill / (6.0 + 2.0 * usual),
            1.0,
        ));
    }
    println!("\n{}", report::bars(&bars));
    Ok(())
}

/// One site's process. The one at site 1 is the group's first member, and is the one that dies.
#[tokio::main(flavor = "current_thread")]
pub async fn be_member() -> Result<()> {
    let site = Rank::from_env()?;
    let (site, size) = (site.rank(), site.world_size());
    let key = std::env::var_os("TENSORDUCT_KEY_FILE").context("no key")?;
    let endpoint = Endpoint::new(Credentials::from_key_file(key)?)?;
    let config = GroupConfig::new(size).rank((site + size - 1) % size).elastic(true);
    let group = Group::join(&endpoint, "0.0.0.0:30050", [MEET], config).await?;
    let mut tensor = TensorMut::zeros(DType::F32, &[ELEMENTS])?;
    let mut timed_sum = async || {
        group.barrier().await?;
        let began = Instant::now();
        let count = group.all_reduce(&mut tensor, ReduceOp::Sum).await?.count();
        anyhow::Ok((began.elapsed().as_secs_f64(), count))
    };
    timed_sum().await?;
    let usual = slowest(&group, timed_sum().await?.0).await?;
    let halfway = Duration::from_secs_f64(usual / 2.0);
    if site == 1 {
        group.barrier().await?;
        let _summing = group.all_reduce(&mut tensor, ReduceOp::Sum);
        tokio::time::sleep(halfway).await;
        return Ok(kill_process(getpid(), Signal::KILL)?);
    }
    let (seconds, count) = timed_sum().await?;
    ensure!(count == size as usize - 1, "{count} members contributed");
    let after_kill = slowest(&group, seconds - halfway.as_secs_f64()).await?;
    if site == 0 {
        println!("{}", serde_json::json!({ "usual": usual, "after_kill": after_kill }));
    }
    group.leave().await;
    Ok(())
}

async fn slowest(group: &Group, seconds: f64) -> Result<f64> {
    let mut seconds = TensorMut::from_vec(&[], vec![seconds])?;
    group.all_reduce(&mut seconds, ReduceOp::Max).await?;
    Ok(seconds.as_mut_slice()?[0])
}
