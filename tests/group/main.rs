//! Groups, on the simulated network and between processes.
#![cfg(all(feature = "group", feature = "sim"))]

#[path = "../common/mod.rs"]
pub mod common;
#[cfg(all(feature = "cli", unix))]
#[path = "../process/mod.rs"]
pub mod process;

#[cfg(all(feature = "cli", unix))]
mod commands;
mod elastic;
mod encodings;
mod fixed;
mod joining;
mod links;
mod messages;
mod metrics;
mod mistakes;
mod newcomers;
mod operations;

use std::net::SocketAddr;

use common::{Cluster, fails, ms};
use futures::future::join_all;
use tensorduct::{
    DType, Element, Encoding, ErrorKind, Result, Tensor, TensorMut,
    group::{Feedback, Group, GroupConfig, Outcome, ReduceOp},
    sim::Link,
};
use tokio::time::{Instant, sleep, timeout};

/// Enough `f32` elements that three or more members divide them into shares.
const LARGE: usize = 150_001;

fn cluster() -> Cluster {
    Cluster::simulated(1, 0.0)
}

/// The host of the founder with `rank`.
fn host(rank: u32) -> u8 {
    rank as u8 + 1
}

fn address(cluster: &Cluster, rank: u32) -> SocketAddr {
    (cluster.ip(host(rank)), 1).into()
}

/// Joins from the host of `rank`, through those of the ranks in `meet`.
async fn join(cluster: &Cluster, rank: u32, meet: &[u32], config: GroupConfig) -> Result<Group> {
    let meet = meet.iter().map(|&rank| address(cluster, rank));
    Group::join(&cluster.endpoint(host(rank)), address(cluster, rank), meet, config).await
}

async fn found(cluster: &Cluster, size: u32, config: GroupConfig) -> Vec<Group> {
    let joins = (0..size).map(|rank| join(cluster, rank, &[0], config.clone().rank(rank)));
    join_all(joins).await.into_iter().map(Result::unwrap).collect()
}

async fn fixed(cluster: &Cluster, size: u32) -> Vec<Group> {
    found(cluster, size, GroupConfig::new(size)).await
}

async fn elastic(cluster: &Cluster, size: u32) -> Vec<Group> {
    found(cluster, size, GroupConfig::new(size).elastic(true)).await
}

/// Runs `program` on each member at once, with its rank.
async fn on_all<'a, T>(
    groups: impl IntoIterator<Item = &'a Group>,
    program: impl AsyncFn(&Group, u32) -> T,
) -> Vec<T> {
    join_all(groups.into_iter().map(|group| program(group, group.rank().unwrap()))).await
}

fn tensor<T: Element>(values: impl IntoIterator<Item = T>) -> TensorMut {
    let values = Vec::from_iter(values);
    TensorMut::from_vec(&[values.len()], values).unwrap()
}

fn values<T: Element>(tensor: &mut TensorMut) -> Vec<T> {
    tensor.as_mut_slice().unwrap().to_vec()
}

fn received<T: Element>(outcome: Result<Outcome>) -> Vec<Vec<T>> {
    outcome.unwrap().tensors().iter().map(|tensor| tensor.as_slice().unwrap().to_vec()).collect()
}

/// An input of `rank`, whose sums depend on the order of their terms.
fn input(rank: u32, len: usize) -> Vec<f32> {
    (0..len)
        .map(|index| ((index % 1013) as f32 + 0.1).powi(rank as i32 % 3 - 1) + rank as f32)
        .collect()
}

/// The sum of the inputs of `ranks`, in that order.
fn sum(ranks: &[u32], len: usize) -> Vec<f32> {
    let add = |sum: Vec<f32>, input: Vec<f32>| sum.iter().zip(input).map(|(a, b)| a + b).collect();
    ranks.iter().map(|&rank| input(rank, len)).reduce(add).unwrap()
}

/// Sums the members' inputs, checks the result bit for bit, and returns the contributors.
async fn checked_sum(group: &Group, len: usize) -> Result<Vec<u32>> {
    let mut total = tensor(input(group.rank().unwrap(), len));
    let outcome = group.all_reduce(&mut total, ReduceOp::Sum).await?;
    assert!(values::<f32>(&mut total) == sum(outcome.contributors(), len), "the sum is wrong");
    Ok(outcome.contributors().to_vec())
}

/// Asserts that `groups` can sum, and have just the members in `ranks`.
async fn goes_on<'a>(groups: impl IntoIterator<Item = &'a Group>, ranks: &[u32]) {
    let sums = on_all(groups, async |group, _| (checked_sum(group, LARGE).await, group.ranks()));
    for (contributors, known) in sums.await {
        assert_eq!((&contributors.unwrap()[..], &known[..]), (ranks, ranks));
    }
}

fn kill(cluster: &Cluster, rank: u32) {
    cluster.network().kill(cluster.ip(host(rank)));
}

/// Drops, or stops dropping, the packets from the host of one rank to that of another.
fn set_cut(cluster: &Cluster, from: u32, to: u32, cut: bool) {
    cluster.network().set_cut(cluster.ip(host(from)), cluster.ip(host(to)), cut);
}
