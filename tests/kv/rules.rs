//! What a push does under each rule.

use serde_json::Value;

use super::*;

/// PyTorch's results. Its `about` says how they were made.
pub(crate) struct Reference(Value);

impl Reference {
    pub(crate) fn load() -> Self {
        Self(serde_json::from_str(include_str!("optimizers.json")).unwrap())
    }

    /// A table for each optimizer, named after it.
    pub(crate) async fn create(&self, kv: &Client, shared: bool) -> Vec<Table> {
        let mut tables = Vec::new();
        for (name, rule) in
            [("sgd", Rule::sgd(0.1)), ("adagrad", Rule::adagrad(0.1)), ("adam", Rule::adam(0.01))]
        {
            let spec = TableSpec::from_tensor(name, matrix(&self.0["initial"]));
            tables.push(kv.create(spec.rule(rule).shared(shared)).await.unwrap());
        }
        tables
    }

    /// Makes the pushes `steps` to each table, and compares the whole table after each.
    pub(crate) async fn check(&self, tables: &[Table], steps: std::ops::Range<usize>) {
        assert_eq!(tables.len(), 3);
        for table in tables {
            for step in steps.clone() {
                let (push, name) = (&self.0["pushes"][step], table.name());
                let ids: Vec<i64> = serde_json::from_value(push["ids"].clone()).unwrap();
                table.push(&ids, &matrix(&push["grads"])).await.unwrap().await.unwrap();
                let (got, want) = (
                    all(table).await,
                    values(&matrix(&self.0["optimizers"][name]["tables"][step])),
                );
                let close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-6);
                assert!(close, "{name} after push {step}: {got:?}, not {want:?}");
            }
        }
    }
}

fn matrix(json: &Value) -> Tensor {
    let rows: Vec<Vec<f32>> = serde_json::from_value(json.clone()).unwrap();
    Tensor::from_vec(&[rows.len(), 3], rows.concat()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn optimizers_match_pytorch() {
    let reference = Reference::load();
    for (servers, shared) in [(1, false), (3, false), (2, true)] {
        let rig = Rig::new(servers, 1).await;
        reference.check(&reference.create(&rig.client(0).await, shared).await, 0..6).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_assignment_wins() {
    let rig = Rig::new(2, 1).await;
    let table = rig.client(0).await.create(column("t", 4).rule(Rule::Assign)).await.unwrap();
    for n in 0..100 {
        table.push(&[3, 0, 3, 1], &floats(&[-1.0, n as f32, 7.0, 8.0])).await.unwrap();
    }
    assert_eq!(all(&table).await, [99.0, 8.0, 0.0, 7.0]);
}

#[tokio::test(start_paused = true)]
async fn a_function_gets_each_id_in_turn() {
    let append = |row: &mut [f32], digit: &[f32]| row[0] = row[0] * 10.0 + digit[0];
    let config = |_| ServerConfig::new(1).function("append", append);
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, config).await;
    let (kv, rule) = (rig.client(0).await, Rule::Function("append".into()));
    let table = kv.create(column("t", 2).rule(rule.clone())).await.unwrap();
    apply(&table, &[1, 0, 1, 1], &[1.0, 9.0, 2.0, 3.0]).await.unwrap();
    assert_eq!(all(&table).await, [9.0, 123.0]);
    let integers = TableSpec::new("u", DType::I32, &[2]).rule(rule);
    fails(kv.create(integers).await, ErrorKind::NotFound, &["append", "i32"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_its_own_shard_whole_and_the_next_push_works() {
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| picky(ServerConfig::new(1))).await;
    let table = rig.client(0).await.create(picky_column(4)).await.unwrap();
    let error = apply(&table, &[0, 2, 3], &[1.0, 1.0, -1.0]).await.unwrap_err();
    assert_eq!((error.table(), outcomes(&error)), ("t", vec![(0, "applied"), (1, "not applied")]));
    fails::<()>(Err(error.into()), ErrorKind::Aborted, &["server 1", "panicked"]);
    apply(&table, &[3], &[5.0]).await.unwrap();
    assert_eq!(all(&table).await, [1.0, 0.0, 0.0, 5.0]);
}

#[tokio::test(start_paused = true)]
async fn flush_reports_each_unseen_failure_once_and_oldest_first() {
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| picky(ServerConfig::new(1))).await;
    let kv = rig.client(0).await;
    let table = kv.create(picky_column(2)).await.unwrap();
    table.push(&[1], &floats(&[-1.0])).await.unwrap();
    apply(&table, &[0, 1], &[-1.0, -1.0]).await.unwrap_err();
    table.push(&[0], &floats(&[-1.0])).await.unwrap();
    assert_eq!(outcomes(&kv.flush().await.unwrap_err()), [(1, "not applied")]);
    assert_eq!(outcomes(&kv.flush().await.unwrap_err()), [(0, "not applied")]);
    kv.flush().await.unwrap();
}
