//! Random operations and connection faults, against plain vectors.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Rng};

use super::*;

const ROWS: usize = 12;

/// A table, and what it must hold. Values are small whole numbers, so sums are exact.
struct Model {
    table: Table,
    rows: Vec<f32>,
}

impl Model {
    async fn create(kv: &Client, rule: Rule) -> Self {
        let table = kv.create(column(&format!("{rule:?}"), ROWS).rule(rule)).await.unwrap();
        Self { table, rows: vec![0.0; ROWS] }
    }

    fn after(&self, ids: &[i64], update: &[f32]) -> Vec<f32> {
        let mut rows = self.rows.clone();
        for (&id, value) in ids.iter().zip(update) {
            let row = &mut rows[id as usize];
            *row = if *self.table.rule() == Rule::Add { *row + value } else { *value };
        }
        rows
    }

    async fn push(&mut self, rng: &mut Rng) {
        let (ids, update) = batch(rng);
        self.table.push(&ids, &floats(&update)).await.unwrap();
        self.rows = self.after(&ids, &update);
    }

    /// Loses `host` for longer than the client retries. Each shard must be as its outcome says.
    async fn push_into_outage(&mut self, rng: &mut Rng, cluster: &Cluster, host: u8) {
        let (ids, update) = batch(rng);
        let ack = self.table.push(&ids, &floats(&update)).await.unwrap();
        cut(rng, cluster, host, 45_000).await;
        let outcomes = ack.await.err().map_or(Vec::new(), |error| outcomes(&error));
        let (applied, found) = (self.after(&ids, &update), all(&self.table).await);
        for (server, rows) in self.table.shards() {
            let [old, new] =
                [&self.rows, &applied].map(|want| want[rows.clone()] == found[rows.clone()]);
            let right = match outcomes.iter().find(|(id, _)| *id == server) {
                Some((_, "unknown")) => old || new,
                Some((_, "not applied")) => old,
                _ => new,
            };
            assert!(right, "{outcomes:?} took {:?} to {found:?}", self.rows);
        }
        self.rows = found;
        self.reconnect().await;
    }

    /// Pushes to every shard, and waits. A client that is still disconnected when the next fault
    /// begins gives up sooner than [`BREAK`] ends.
    async fn reconnect(&mut self) {
        let ids = Vec::from_iter(0..ROWS as i64);
        apply(&self.table, &ids, &[1.0; ROWS]).await.unwrap();
        self.rows = self.after(&ids, &[1.0; ROWS]);
    }
}

fn batch(rng: &mut Rng) -> (Vec<i64>, Vec<f32>) {
    let len = rng.random_range(0..8);
    (0..len)
        .map(|_| (rng.random_range(0..ROWS as i64), f32::from(rng.random_range(1..100u8))))
        .unzip()
}

/// Starts within about a round trip, so that it falls before, on or after a reply.
async fn cut(rng: &mut Rng, cluster: &Cluster, host: u8, millis: u64) {
    sleep(ms(rng.random_range(0..30))).await;
    cluster.set_dark(host, true);
    sleep(ms(millis)).await;
    cluster.set_dark(host, false);
}

#[tokio::test(start_paused = true)]
async fn random_operations_and_faults_agree_with_a_model() {
    for seed in 0..8 {
        println!("seed {seed}");
        let (rng, cluster) = (&mut Rng::seed_from_u64(seed), &Cluster::simulated(seed, 0.01));
        let rig = Rig::with(cluster, 3, |_| ServerConfig::new(1)).await;
        let kv = rig.client(0).await;
        let mut models =
            [Model::create(&kv, Rule::Add).await, Model::create(&kv, Rule::Assign).await];
        for _ in 0..200 {
            let (model, host) =
                (&mut models[rng.random_range(0..2)], [1, 2, 3, CLIENT][rng.random_range(0..4)]);
            match rng.random_range(0..20) {
                0..10 => model.push(rng).await,
                10..14 => {
                    let (ids, _) = batch(rng);
                    let want = Vec::from_iter(ids.iter().map(|&id| model.rows[id as usize]));
                    assert_eq!(values(&model.table.pull(&ids).await.unwrap()), want);
                }
                14 => kv.barrier().await.unwrap(),
                15 => {
                    kv.delete(model.table.name()).await.unwrap();
                    *model = Model::create(&kv, model.table.rule().clone()).await;
                }
                16 => cut(rng, cluster, host, 500).await,
                17 | 18 => {
                    cut(rng, cluster, host, BREAK).await;
                    model.push(rng).await;
                    kv.barrier().await.unwrap();
                    assert_eq!(all(&model.table).await, model.rows);
                    model.reconnect().await;
                }
                _ => {
                    kv.flush().await.unwrap();
                    model.push_into_outage(rng, cluster, host).await;
                }
            }
        }
        kv.flush().await.unwrap();
        for model in &models {
            assert_eq!(all(&model.table).await, model.rows);
        }
    }
}
