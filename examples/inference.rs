//! An inference service as it runs in production, and its client.
//!
//! It batches its callers' requests, checks their bearer token, says when it is ready, and moves its
//! clients away before it stops. Its key file is followed, so the key can be rotated while it runs.
//!
//! ```sh
//! export TENSORDUCT_KEY_FILE=cluster.key SCORER_TOKEN=any-secret
//! cargo run --example inference --features prometheus -- serve 0.0.0.0:30050 --metrics 0.0.0.0:9090
//! cargo run --example inference -- call a.example:30050 b.example:30050
//! ```
//!
//! With no arguments it runs three replicas and a client in one process, and stops one replica.

use std::{path::PathBuf, sync::Arc};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use clap::Parser;
use serde::{Deserialize, Serialize};
use tensorduct::ndarray::{Array2, Axis, Ix1, stack};
use tensorduct::rpc::{Client, Context, Method, Replicas, Request, Router, Server, gather};
use tensorduct::{ClusterKey, Credentials, Endpoint, Error, ErrorKind, Health, Result, Tensor};
use tokio::sync::{mpsc, oneshot};
use tower::filter::FilterLayer;

const FEATURES: usize = 64;
const MAX_BATCH: usize = 16;

#[derive(Parser)]
enum Command {
    /// Run one replica
    Serve {
        address: String,
        /// Where to serve metrics for Prometheus
        #[cfg(feature = "prometheus")]
        #[arg(long)]
        metrics: Option<String>,
    },
    /// Call the replicas at these addresses or names
    Call {
        #[arg(required = true)]
        replicas: Vec<String>,
    },
}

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
    // So a call moves to another replica if its own dies or freezes.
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

/// Takes whatever has queued up while the last batch ran. It has a thread of its own, since a
/// replica that blocks its runtime looks frozen.
fn run_model(loaded: oneshot::Sender<()>, mut queue: mpsc::Receiver<Job>) -> Result<()> {
    let weights =
        Array2::from_shape_fn((FEATURES, 3), |(row, column)| (row % 3 == column) as u8 as f32);
    let _ = loaded.send(());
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

/// Returns once the model is loaded. Until then, probes and clients hear that it is not ready.
async fn start(endpoint: &Endpoint, address: &str, token: &str) -> Result<Server> {
    let expected: Arc<str> = format!("Bearer {token}").into();
    let check_token = move |request: Request| {
        let given = request.headers().get("authorization").unwrap_or_default();
        match verify_slices_are_equal(given.as_bytes(), expected.as_bytes()) {
            Ok(()) => Ok(request),
            Err(_) => Err(Error::new(ErrorKind::PermissionDenied, "the bearer token is wrong")),
        }
    };
    let (jobs, queue) = mpsc::channel(4 * MAX_BATCH);
    let server = Router::new(jobs)
        .method(score)
        .layer(FilterLayer::new(check_token))
        // Past this, calls are refused at once and go to another replica.
        .max_calls(16 * MAX_BATCH)
        .health(Health::NotReady)
        .serve(endpoint, address)
        .await?;

    let (loaded, loading) = oneshot::channel();
    std::thread::spawn(|| run_model(loaded, queue).expect("the model takes any checked request"));
    loading.await.map_err(|_| Error::new(ErrorKind::Io, "the model did not load"))?;
    server.set_health(Health::Ready);
    Ok(server)
}

async fn call(replicas: &Replicas, token: &str) -> Result<()> {
    let client =
        Client::for_replicas(replicas).with_header("authorization", &format!("Bearer {token}"))?;
    let requests = (0..24).map(|n| (&client, Score { features: vec![n as f32; FEATURES].into() }));
    for (n, scores) in gather(requests).await.into_iter().enumerate() {
        let Scores { logits, batch } = scores?;
        println!("request {n}: {:?}, in a batch of {batch}", logits.as_slice::<f32>()?);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    if std::env::args_os().len() == 1 {
        return demonstrate().await;
    }
    let command = Command::parse();
    let key_file = PathBuf::from(variable("TENSORDUCT_KEY_FILE")?);
    let endpoint = Endpoint::new(Credentials::from_key_file(key_file)?)?;
    let token = variable("SCORER_TOKEN")?;
    let result = match command {
        Command::Serve {
            address,
            #[cfg(feature = "prometheus")]
            metrics,
        } => {
            #[cfg(feature = "prometheus")]
            metrics.map(tensorduct::serve_metrics).transpose()?;
            let told_to_stop = told_to_stop()?;
            let server = start(&endpoint, &address, &token).await?;
            println!("listening on {}", server.local_addr());
            told_to_stop.await;
            // Clients move to other replicas, and the calls in flight finish.
            server.shutdown().await
        }
        Command::Call { replicas } => call(&Replicas::new(&endpoint, replicas)?, &token).await,
    };
    endpoint.shutdown().await;
    result
}

fn variable(name: &str) -> Result<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("set the variable {name}")))
}

/// Resolves on Ctrl-C, or on the SIGTERM with which Kubernetes stops a pod.
fn told_to_stop() -> Result<impl Future<Output = ()>> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}

async fn demonstrate() -> Result<()> {
    let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
    let mut servers = Vec::new();
    for _ in 0..3 {
        servers.push(start(&endpoint, "127.0.0.1:0", "secret").await?);
    }
    let replicas = Replicas::new(&endpoint, servers.iter().map(Server::local_addr))?;
    let (called, stopped) = tokio::join!(call(&replicas, "secret"), servers.remove(0).shutdown());
    endpoint.shutdown().await;
    called.and(stopped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_caller_with_the_token_is_served() {
        demonstrate().await.unwrap();
        let endpoint =
            Endpoint::new(Credentials::from_key(ClusterKey::generate().unwrap())).unwrap();
        let server = start(&endpoint, "127.0.0.1:0", "secret").await.unwrap();
        let replicas = Replicas::new(&endpoint, [server.local_addr()]).unwrap();
        assert_eq!(call(&replicas, "guess").await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}
