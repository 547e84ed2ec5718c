//! Creating, placing, addressing and deleting tables.

use super::*;

fn counting(rows: usize) -> Tensor {
    Tensor::from_vec(&[rows, 2], (0..rows * 2).map(|n| n as f32).collect()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn uneven_splits_lose_no_row() {
    for (rows, servers, shards) in [(10, 3, 3), (2, 4, 2)] {
        let rig = Rig::new(servers, 1).await;
        let table =
            rig.client(0).await.create(TableSpec::from_tensor("t", counting(rows))).await.unwrap();
        assert_eq!(table.shards().len(), shards);
        assert_eq!(all(&table).await, values(&counting(rows)));
        table.push(&Vec::from_iter(0..rows as i64), &counting(rows)).await.unwrap();
        assert_eq!(all(&table).await, Vec::from_iter((0..rows * 2).map(|n| 2.0 * n as f32)));
    }
}

#[tokio::test(start_paused = true)]
async fn ids_may_be_unordered_repeated_or_absent() {
    let rig = Rig::new(3, 1).await;
    let table =
        rig.client(0).await.create(TableSpec::from_tensor("t", counting(10))).await.unwrap();
    assert_eq!(
        values(&table.pull(&[9, 0, 9, 4]).await.unwrap()),
        [18.0, 19.0, 0.0, 1.0, 18.0, 19.0, 8.0, 9.0]
    );
    table.push(&[1, 1, 1], &counting(3)).await.unwrap();
    assert_eq!(values(&table.pull(&[1]).await.unwrap()), [8.0, 12.0]);
    table.push(&[], &counting(0)).await.unwrap().await.unwrap();
    assert_eq!(table.pull(&[]).await.unwrap().shape(), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_id_width_or_dtype_is_named_and_changes_no_shard() {
    let rig = Rig::new(3, 1).await;
    let kv = rig.client(0).await;
    let table = kv.create(TableSpec::new("t", DType::F32, &[10, 2])).await.unwrap();
    for id in [-1, 10, i64::MAX] {
        fails(
            table.push(&[0, id, 9], &counting(3)).await,
            ErrorKind::InvalidInput,
            &[&id.to_string()],
        );
        fails(table.pull(&[0, id]).await, ErrorKind::InvalidInput, &[&id.to_string()]);
    }
    let wide = Tensor::from_vec(&[2, 7], vec![1.0f32; 14]).unwrap();
    let doubles = Tensor::from_vec(&[2, 2], vec![1.0f64; 4]).unwrap();
    for (rows, word) in [(wide, "7"), (doubles, "f64"), (counting(3), "3")] {
        fails(table.push(&[0, 9], &rows).await, ErrorKind::InvalidInput, &[word]);
    }
    kv.flush().await.unwrap();
    assert_eq!(all(&table).await, [0.0; 20]);
}

#[tokio::test(start_paused = true)]
async fn creating_again_keeps_the_data_and_another_shape_is_refused() {
    let rig = Rig::new(2, 3).await;
    let (a, b, c) = tokio::join!(rig.client(0), rig.client(1), rig.client(2));
    let (first, second) =
        tokio::try_join!(a.create(column("t", 4)), b.create(column("t", 4))).unwrap();
    apply(&first, &[0, 3], &[1.0, 2.0]).await.unwrap();
    let again = b.create(column("t", 4)).await.unwrap();
    fails(c.create(column("t", 5)).await, ErrorKind::AlreadyExists, &["[4]", "[5]"]);
    for table in [first, second, again] {
        assert_eq!(all(&table).await, [1.0, 0.0, 0.0, 2.0]);
    }
}

#[tokio::test(start_paused = true)]
async fn seeded_values_do_not_depend_on_the_number_of_shards() {
    let mut runs = Vec::new();
    for servers in [1, 2, 5] {
        let rig = Rig::new(servers, 1).await;
        let (kv, mut tables) = (rig.client(0).await, Vec::new());
        let uniform = |seed| Init::Uniform { low: 2.0, high: 4.0, seed };
        for init in [uniform(1), uniform(2), Init::Normal { mean: 3.0, std: 2.0, seed: 1 }] {
            let spec = TableSpec::new(format!("{init:?}"), DType::F32, &[37, 300]).init(init);
            tables.push(all(&kv.create(spec).await.unwrap()).await);
        }
        runs.push(tables);
    }
    assert!(runs[0] == runs[1] && runs[0] == runs[2]);
    assert!(runs[0][0] != runs[0][1], "the seed is ignored");
    assert!(runs[0][0].iter().all(|value| (2.0..=4.0).contains(value)));
    for (table, variance) in runs[0].iter().zip([1.0 / 3.0, 1.0 / 3.0, 4.0]) {
        let moment = |power| {
            table.iter().map(|value| (value - 3.0).powi(power)).sum::<f32>() / table.len() as f32
        };
        assert!(moment(1).abs() < 0.1 && (moment(2) / variance - 1.0).abs() < 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn rows_live_where_they_are_placed() {
    let rig = Rig::new(3, 1).await;
    let kv = rig.client(0).await;
    let spec = |placement| {
        TableSpec::from_tensor(format!("{placement:?}"), counting(10)).placement(placement)
    };
    for (placement, shards) in [
        (Placement::Even, vec![(0, 0..4), (1, 4..7), (2, 7..10)]),
        (Placement::Split(vec![1, 0, 9]), vec![(0, 0..1), (2, 1..10)]),
        (Placement::Server(1), vec![(1, 0..10)]),
    ] {
        let table = kv.create(spec(placement)).await.unwrap();
        assert_eq!(Vec::from_iter(table.shards()), shards);
        assert_eq!(
            values(&table.pull(&[9, 0, 1]).await.unwrap()),
            [18.0, 19.0, 0.0, 1.0, 2.0, 3.0]
        );
    }
    for bad in [Placement::Server(3), Placement::Split(vec![5, 5]), Placement::Split(vec![3, 3, 3])]
    {
        fails(kv.create(spec(bad.clone())).await, ErrorKind::InvalidInput, &[&format!("{bad:?}")]);
    }
}

#[tokio::test(start_paused = true)]
async fn tables_are_listed_and_deleted_and_old_handles_stay_dead() {
    let rig = Rig::new(2, 1).await;
    let kv = rig.client(0).await;
    let old = kv.create(column("b", 2)).await.unwrap();
    kv.create(TableSpec::new("a", DType::I16, &[3, 2, 2]).rule(Rule::Assign)).await.unwrap();
    let tables = kv.tables().await.unwrap();
    let described =
        Vec::from_iter(tables.iter().map(|t| (t.name(), t.dtype(), t.shape(), t.rule())));
    assert_eq!(
        described,
        [("a", DType::I16, &[3, 2, 2][..], &Rule::Assign), ("b", DType::F32, &[2], &Rule::Add)]
    );

    kv.delete("b").await.unwrap();
    assert_eq!(kv.tables().await.unwrap().len(), 1);
    fails(kv.table("b").await, ErrorKind::NotFound, &["\"b\"", "\"a\""]);
    fails(kv.delete("b").await, ErrorKind::NotFound, &["\"b\""]);
    fails(old.pull(&[0]).await, ErrorKind::NotFound, &["deleted"]);

    let new = kv.create(column("b", 2)).await.unwrap();
    fails(apply(&old, &[0], &[1.0]).await.map_err(Error::from), ErrorKind::NotFound, &["replaced"]);
    assert_eq!(all(&new).await, [0.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn the_memory_limit_counts_optimizer_state_and_is_freed_by_a_delete() {
    let limits = [1 << 20, 100_000];
    let config = |id| ServerConfig::new(1).memory_limit(limits[usize::from(id)]);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
    let kv = rig.client(0).await;
    for spec in [column("t", 60_000), column("t", 40_000).rule(Rule::adagrad(0.1))] {
        fails(kv.create(spec).await, ErrorKind::TooLarge, &["server 1", "100000"]);
        assert!(kv.tables().await.unwrap().is_empty(), "server 0 kept its shard");
    }
    fails(kv.create(column("t", 1 << 50)).await, ErrorKind::TooLarge, &[]);
    kv.create(column("t", 40_000)).await.unwrap();
    fails(kv.create(column("u", 40_000)).await, ErrorKind::TooLarge, &["\"u\""]);
    kv.delete("t").await.unwrap();
    kv.create(column("u", 40_000)).await.unwrap();
}
