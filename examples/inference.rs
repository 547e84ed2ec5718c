//! An inference service that runs its callers' requests through the model in batches.

use serde::{Deserialize, Serialize};
use tensorduct::ndarray::{Array2, Axis, Ix1, stack};
use tensorduct::rpc::{Client, Context, Method, Router, gather};
use tensorduct::{ClusterKey, Credentials, Endpoint, Error, ErrorKind, Result, Tensor};
use tokio::sync::{mpsc, oneshot};

const FEATURES: usize = 64;
const MAX_BATCH: usize = 16;

#[derive(Serialize, Deserialize)]
struct Score {
    features: Tensor,
}

#[derive(Serialize, Deserialize)]
struct Scores {
    logits: Tensor,
    batch: usize,
}

impl Method for Score {
    const NAME: &str = "score";
    const IDEMPOTENT: bool = true;
    type Reply = Scores;
    type Error = Error;
}

type Job = (Tensor, oneshot::Sender<Scores>);

async fn score(context: Context<mpsc::Sender<Job>>, Score { features }: Score) -> Result<Scores> {
    // Checked here, so that one bad request cannot spoil a batch.
    if features.view::<f32, Ix1>()?.len() != FEATURES {
        return Err(Error::new(ErrorKind::InvalidInput, format!("send {FEATURES} features")));
    }
    let stopped = || Error::new(ErrorKind::Closed, "the model has stopped");
    let (reply, scores) = oneshot::channel();
    context.state().send((features, reply)).await.map_err(|_| stopped())?;
    scores.await.map_err(|_| stopped())
}

/// Takes whatever has queued up while the last batch ran.
fn run_model(mut queue: mpsc::Receiver<Job>) -> Result<()> {
    let weights =
        Array2::from_shape_fn((FEATURES, 3), |(row, column)| (row % 3 == column) as u8 as f32);
    let mut jobs = Vec::new();
    while queue.blocking_recv_many(&mut jobs, MAX_BATCH) > 0 {
        // A caller that has gone has cancelled its handler, and needs no answer.
        jobs.retain(|(_, reply)| !reply.is_closed());
        let rows =
            jobs.iter().map(|(row, _)| row.view::<f32, Ix1>()).collect::<Result<Vec<_>>>()?;
        let Ok(inputs) = stack(Axis(0), &rows) else { continue };
        let (logits, batch) = (Tensor::try_from(inputs.dot(&weights))?, jobs.len());
        for (index, (_, reply)) in jobs.drain(..).enumerate() {
            let _ = reply.send(Scores { logits: logits.rows(index..index + 1)?, batch });
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
    let (jobs, queue) = mpsc::channel(4 * MAX_BATCH);
    let model = std::thread::spawn(|| run_model(queue));
    let server = Router::new(jobs).method(score).serve(&endpoint, "127.0.0.1:0").await?;

    let client = Client::new(&endpoint, server.local_addr())?;
    let requests = (0..24).map(|n| (&client, Score { features: vec![n as f32; FEATURES].into() }));
    for (n, scores) in gather(requests).await.into_iter().enumerate() {
        let Scores { logits, batch } = scores?;
        println!("request {n}: {:?}, in a batch of {batch}", logits.as_slice::<f32>()?);
    }

    server.shutdown().await?;
    endpoint.shutdown().await;
    model.join().expect("the model does not panic")
}
