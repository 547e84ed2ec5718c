//! A trainer. Trainers push without waiting for each other, and meet after each epoch.

use ndarray::{Array2, Ix2};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::{
    Encoding, Endpoint, Tensor,
    graph::{Event, Receiver, Subgraph},
    kv::{Client, Table},
};

use crate::{
    Args, Result,
    model::{Batch, Weights},
    roles::{FEATURES, WEIGHTS},
};

const DROPOUT: f64 = 0.5;
const WEIGHT_DECAY: f32 = 5e-4;

struct Tables {
    features: Table,
    weights: [Table; 2],
}

pub(crate) async fn run(endpoint: &Endpoint, args: &Args) -> Result {
    let mut receiver = Receiver::listen(endpoint, &args.listen, args.workers).await?;
    println!("listening on {}", receiver.local_addr());
    let kv = Client::connect(endpoint, args.rank, &args.kv).await?;

    let mut subgraphs = Vec::new();
    while let Some(subgraph) = next(&mut receiver).await? {
        subgraphs.push(subgraph);
    }
    let tables = Tables::open(&kv, args.encoding).await?;
    let mut held_out = Vec::new();
    for subgraph in subgraphs {
        held_out.push(tables.batch(subgraph).await?);
    }

    let mut rng = StdRng::seed_from_u64(args.seed.rotate_left(32) ^ u64::from(args.rank));
    let mut best = (-1.0, 0, tables.weights().await?);
    for epoch in 1..=args.epochs {
        let mut losses = Vec::new();
        while let Some(subgraph) = next(&mut receiver).await? {
            losses.push(tables.step(subgraph, &mut rng).await?);
        }
        kv.barrier().await?;
        if let Some(validation) = held_out.first() {
            let weights = tables.weights().await?;
            let (accuracy, loss) =
                (validation.accuracy(&weights), losses.iter().sum::<f32>() / losses.len() as f32);
            println!("epoch {epoch:3}  loss {loss:.3}  validation accuracy {accuracy:.3}");
            if accuracy > best.0 {
                best = (accuracy, epoch, weights);
            }
        }
    }
    // The samplers close once this has taken all that they sent.
    while receiver.recv().await?.is_some() {}
    kv.close().await?;
    if let [validation, test] = &held_out[..] {
        let (_, epoch, weights) = best;
        let (validation, test) = (validation.accuracy(&weights), test.accuracy(&weights));
        println!(
            "{}",
            serde_json::json!({"best_epoch": epoch, "validation_accuracy": validation, "test_accuracy": test})
        );
    }
    Ok(())
}

/// The next subgraph of this epoch.
async fn next(receiver: &mut Receiver) -> Result<Option<Subgraph>> {
    match receiver.recv().await? {
        Some(Event::Subgraph { subgraph, .. }) => Ok(Some(subgraph)),
        Some(_) => Ok(None),
        None => Err("the samplers ended early; give every role the same --epochs".into()),
    }
}

impl Tables {
    async fn open(kv: &Client, pushes: Encoding) -> Result<Self> {
        let (features, first, second) =
            tokio::try_join!(kv.table(FEATURES), kv.table(WEIGHTS[0]), kv.table(WEIGHTS[1]))?;
        Ok(Self {
            features,
            weights: [first.with_push_encoding(pushes)?, second.with_push_encoding(pushes)?],
        })
    }

    async fn batch(&self, subgraph: Subgraph) -> Result<Batch<f32>> {
        let inputs = self.features.pull(subgraph.inputs()).await?;
        let labels = subgraph
            .feature("label")?
            .as_slice::<i64>()?
            .iter()
            .map(|&label| label as usize)
            .collect();
        Ok(Batch::new(subgraph, inputs.view::<f32, Ix2>()?, labels))
    }

    async fn weights(&self) -> Result<Weights<f32>> {
        let (first, second) =
            tokio::try_join!(self.weights[0].pull_all(), self.weights[1].pull_all())?;
        Ok([first.to_array()?, second.to_array()?])
    }

    /// Pushes one batch's gradients, and returns its loss. The servers apply Adam.
    async fn step(&self, subgraph: Subgraph, rng: &mut StdRng) -> Result<f32> {
        let batch = self.batch(subgraph).await?;
        let weights = self.weights().await?;
        let keep = || if rng.random_bool(DROPOUT) { 0.0 } else { 1.0 / (1.0 - DROPOUT) as f32 };
        let dropout = Array2::from_shape_simple_fn(batch.hidden_shape(&weights), keep);
        let (loss, gradients) = batch.gradients(&weights, &dropout);
        for ((table, mut gradient), weights) in self.weights.iter().zip(gradients).zip(weights) {
            gradient.scaled_add(WEIGHT_DECAY, &weights);
            let rows: Vec<_> = (0..gradient.nrows() as i64).collect();
            // The barrier reports a push that failed.
            table.push(&rows, &Tensor::try_from(gradient)?).await?;
        }
        Ok(loss)
    }
}
