//! The two ends of the soak's transfers. Each version's files follow from its number.

use std::fs;
use std::path::Path;

use anyhow::Result;
use tensorduct::Endpoint;
use tensorduct::transfer::{Receiver, Sender, Source};
use tokio::time::sleep;

use super::plan::Plan;
use super::waits::{LIMIT, LONGEST_FAULT, Report, TICK, say, wait};

pub async fn publish(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let folders = ["even", "odd"].map(|name| plan.scratch.join(format!("{name}-{}", plan.rank)));
    let mut base: Option<Source> = None;
    for folder in folders.iter().cycle() {
        sleep(TICK * 10).await;
        fs::create_dir_all(folder)?;
        for (name, bytes) in files_of(rand::random()) {
            fs::write(folder.join(name), bytes)?;
        }
        let mut source = Source::open(folder).await?;
        if let Some(base) = base.replace(source.clone()) {
            source = source.with_base(base)?;
        }
        let sender = Sender::dial_all(endpoint, source, &plan.mirrors)?;
        // A mirror may first be held up by the other publisher.
        let _ = wait("transfer", (LIMIT + LONGEST_FAULT) * 2, sender.finish()).await;
    }
    Ok(())
}

pub async fn mirror(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let folder = plan.scratch.join(format!("mirror-{}", plan.rank));
    let mut receiver = Receiver::listen(endpoint, plan.listen).await?;
    println!("{}", receiver.local_addr().expect("it listens"));
    loop {
        // Also after a kill or a failure, what is there must be one whole version.
        if folder.exists() && !is_whole(&folder).unwrap_or(false) {
            say(&Report::Fault("a mirror's folder is not one version".into()));
        }
        let Ok(incoming) = receiver.accept().await else { continue };
        let _ = wait("version", (LIMIT + LONGEST_FAULT) * 2, incoming.save(&folder)).await;
    }
}

/// A small file, one that changes here and there, and one that never changes.
fn files_of(version: u32) -> [(&'static str, Vec<u8>); 3] {
    let constant = Vec::from_iter((0..300_000_u32).flat_map(u32::to_le_bytes));
    let mut weights = constant.clone();
    for piece in weights.chunks_mut(1000) {
        piece[..4].copy_from_slice(&version.to_le_bytes());
    }
    [("version", version.to_string().into_bytes()), ("weights", weights), ("constant", constant)]
}

fn is_whole(folder: &Path) -> Result<bool> {
    for (name, bytes) in files_of(fs::read_to_string(folder.join("version"))?.parse()?) {
        if fs::read(folder.join(name))? != bytes {
            return Ok(false);
        }
    }
    Ok(fs::read_dir(folder)?.count() == 3)
}
