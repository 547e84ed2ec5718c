//! Saving and restoring, and saves that fail.

use std::{
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::{rules::Reference, *};

pub(super) fn saving_to(directory: impl AsRef<Path>) -> ServerConfig {
    ServerConfig::new(2).snapshot_directory(directory.as_ref())
}

#[tokio::test(start_paused = true)]
async fn training_goes_on_from_a_snapshot_on_any_number_of_servers() {
    let (directory, reference) = (tempfile::tempdir().unwrap(), Reference::load());
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 3, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    reference.check(&reference.create(&kv, false).await, 0..3).await;
    kv.save("half").await.unwrap();
    for servers in [1, 2, 3, 5] {
        let rig = Rig::with(&Cluster::simulated(1, 0.0), servers, |_| saving_to(&directory)).await;
        let tables = rig.client(0).await.restore("half").await.unwrap();
        assert!(tables.iter().all(|table| table.shards().len() == usize::from(servers)));
        reference.check(&tables, 3..6).await;
    }
}

/// Two threads read each 16 MiB of a file, and a server may want only some of those.
#[tokio::test(start_paused = true)]
async fn a_large_file_restores_on_other_servers_and_damage_in_any_part_of_it_is_found() {
    const ROWS: usize = 9_000_000;
    let directory = tempfile::tempdir().unwrap();
    let start = async |servers| {
        let rig = Rig::with(&Cluster::simulated(1, 0.0), servers, |_| saving_to(&directory)).await;
        (rig.client(0).await, rig)
    };
    let ids = Vec::from_iter((0..ROWS as i64).step_by(65_537));
    let rows = floats(&Vec::from_iter(ids.iter().map(|&id| id as f32 + 1.0)));
    let (kv, _rig) = start(1).await;
    kv.create(column("t", ROWS)).await.unwrap().push(&ids, &rows).await.unwrap();
    kv.save("s").await.unwrap();
    for servers in [1, 2] {
        let (kv, _rig) = start(servers).await;
        let restored = kv.restore("s").await.unwrap()[0].pull(&ids).await.unwrap();
        assert_eq!(values(&restored), values(&rows));
    }

    let file = directory.path().join(format!("s/1/table0-rows0-{ROWS}.safetensors"));
    let mut bytes = fs::read(&file).unwrap();
    for place in [4 << 20, 12 << 20, 34 << 20] {
        bytes[place] ^= 1;
        fs::write(&file, &bytes).unwrap();
        fails(kv.restore("s").await, ErrorKind::InvalidInput, &["checksum"]);
        bytes[place] ^= 1;
    }
}

/// `golden/` is the snapshot of the test above, as format 1 wrote it. It must never change.
#[tokio::test(start_paused = true)]
async fn training_goes_on_from_a_snapshot_of_the_first_release() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kv");
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(directory)).await;
    Reference::load().check(&rig.client(0).await.restore("golden").await.unwrap(), 3..6).await;
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_plain_safetensors_and_a_damaged_one_changes_no_table() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    let (kv, root) = (rig.client(0).await, directory.path().join("s"));
    let table = kv.create(column("t", 2)).await.unwrap();
    table.push(&[0, 1], &floats(&[1.0, 2.0])).await.unwrap();
    kv.save("s").await.unwrap();
    let manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(root.join("manifest.json")).unwrap()).unwrap();
    let file = root.join(manifest["tables"][0]["shards"][1]["file"].as_str().unwrap());
    let bytes = fs::read(&file).unwrap();
    let saved = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(saved.tensor("values").unwrap().data(), 2.0f32.to_le_bytes());

    apply(&table, &[0, 1], &[10.0; 2]).await.unwrap();
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    fails(kv.restore("s").await, ErrorKind::InvalidInput, &["server 1", "safetensors"]);
    fails(kv.restore("other").await, ErrorKind::NotFound, &["other"]);
    fails(kv.save("../s").await, ErrorKind::InvalidInput, &["../s"]);
    assert_eq!(all(&table).await, [11.0, 12.0]);
}

#[tokio::test(start_paused = true)]
async fn a_save_destroys_neither_the_last_copy_of_a_table_nor_anyone_elses_files() {
    let directory = tempfile::tempdir().unwrap();
    let foreign = directory.path().join("s/1000/model.pt");
    fs::create_dir_all(foreign.parent().unwrap()).unwrap();
    fs::write(&foreign, "theirs").unwrap();
    let mut rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| saving_to(&directory)).await;
    let (kv, spec) = (rig.client(0).await, column("t", 2).rule(Rule::sgd(0.1 / 7.0)));
    kv.create(spec.clone()).await.unwrap();
    kv.save("s").await.unwrap();

    rig.restart(0, saving_to(&directory)).await;
    let kv = rig.client(1).await;
    fails(kv.save("s").await, ErrorKind::AlreadyExists, &["\"t\"", "restore it first"]);
    assert_eq!(fs::read_dir(directory.path().join("s/1002")).unwrap().count(), 0);
    kv.restore("s").await.unwrap();
    kv.create(spec).await.unwrap();
    kv.delete("t").await.unwrap();
    kv.save("s").await.unwrap();
    assert_eq!(fs::read(foreign).unwrap(), b"theirs");
}

#[tokio::test(start_paused = true)]
async fn a_save_that_cannot_write_leaves_the_last_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let own = |id: u8| directory.path().join(id.to_string());
    let rig =
        Rig::with(&Cluster::simulated(1, 0.0), 2, |id| saving_to(own(id)).keep_snapshots(1)).await;
    let kv = rig.client(0).await;
    let table = kv.create(column("t", 2).init(Init::Constant(1.0))).await.unwrap();
    kv.save("s").await.unwrap();
    apply(&table, &[0, 1], &[1.0; 2]).await.unwrap();
    // Server 0 picks the version, and does not see this.
    fs::create_dir_all(own(1).join("s/2/table0-rows1-2.safetensors")).unwrap();
    let error = kv.save("s").await.unwrap_err();
    assert!(error.rank() == Some(1) && error.to_string().contains("table0-rows1-2"), "{error}");

    let restored = kv.restore("s").await.unwrap().remove(0);
    assert_eq!(all(&restored).await, [1.0; 2]);
    fails(table.pull(&[0]).await, ErrorKind::NotFound, &["open it again"]);

    apply(&restored, &[0, 1], &[2.0; 2]).await.unwrap();
    kv.save("s").await.unwrap();
    assert_eq!(all(&kv.restore("s").await.unwrap()[0]).await, [3.0; 2]);
    assert!(!own(0).join("s/1").exists() && !own(1).join("s/1").exists());
}

#[tokio::test(start_paused = true)]
async fn a_server_that_dies_during_a_save_leaves_the_last_snapshot() {
    let (directory, cluster) = (tempfile::tempdir().unwrap(), Cluster::simulated(1, 0.0));
    let armed = Arc::new(AtomicBool::new(false));
    let config = |id| {
        let (cluster, armed) = (cluster.clone(), armed.clone());
        // The hook runs just as the server is asked to write its files.
        saving_to(&directory).authorize(move |_, access, _| {
            if id == 1 && access == Access::Admin && armed.swap(false, SeqCst) {
                cluster.set_dark(2, true);
            }
            true
        })
    };
    let mut rig = Rig::with(&cluster, 2, config).await;
    let kv = rig.client(0).await;
    let table = kv.create(column("t", 2).init(Init::Constant(1.0))).await.unwrap();
    kv.save("s").await.unwrap();
    apply(&table, &[0, 1], &[1.0; 2]).await.unwrap();
    armed.store(true, SeqCst);
    let saved = tokio::time::timeout(ms(120_000), kv.save("s")).await.expect("the save hangs");
    assert_eq!(saved.unwrap_err().rank(), Some(1));

    rig.restart(1, saving_to(&directory)).await;
    assert_eq!(all(&rig.client(1).await.restore("s").await.unwrap()[0]).await, [1.0; 2]);
}
