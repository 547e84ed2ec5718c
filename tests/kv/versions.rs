//! Which versions of a snapshot are kept, and listing, restoring and deleting them.

use std::{fs, path::Path};

use tensorduct::kv::{SnapshotDirectory, StartSnapshot};

use super::{snapshots::saving_to, *};

fn versions(directory: impl AsRef<Path>) -> Vec<u64> {
    let listed = SnapshotDirectory::open(directory.as_ref()).unwrap().list().unwrap();
    listed.iter().map(|saved| saved.version()).collect()
}

/// Creates or opens the table "t", and saves it as "s" after each of `steps` additions of 1.
async fn train(kv: &Client, steps: usize) {
    let table = kv.create(column("t", 2)).await.unwrap();
    for _ in 0..steps {
        apply(&table, &[0, 1], &[1.0; 2]).await.unwrap();
        kv.save("s").await.unwrap();
    }
}

async fn restored(kv: &Client, version: u64) -> Vec<f32> {
    all(&kv.restore_version("s", version).await.unwrap()[0]).await
}

#[tokio::test(start_paused = true)]
async fn the_last_few_versions_are_kept_also_across_a_restart_and_a_restore() {
    for (keep, expected) in [(None, &[5, 6, 7][..]), (Some(1), &[7])] {
        let directory = tempfile::tempdir().unwrap();
        let config = |_| match keep {
            Some(count) => saving_to(&directory).keep_snapshots(count),
            None => saving_to(&directory),
        };
        let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
        train(&rig.client(0).await, 4).await;

        let rig = Rig::with(&Cluster::simulated(1, 0.0), 3, config).await;
        let kv = rig.client(0).await;
        kv.restore("s").await.unwrap();
        train(&kv, 3).await;
        assert_eq!(versions(&directory), expected);
        for &version in expected {
            assert_eq!(restored(&kv, version).await, [version as f32; 2]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn saves_after_a_missed_restore_succeed_and_never_delete_the_good_version() {
    let directory = tempfile::tempdir().unwrap();
    let config = || saving_to(&directory).keep_snapshots(1);
    let mut rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| config()).await;
    train(&rig.client(0).await, 2).await;
    rig.restart(0, config()).await;
    rig.restart(1, config()).await;

    let kv = rig.client(1).await;
    train(&kv, 4).await;
    let report = kv.save_with_report("s").await.unwrap();
    assert_eq!((report.version(), report.unrelated_versions()), (7, &[2][..]));
    assert_eq!(versions(&directory), [2, 7]);

    // Going back to it makes the other line of versions the unrelated one.
    assert_eq!(restored(&kv, 2).await, [2.0; 2]);
    assert_eq!(kv.save_with_report("s").await.unwrap().unrelated_versions(), [7]);
    assert_eq!(versions(&directory), [7, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_table_that_is_deleted_and_made_afresh_did_not_come_from_its_old_versions() {
    let directory = tempfile::tempdir().unwrap();
    let config = |_| saving_to(&directory).keep_snapshots(1);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
    let kv = rig.client(0).await;
    train(&kv, 3).await;
    kv.delete("t").await.unwrap();
    train(&kv, 2).await;
    assert_eq!(versions(&directory), [3, 5]);
}

#[tokio::test(start_paused = true)]
async fn making_one_of_several_tables_afresh_keeps_the_version_that_it_was_trained_in() {
    let directory = tempfile::tempdir().unwrap();
    let config = |_| saving_to(&directory).keep_snapshots(1);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
    let kv = rig.client(0).await;
    kv.create(column("u", 2)).await.unwrap();
    train(&kv, 3).await;
    kv.delete("t").await.unwrap();
    train(&kv, 2).await;
    assert_eq!(versions(&directory), [3, 5]);
}

#[tokio::test(start_paused = true)]
async fn one_server_that_makes_its_rows_afresh_keeps_the_others_from_deleting_the_good_version() {
    for (restarted, shares_disk) in [(0, true), (1, true), (0, false), (1, false)] {
        let directory = tempfile::tempdir().unwrap();
        let disk = |id: u8| directory.path().join(if shares_disk { 0 } else { id }.to_string());
        let config = |id| saving_to(disk(id)).keep_snapshots(1);
        let mut rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
        train(&rig.client(0).await, 2).await;
        rig.restart(restarted, config(restarted)).await;
        let server = &rig.servers[usize::from(restarted)].1;
        server.create_shard(column("t", 2), restarted.into(), 2).await.unwrap();

        let kv = rig.client(1).await;
        train(&kv, 2).await;
        assert_eq!(kv.save_with_report("s").await.unwrap().unrelated_versions(), [2]);
        assert_eq!(restored(&kv, 2).await, [2.0; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_server_may_restart_from_the_last_save_and_not_from_an_older_one() {
    let directory = tempfile::tempdir().unwrap();
    let mut rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    train(&rig.client(0).await, 2).await;
    let from = |version| {
        saving_to(&directory).restore(StartSnapshot::new("s").server_id(1).version(version))
    };
    rig.restart(1, from(1)).await;
    fails(rig.client(1).await.table("t").await, ErrorKind::InvalidInput, &["different saves"]);
    rig.restart(1, from(2)).await;
    assert_eq!(all(&rig.client(1).await.table("t").await.unwrap()).await, [2.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn saves_start_again_from_1_after_the_folder_is_moved_away() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    train(&kv, 7).await;
    fs::remove_dir_all(directory.path().join("s")).unwrap();
    train(&kv, 2).await;
    assert_eq!(versions(&directory), [1, 2]);
    assert_eq!(restored(&kv, 2).await, [9.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_manifest_makes_no_save_delete_anything() {
    let directory = tempfile::tempdir().unwrap();
    let config = || saving_to(&directory).keep_snapshots(1);
    let mut rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| config()).await;
    train(&rig.client(0).await, 3).await;
    let manifest = directory.path().join("s/manifest.json");
    let damaged = [fs::read(&manifest).unwrap(), b"x".to_vec()].concat();
    fs::write(&manifest, &damaged).unwrap();

    rig.restart(0, config()).await;
    let kv = rig.client(1).await;
    let words = ["manifest.json", "damaged", "whole manifest: 3"];
    fails(kv.restore("s").await, ErrorKind::InvalidInput, &words);
    train(&kv, 2).await;
    assert_eq!(restored(&kv, 3).await, [3.0; 2]);
    assert_eq!(fs::read(directory.path().join("s/manifest-before-4.json")).unwrap(), damaged);
}

#[tokio::test(start_paused = true)]
async fn deleting_the_newest_version_leaves_the_one_before_on_every_servers_disk() {
    let directory = tempfile::tempdir().unwrap();
    let own = |id: u8| directory.path().join(id.to_string());
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |id| saving_to(own(id))).await;
    let kv = rig.client(0).await;
    train(&kv, 3).await;
    kv.delete_snapshot("s", 3).await.unwrap();
    fails(kv.delete_snapshot("s", 3).await, ErrorKind::NotFound, &["no version 3"]);
    fails(kv.restore_version("s", 3).await, ErrorKind::NotFound, &["whole manifest: 1, 2"]);

    let listed = kv.snapshots().await.unwrap();
    let summary: Vec<_> = listed.iter().map(|saved| (saved.version(), saved.is_newest())).collect();
    assert_eq!(summary, [(1, false), (2, true)]);
    assert_eq!(listed[1].tables(), ["t"]);
    assert_eq!(all(&kv.restore("s").await.unwrap()[0]).await, [2.0; 2]);

    let second = SnapshotDirectory::open(own(1)).unwrap();
    fails(second.verify("s", None), ErrorKind::NotFound, &["server 0 wrote it"]);
    assert_eq!(second.server_id(1).verify("s", None).unwrap().version(), 2);
    assert_eq!(kv.save_with_report("s").await.unwrap().version(), 4);
}

#[tokio::test(start_paused = true)]
async fn servers_restore_their_own_parts_as_they_start() {
    let (directory, cluster) = (tempfile::tempdir().unwrap(), Cluster::simulated(1, 0.0));
    let rig = Rig::with(&cluster, 2, |_| saving_to(&directory)).await;
    train(&rig.client(0).await, 2).await;
    let from = |start: StartSnapshot| saving_to(&directory).restore(start);
    let part = |id: u8| StartSnapshot::new("s").server_id(id.into());

    for servers in [1, 2, 3] {
        let config = |id| from(part(id).servers(servers.into()).version(1));
        let rig = Rig::with(&Cluster::simulated(1, 0.0), servers, config).await;
        assert_eq!(all(&rig.client(0).await.create(column("t", 2)).await.unwrap()).await, [1.0; 2]);
    }

    let mixed = |id| from(part(id).version(u64::from(id) + 1));
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, mixed).await;
    fails(rig.client(0).await.table("t").await, ErrorKind::InvalidInput, &["different saves"]);

    let endpoint = cluster.endpoint(9);
    let serve = |start| Server::serve(&endpoint, cluster.any_port(9), from(start));
    fails(serve(StartSnapshot::new("s")).await, ErrorKind::InvalidInput, &["server_id"]);
    fails(serve(part(2)).await, ErrorKind::InvalidInput, &["no server 2"]);
    fails(serve(StartSnapshot::new("other")).await, ErrorKind::NotFound, &["other"]);
}

#[tokio::test(start_paused = true)]
async fn a_restore_with_no_room_beside_the_live_table_says_how_to_go_on() {
    let directory = tempfile::tempdir().unwrap();
    let config = |_| saving_to(&directory).memory_limit(100_000);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, config).await;
    let kv = rig.client(0).await;
    kv.create(column("t", 15_000).init(Init::Constant(1.0))).await.unwrap();
    kv.save("s").await.unwrap();
    fails(kv.restore("s").await, ErrorKind::TooLarge, &["delete \"t\" and restore again"]);
    kv.delete("t").await.unwrap();
    assert_eq!(all(&kv.restore("s").await.unwrap()[0]).await, [1.0; 15_000]);
}
