//! The order in which a save, a push and a pull get a shard.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{
    task::{spawn_blocking, yield_now},
    time::timeout,
};

use super::{ServerConfig, pull::locate, shard_files::write_shard, tables::Tables};
use crate::{
    DType,
    kv::{
        Init, TableSpec,
        protocol::{Create, Selection},
        snapshot::Format,
    },
};

#[tokio::test]
async fn a_push_that_waits_for_a_save_holds_up_no_pull() {
    let tables = Arc::new(Tables::new(ServerConfig::new(1)));
    let definition = TableSpec::new("t", DType::F32, &[2]).definition;
    let create = Create { definition, rows: 0..2, init: Some(Init::Zeros) };
    let (entry, _) = tables.create(create).await.unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("shard");

    // This keeps the save from ending until the push and the pull have lined up behind it.
    let held = entry.shard.write().await;
    let saved = entry.clone();
    let save = spawn_blocking(move || write_shard(&saved, &path, Format::CHECKSUMMED).map(drop));
    let shut = async {
        while entry.gate.try_read().is_ok() {
            yield_now().await;
        }
    };
    timeout(Duration::from_secs(60), shut).await.expect("a save shuts the gate");
    let mut push = pin!(entry.lock_to_change());
    let mut pull = pin!(locate(&entry, Selection::Range(0..2), false));
    assert!(push.as_mut().now_or_never().is_none());
    assert!(pull.as_mut().now_or_never().is_none());

    // From here it stands for a save that takes long to read the shard.
    let reading = held.downgrade();
    drop(pull.now_or_never().expect("the pull waits for the push").unwrap());
    assert!(push.as_mut().now_or_never().is_none());

    drop(reading);
    drop(push.await);
    save.await.unwrap().unwrap();
}
