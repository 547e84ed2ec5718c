//! Transfers: through the library on real and simulated networks, and as real processes.
#![cfg(all(feature = "cli", feature = "sim", target_os = "linux"))]

#[path = "../common/mod.rs"]
pub mod common;
#[path = "../process/mod.rs"]
pub mod process;

mod commands;
mod destinations;
mod first_release;
mod many;
mod reuse;
mod sources;
mod tensors;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use common::{Cluster, fails, ms};
use process::Sandbox;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::{
    DType, Endpoint, ErrorKind, Result, Tensor,
    safetensors::{self, Metadata},
    transfer::{Receiver, Sender, Source, Summary},
};

const MB: usize = 1_000_000;

fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(seed).fill(&mut bytes[..]);
    bytes
}

/// `bytes`, with about one in a hundred of their 16-bit values replaced.
fn stepped(mut bytes: Vec<u8>) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(7);
    bytes.chunks_mut(2).for_each(|value| {
        if rng.random_ratio(1, 100) {
            rng.fill(value);
        }
    });
    bytes
}

fn bf16(bytes: Vec<u8>) -> Tensor {
    Tensor::from_bytes(DType::BF16, &[bytes.len() / 2], bytes.into()).unwrap()
}

fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Writes a folder with a safetensors file of `weights`, whose header says `note`.
fn write_model(folder: &Path, weights: Vec<u8>, note: &str) {
    write(folder.join("config.json"), "{}");
    let metadata = Metadata::from([("note".into(), note.into())]);
    safetensors::save(folder.join("model.safetensors"), &[("w", bf16(weights))], &metadata)
        .unwrap();
}

/// Each path under `root` with a hash of its bytes, or nothing for a directory. Links are followed.
fn listing(root: &Path) -> BTreeMap<PathBuf, Option<String>> {
    let describe = |path: &Path| {
        let hash = path.is_file().then(|| blake3::hash(&fs::read(path).unwrap()).to_string());
        (path.strip_prefix(root).unwrap().to_owned(), hash)
    };
    let walk = walkdir::WalkDir::new(root).follow_links(true);
    walk.into_iter().map(|found| describe(found.unwrap().path())).collect()
}

/// A sandbox, and an endpoint on loopback that sends to itself.
struct Host {
    sandbox: Sandbox,
    endpoint: Endpoint,
}

impl Host {
    fn new() -> Self {
        Self { sandbox: Sandbox::new(), endpoint: Cluster::loopback().endpoint(1) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.sandbox.path(name)
    }

    async fn source(&self, name: &str) -> Source {
        Source::open(self.path(name)).await.unwrap()
    }

    async fn start(&self, source: Source) -> (Sender, Receiver) {
        let receiver = Receiver::listen(&self.endpoint, "127.0.0.1:0").await.unwrap();
        (Sender::dial(&self.endpoint, source, receiver.local_addr().unwrap()).unwrap(), receiver)
    }

    /// The sender's result, once the receiver is known to have the same.
    async fn try_send(&self, source: Source, to: &str) -> Result<Summary> {
        let (sender, mut receiver) = self.start(source).await;
        let saved = receiver.accept().await.unwrap().save(self.path(to)).await;
        let sent = sender.finish().await.map(|all| all[0]);
        assert_eq!(saved.ok(), sent.clone().ok());
        sent
    }

    async fn send(&self, from: &str, to: &str) -> Summary {
        self.try_send(self.source(from).await, to).await.unwrap()
    }

    #[track_caller]
    fn assert_same(&self, from: &str, to: &str) {
        assert_eq!(listing(&self.path(from)), listing(&self.path(to)));
    }
}
