//! A snapshot that is damaged at random is refused, or restores the right values.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::Value;
use tensorduct::kv::SnapshotDirectory;

use super::{snapshots::saving_to, *};

const SEEDS: u64 = 600;

/// Each has rows of one size, so that only a checksum or a label can tell their files apart.
const TABLES: [&str; 3] = ["a", "b", "c"];
const ROWS: [i64; 4] = [0, 1, 2, 3];

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn read_all(directory: &Path, files: &mut Files) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            read_all(&path, files);
        } else {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
}

/// Makes one random change, and says what it was.
fn damage(files: &mut Files, rng: &mut StdRng) -> String {
    let paths: Vec<_> = files.keys().cloned().collect();
    let [mut path, other] = [(); 2].map(|()| paths.choose(rng).unwrap().clone());
    let kind = rng.random_range(0..8);
    if kind >= 6 {
        let manifests: Vec<_> =
            paths.iter().filter(|path| path.ends_with("manifest.json")).collect();
        path = manifests.choose(rng).map_or(path, |path| path.to_path_buf());
    }
    let theirs = files[&other].clone();
    let bytes = files.get_mut(&path).unwrap();
    let at = rng.random_range(0..bytes.len().max(1));
    match kind {
        0 if at < bytes.len() => bytes[at] ^= 1 << rng.random_range(0..8),
        1 => bytes.truncate(at),
        2 => bytes.insert(at, rng.random()),
        3 => {
            let ours = std::mem::replace(bytes, theirs);
            files.insert(other.clone(), ours);
        }
        4 => *bytes = theirs,
        5 => drop(files.remove(&path)),
        _ => {
            if let Ok(mut json) = serde_json::from_slice(bytes) {
                edit(&mut json, rng);
                *bytes = serde_json::to_vec(&json).unwrap();
            }
        }
    }
    format!("kind {kind} at {at} of {path:?}, with {other:?}")
}

/// Removes, reorders or changes one part of `json`, at any depth.
fn edit(json: &mut Value, rng: &mut StdRng) {
    match json {
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().nth(rng.random_range(0..fields.len())).unwrap().clone();
            let key = if fields.contains_key("tables") && rng.random() { "tables" } else { &key };
            if rng.random_ratio(1, 5) {
                fields.remove(key);
            } else {
                edit(&mut fields[key], rng);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let at = rng.random_range(0..items.len());
            match rng.random_range(0..4) {
                0 => drop(items.remove(at)),
                1 => items.rotate_left(1),
                _ => edit(&mut items[at], rng),
            }
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) => *text = TABLES.choose(rng).unwrap().to_string(),
        other => *other = rng.random_range(0..5).into(),
    }
}

/// Steps each table, and returns its values. They depend on the optimizer's state too.
async fn step(kv: &Client) -> Vec<Vec<f32>> {
    let mut stepped = Vec::new();
    for name in TABLES {
        let table = kv.table(name).await.unwrap();
        apply(&table, &ROWS, &[1.0, 2.0, -3.0, 4.0]).await.unwrap();
        stepped.push(all(&table).await);
    }
    stepped
}

async fn live(kv: &Client) -> Vec<Vec<f32>> {
    let mut now = Vec::new();
    for table in kv.tables().await.unwrap() {
        now.push(all(&table).await);
    }
    now
}

#[tokio::test(start_paused = true)]
async fn a_damaged_snapshot_is_refused_by_name_or_restores_the_right_values() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    for (name, seed) in TABLES.into_iter().zip(0..) {
        let rule = if seed == 0 { Rule::Add } else { Rule::adagrad(0.1) };
        let init = Init::Uniform { low: -1.0, high: 1.0, seed };
        kv.create(column(name, ROWS.len()).rule(rule).init(init)).await.unwrap();
    }
    // An older version gives files that are whole, and have the right names inside.
    for _ in 0..2 {
        step(&kv).await;
        kv.save("s").await.unwrap();
    }
    let right = step(&kv).await;
    let mut whole = Files::new();
    read_all(directory.path(), &mut whole);

    let mut refusals = 0;
    for seed in 0..SEEDS {
        let (mut files, rng) = (whole.clone(), &mut StdRng::seed_from_u64(seed));
        let done: Vec<_> = (0..rng.random_range(1..=3)).map(|_| damage(&mut files, rng)).collect();
        for path in whole.keys() {
            let _ = fs::remove_file(path);
        }
        files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

        let version = rng.random::<bool>().then_some(2);
        let verified = SnapshotDirectory::open(directory.path()).unwrap().verify("s", version);
        let restored = match version {
            Some(version) => kv.restore_version("s", version).await,
            None => kv.restore("s").await,
        };
        assert_eq!(verified.is_ok(), restored.is_ok(), "seed {seed}: {done:?}: {verified:?}");
        match restored {
            Ok(tables) => {
                assert_eq!(tables.len(), TABLES.len(), "seed {seed}: {done:?}");
                assert_eq!(step(&kv).await, right, "seed {seed}: {done:?}");
            }
            Err(error) => {
                refusals += 1;
                let text = error.to_string();
                let names_file = text.contains("manifest.json") || text.contains(".safetensors");
                assert!(names_file, "seed {seed}: {done:?}: {error}");
                assert_eq!(live(&kv).await, right, "seed {seed}: {done:?}");
            }
        }
    }
    assert!((SEEDS / 4..SEEDS * 9 / 10).contains(&refusals), "{refusals} were refused");
}

/// These have no checksums, so only what their files say of themselves can show the damage.
#[tokio::test(start_paused = true)]
async fn swapped_files_and_a_missing_table_are_noticed_in_a_snapshot_of_the_first_release() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kv/golden");
    let mut whole = Files::new();
    read_all(&golden, &mut whole);
    let manifest = golden.join("manifest.json");
    let json: Value = serde_json::from_slice(&whole[&manifest]).unwrap();
    let file = |table: usize, shard: usize| {
        golden.join(json["tables"][table]["shards"][shard]["file"].as_str().unwrap())
    };
    let swapped =
        |a: PathBuf, b: PathBuf| vec![(a.clone(), whole[&b].clone()), (b, whole[&a].clone())];
    let mut shorter = json.clone();
    shorter["tables"].as_array_mut().unwrap().pop();
    let changes = [
        swapped(file(0, 0), file(0, 1)),
        swapped(file(0, 0), file(1, 0)),
        vec![(manifest, serde_json::to_vec(&shorter).unwrap())],
    ];
    for change in changes {
        let directory = tempfile::tempdir().unwrap();
        for (path, bytes) in whole.clone().into_iter().chain(change) {
            let path = directory.path().join("s").join(path.strip_prefix(&golden).unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
        let kv = rig.client(0).await;
        fails(kv.restore("s").await, ErrorKind::InvalidInput, &[".safetensors"]);
        assert!(kv.tables().await.unwrap().is_empty());
    }
}
