//! Tables that take any 64-bit id.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::{
    half::bf16,
    kv::{Expiry, SnapshotDirectory},
};

use super::{snapshots::saving_to, *};

const NORMAL: Init = Init::Normal { mean: 0.0, std: 1.0, seed: 7 };

/// A keyed table of one f32 a row.
fn keyed(name: &str) -> TableSpec {
    TableSpec::keyed(name, DType::F32, &[])
}

fn hashed_ids(seed: u64, count: usize) -> Vec<i64> {
    StdRng::seed_from_u64(seed).random_iter().take(count).collect()
}

async fn peek(table: &Table, ids: &[i64]) -> Vec<f32> {
    values(&table.peek(ids).await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn every_id_has_a_row_of_its_own_and_the_servers_have_even_shares() {
    let rig = Rig::new(3, 1).await;
    let kv = rig.client(0).await;
    // Ids that differ only in their low bits, only in their high ones, and at random.
    let mut ids = Vec::from_iter((1..=4000).flat_map(|n| [n, n << 48]));
    ids.extend(hashed_ids(1, 4000).into_iter().chain([0, -1, i64::MIN, i64::MAX]));
    let table = kv.create(keyed("t").max_rows_per_server(4200)).await.unwrap();
    let numbers = Vec::from_iter((0..ids.len()).map(|number| number as f32));
    for (ids, numbers) in ids.chunks(1000).zip(numbers.chunks(1000)) {
        apply(&table, ids, numbers).await.unwrap();
    }
    assert_eq!(values(&table.pull(&ids).await.unwrap()), numbers);
    assert_eq!(table.num_rows().await.unwrap(), ids.len() as u64);
    ids.sort_unstable();
    assert_eq!(kv.table("t").await.unwrap().ids().await.unwrap(), ids);
}

#[tokio::test(start_paused = true)]
async fn a_pull_makes_rows_from_the_seed_and_the_id_and_a_peek_makes_none() {
    let mut seen = Vec::new();
    for servers in [1, 3] {
        let rig = Rig::new(servers, 1).await;
        let kv = rig.client(0).await;
        let table =
            kv.create(TableSpec::keyed("t", DType::F32, &[2, 50]).init(NORMAL)).await.unwrap();
        let ids = [5, -9, 5, 1 << 60];
        let peeked = table.peek(&ids).await.unwrap();
        assert_eq!((peeked.shape(), table.num_rows().await.unwrap()), (&[4, 2, 50][..], 0));
        assert_eq!(table.pull(&ids[..2]).await.unwrap(), peeked.rows(0..2).unwrap());
        assert_eq!(table.contains(&ids).await.unwrap(), [true, true, true, false]);
        assert_eq!(table.peek(&ids).await.unwrap(), peeked);
        assert_ne!(peeked.rows(0..1).unwrap(), peeked.rows(1..2).unwrap());
        seen.push(peeked);
    }
    assert_eq!(seen[0], seen[1]);
}

#[tokio::test]
async fn a_large_table_is_pulled_listed_and_restored_whole() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::loopback(), 1, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    // Rows of 68 bytes fill several pages, and straddle the spans in which a file is read.
    let table = kv.create(TableSpec::keyed("t", DType::F32, &[17]).init(NORMAL)).await.unwrap();
    let mut ids = hashed_ids(2, 300_000);
    ids.sort_unstable();
    let first = table.peek(&ids).await.unwrap();
    table.pull(&ids[100_000..]).await.unwrap();
    assert!(table.peek(&ids).await.unwrap() == first);
    table.push(&ids, &first).await.unwrap();
    kv.save("s").await.unwrap();

    let table = kv.restore("s").await.unwrap().remove(0);
    assert!(table.ids().await.unwrap() == ids);
    let doubled = Vec::from_iter(values(&first).into_iter().map(|value| 2.0 * value));
    assert!(peek(&table, &ids).await == doubled);
}

#[tokio::test(start_paused = true)]
async fn every_rule_does_what_it_does_to_a_dense_table_also_across_restores_on_other_servers() {
    let directory = tempfile::tempdir().unwrap();
    let config = |_| {
        saving_to(&directory).function("max", |row: &mut [f32], update: &[f32]| {
            row[0] = row[0].max(update[0]);
        })
    };
    let optimizers = [Rule::sgd(0.1), Rule::adagrad(0.1), Rule::row_adagrad(0.1), Rule::adam(0.1)];
    let mut cases = vec![(DType::F32, Rule::Function("max".into()))];
    for rule in optimizers.into_iter().chain([Rule::Add, Rule::Assign]) {
        cases.extend([DType::F32, DType::BF16].map(|dtype| (dtype, rule.clone())));
    }
    let rng = &mut StdRng::seed_from_u64(3);
    for (life, servers) in [2, 3, 1, 4].into_iter().enumerate() {
        let rig = Rig::with(&Cluster::simulated(1, 0.0), servers, config).await;
        let kv = rig.client(0).await;
        if life > 0 {
            kv.restore("s").await.unwrap();
        }
        for (case, (dtype, rule)) in cases.iter().enumerate() {
            let dense = TableSpec::new(format!("dense {case}"), *dtype, &[40, 3]);
            let keyed = TableSpec::keyed(format!("keyed {case}"), *dtype, &[3]);
            let dense = kv.create(dense.init(NORMAL).rule(rule.clone())).await.unwrap();
            let keyed = kv.create(keyed.init(NORMAL).rule(rule.clone())).await.unwrap();
            for _ in 0..5 {
                let ids = Vec::from_iter((0..6).map(|_| rng.random_range(0..40)));
                let rows = (0..18).map(|_| rng.random_range(-1.0..1.0_f32));
                let rows = match dtype {
                    DType::F32 => Tensor::from_vec(&[6, 3], rows.collect()),
                    _ => Tensor::from_vec(&[6, 3], rows.map(bf16::from_f32).collect()),
                };
                for table in [&dense, &keyed] {
                    table.push(&ids, rows.as_ref().unwrap()).await.unwrap().await.unwrap();
                }
            }
            let found = keyed.peek(&dense.ids().await.unwrap()).await.unwrap();
            assert_eq!(found, dense.pull_all().await.unwrap(), "{dtype} {rule:?}, life {life}");
        }
        kv.save("s").await.unwrap();
    }
    SnapshotDirectory::open(directory.path()).unwrap().verify("s", None).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_push_whose_reply_is_lost_is_not_repeated() {
    let (cluster, was_cut) = (Cluster::simulated(1, 0.0), Arc::new(AtomicBool::new(false)));
    let config = |_| {
        let (cluster, was_cut) = (cluster.clone(), was_cut.clone());
        ServerConfig::new(1).function("add", move |row: &mut [f32], update: &[f32]| {
            row[0] += update[0];
            if !was_cut.swap(true, SeqCst) {
                cluster.set_dark(CLIENT, true);
            }
        })
    };
    let rig = Rig::with(&cluster, 1, config).await;
    let spec = keyed("t").rule(Rule::Function("add".into())).expiry(Expiry::Steps(1));
    let table = rig.client(0).await.create(spec).await.unwrap();
    let ack = table.push(&[-5], &floats(&[1.0])).await.unwrap();
    sleep(ms(BREAK)).await;
    cluster.set_dark(CLIENT, false);
    ack.await.unwrap();
    assert_eq!(peek(&table, &[-5]).await, [1.0]);
}

#[tokio::test(start_paused = true)]
async fn rows_expire_by_steps_as_in_a_plain_map_on_any_servers_and_across_restores() {
    let directory = tempfile::tempdir().unwrap();
    let (rng, ids) = (&mut StdRng::seed_from_u64(4), hashed_ids(4, 60));
    // Each row's value, and the step that last used it.
    let mut model = BTreeMap::<i64, (f32, u64)>::new();
    let mut step = 0;
    for (life, servers) in [1, 3, 2].into_iter().enumerate() {
        let rig = Rig::with(&Cluster::simulated(1, 0.0), servers, |_| saving_to(&directory)).await;
        let kv = rig.client(0).await;
        if life > 0 {
            kv.restore("s").await.unwrap();
        }
        // No more than that many rows are ever live, so the limit is met only by reusing slots.
        let spec = keyed("t").init(Init::Constant(9.0)).max_rows_per_server(36);
        let table = kv.create(spec.expiry(Expiry::Steps(5))).await.unwrap();
        for _ in 0..100 {
            let mut draw = || Vec::from_iter((0..3).map(|_| ids[rng.random_range(0..60)]));
            let (pulled, pushed) = (draw(), draw());
            let expected = pulled.iter().map(|id| model.get(id).map_or(9.0, |row| row.0));
            assert_eq!(values(&table.pull(&pulled).await.unwrap()), Vec::from_iter(expected));
            apply(&table, &pushed, &[1.0; 3]).await.unwrap();
            for id in pulled {
                model.entry(id).or_insert((9.0, 0)).1 = step;
            }
            step += 1;
            for id in pushed {
                let row = model.entry(id).or_insert((9.0, 0));
                *row = (row.0 + 1.0, step);
            }
            model.retain(|_, (_, used)| step - *used < 5);
            assert_eq!(table.ids().await.unwrap(), Vec::from_iter(model.keys().copied()));
        }
        assert_eq!(table.num_rows().await.unwrap(), model.len() as u64);
        kv.save("s").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn rows_expire_by_time_with_their_state_and_the_time_in_a_snapshot_does_not_count() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    let spec = keyed("t").rule(Rule::adagrad(1.0)).expiry(Expiry::Time(ms(10_000)));
    let table = kv.create(spec).await.unwrap();
    apply(&table, &[1, 2, 3], &[1.0; 3]).await.unwrap();
    sleep(ms(6000)).await;
    table.peek(&[1]).await.unwrap();
    table.contains(&[2]).await.unwrap();
    kv.save("s").await.unwrap();
    sleep(ms(6000)).await;
    assert_eq!(peek(&table, &[1, 2, 3]).await, [-1.0, 0.0, 0.0]);
    // Adagrad's first step has the size of its rate.
    apply(&table, &[2, 4], &[1.0; 2]).await.unwrap();
    assert_eq!(peek(&table, &[2, 4]).await, [-1.0; 2]);

    let table = kv.restore("s").await.unwrap().remove(0);
    assert_eq!(table.ids().await.unwrap(), [1, 2, 3]);
    sleep(ms(6000)).await;
    assert_eq!(table.ids().await.unwrap(), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_full_table_refuses_a_push_whole_and_still_serves_the_rest() {
    let rig = Rig::new(1, 1).await;
    let spec = keyed("t").init(Init::Constant(5.0)).max_rows_per_server(3);
    let table = rig.client(0).await.create(spec).await.unwrap();
    apply(&table, &[1, 2], &[1.0; 2]).await.unwrap();
    let error = apply(&table, &[1, 3, 4], &[1.0; 3]).await.unwrap_err();
    assert_eq!(outcomes(&error), [(0, "not applied")]);
    fails::<()>(
        Err(error.into()),
        ErrorKind::TooLarge,
        &["\"t\" is full", "4 rows", "more servers"],
    );
    assert_eq!(values(&table.pull(&[1, 3, 4]).await.unwrap()), [6.0, 5.0, 5.0]);
    assert_eq!(table.ids().await.unwrap(), [1, 2]);
    apply(&table, &[4, 1, 4], &[1.0; 3]).await.unwrap();
    assert_eq!(peek(&table, &[1, 4]).await, [7.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn refused_pushes_are_steps_too_so_a_full_table_gets_room_again() {
    let rig = Rig::new(1, 1).await;
    let spec = keyed("t").max_rows_per_server(2).expiry(Expiry::Steps(3));
    let table = rig.client(0).await.create(spec).await.unwrap();
    apply(&table, &[1, 2], &[1.0; 2]).await.unwrap();
    for _ in 0..3 {
        apply(&table, &[1, 3], &[1.0; 2]).await.unwrap_err();
    }
    apply(&table, &[1, 3], &[1.0; 2]).await.unwrap();
    assert_eq!(peek(&table, &[1, 2, 3]).await, [2.0, 0.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_table_grows_to_the_memory_limit_and_gives_it_back_when_it_is_deleted() {
    let config = |_| ServerConfig::new(1).memory_limit(90_000);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, config).await;
    let kv = rig.client(0).await;
    for _ in 0..2 {
        let table = kv.create(keyed("t")).await.unwrap();
        apply(&table, &hashed_ids(1, 2000), &[1.0; 2000]).await.unwrap();
        let refused = apply(&table, &hashed_ids(2, 500), &[1.0; 500]).await.map_err(Error::from);
        fails(refused, ErrorKind::TooLarge, &["is full", "memory limit of 90000"]);
        assert_eq!(table.num_rows().await.unwrap(), 2000);
        kv.delete("t").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn fewer_servers_restore_all_rows_even_past_the_limit_of_each() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 4, |_| saving_to(&directory)).await;
    let (kv, ids) = (rig.client(0).await, hashed_ids(1, 100));
    let table = kv.create(keyed("t").max_rows_per_server(50)).await.unwrap();
    kv.create(keyed("unused").placement(Placement::Server(2))).await.unwrap();
    apply(&table, &ids, &[1.0; 100]).await.unwrap();
    kv.save("s").await.unwrap();

    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| saving_to(&directory)).await;
    let table = rig.client(0).await.restore("s").await.unwrap().remove(0);
    apply(&table, &ids, &[1.0; 100]).await.unwrap();
    assert_eq!(peek(&table, &ids).await, [2.0; 100]);
    apply(&table, &[0], &[1.0]).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn any_damaged_byte_of_a_file_fails_the_restore_and_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    let table = kv.create(keyed("t").expiry(Expiry::Steps(9))).await.unwrap();
    apply(&table, &[2, 3], &[1.0; 2]).await.unwrap();
    kv.save("s").await.unwrap();
    let file = "table0-rows0-65536.safetensors";
    let path = directory.path().join("s/1").join(file);
    let whole = std::fs::read(&path).unwrap();
    for place in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[place] ^= 1;
        std::fs::write(&path, damaged).unwrap();
        let error = kv.restore("s").await.unwrap_err().to_string();
        assert!(error.contains(file), "byte {place}: {error}");
    }
    assert_eq!(peek(&table, &[2, 3]).await, [1.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_may_only_read_makes_no_row_and_keeps_those_that_it_pulls() {
    let may_write = Arc::new(AtomicBool::new(true));
    let config = |_| {
        let may_write = may_write.clone();
        ServerConfig::new(1)
            .authorize(move |_, access, _| access == Access::Read || may_write.load(SeqCst))
    };
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, config).await;
    let spec = keyed("t").init(Init::Constant(2.0)).expiry(Expiry::Time(ms(10_000)));
    let table = rig.client(0).await.create(spec).await.unwrap();
    apply(&table, &[7, 9], &[1.0; 2]).await.unwrap();
    may_write.store(false, SeqCst);
    for _ in 0..3 {
        sleep(ms(6000)).await;
        assert_eq!(values(&table.pull(&[7, 8]).await.unwrap()), [3.0, 2.0]);
    }
    assert_eq!(table.ids().await.unwrap(), [7]);
}

/// `golden-2` was saved by two servers. The keyed table then had the ids 0 to 7, of which the odd ones
/// had been idle for a step.
#[tokio::test(start_paused = true)]
async fn a_stored_snapshot_of_format_2_restores_with_its_state_and_settings() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kv");
    let config = |_| ServerConfig::new(1).snapshot_directory(directory);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 3, config).await;
    let kv = rig.client(0).await;
    let [dense, keyed]: [Table; 2] = kv.restore("golden-2").await.unwrap().try_into().unwrap();
    // SGD at a rate that was changed to 0.5, with an L2 decay of 1.
    apply(&dense, &[0], &[2.0]).await.unwrap();
    assert_eq!(all(&dense).await, [3.0, 8.0]);

    // Row-wise Adagrad at a rate of 5, with a sum of 9 for each row. Rows expire after two steps.
    assert_eq!(keyed.ids().await.unwrap(), Vec::from_iter(0..8));
    apply(&keyed, &[1], &[4.0]).await.unwrap();
    assert_eq!(keyed.ids().await.unwrap(), [0, 1, 2, 4, 6]);
    assert_eq!(peek(&keyed, &[0, 1, 3]).await, [-4.0, -8.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn what_a_table_cannot_be_is_named() {
    let rig = Rig::new(2, 1).await;
    let kv = rig.client(0).await;
    for (spec, words) in [
        (keyed("t").shared(true), "shared memory"),
        (TableSpec::keyed("t", DType::F32, &[10_000_000, 128]), "shape of a row"),
        (keyed("t").init(Init::Tensor(floats(&[1.0]))), "push its rows"),
        (keyed("t").init(Init::Constant(f64::NAN)), "finite"),
        (keyed("t").placement(Placement::Split(vec![1, 2])), "keyed"),
        (keyed("t").expiry(Expiry::Steps(0)), "one step"),
        (keyed("t").expiry(Expiry::Time(ms(0))), "millisecond"),
        (keyed("t").max_rows_per_server(0), "at least 1"),
        (column("t", 2).expiry(Expiry::Steps(1)), "only a keyed table"),
    ] {
        fails(kv.create(spec).await, ErrorKind::InvalidInput, &["\"t\"", words]);
    }
    let table = kv.create(keyed("t")).await.unwrap();
    fails(table.pull_all().await, ErrorKind::InvalidInput, &["keyed", "ids"]);
    fails(kv.create(keyed("t").init(NORMAL)).await, ErrorKind::AlreadyExists, &["Zeros", "Normal"]);
    fails(kv.create(column("t", 0)).await, ErrorKind::AlreadyExists, &["keyed"]);
}
