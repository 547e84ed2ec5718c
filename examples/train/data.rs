//! The data set: read from a directory, or generated.

use std::{collections::BTreeMap, path::Path};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::{DType, Tensor, graph::Graph, safetensors};

use crate::Result;

pub(crate) const MASKS: [&str; 3] = ["train_mask", "val_mask", "test_mask"];

pub(crate) struct Data {
    pub(crate) graph: Graph,
    /// `f32`, with a row for each node.
    pub(crate) features: Tensor,
    /// `i64`. Those outside the masks may be anything.
    pub(crate) labels: Tensor,
    /// In the order of `MASKS`.
    pub(crate) masks: [Tensor; 3],
}

impl Data {
    pub(crate) fn load(directory: &Path) -> Result<Self> {
        let path = directory.join("nodes.safetensors");
        let tensors = BTreeMap::from_iter(safetensors::load(&path)?.0);
        let take = |name: &str, dtype, dimensions| match tensors.get(name) {
            Some(tensor) if tensor.dtype() == dtype && tensor.shape().len() == dimensions => {
                Ok(tensor.clone())
            }
            _ => Err(format!(
                "{path:?} needs {name:?}, a {dimensions}-dimensional tensor of {dtype}"
            )),
        };
        let (features, labels) = (take("feat", DType::F32, 2)?, take("label", DType::I64, 1)?);
        let [train, validation, test] = MASKS.map(|name| take(name, DType::Bool, 1));
        let graph = Graph::load(directory.join("edges.csv"), Some(features.shape()[0]))?;
        Ok(Self { graph, features, labels, masks: [train?, validation?, test?] })
    }

    /// Communities whose nodes have weak features of their own, so that neighbours matter.
    pub(crate) fn generate(seed: u64) -> Result<Self> {
        let (nodes, classes, width) = (3000, 6, 48);
        let rng = &mut StdRng::seed_from_u64(seed);
        let destinations: Vec<i64> = (0..nodes * 8).map(|edge| edge / 8).collect();
        let neighbor = |node: &i64| {
            let class =
                if rng.random_bool(0.7) { node % classes } else { rng.random_range(0..classes) };
            rng.random_range(0..nodes / classes) * classes + class
        };
        let sources: Vec<_> = destinations.iter().map(neighbor).collect();
        let value = |at| {
            rng.random_range(-1.0..1.0)
                + if at / width % classes == at % classes { 0.25_f32 } else { 0.0 }
        };
        let features = Tensor::from_vec(
            &[nodes as usize, width as usize],
            (0..nodes * width).map(value).collect(),
        )?;
        let mask = |ids: std::ops::Range<i64>| {
            let bytes = (0..nodes).map(|node| u8::from(ids.contains(&node))).collect();
            Tensor::from_bytes(DType::Bool, &[nodes as usize], bytes)
        };
        Ok(Self {
            graph: Graph::from_edges(nodes as usize, &sources, &destinations)?,
            features,
            labels: Vec::from_iter((0..nodes).map(|node| node % classes)).into(),
            masks: [mask(0..600)?, mask(600..1200)?, mask(1200..nodes)?],
        })
    }

    /// One more than the largest label within the masks, each of which must have labelled nodes.
    pub(crate) fn classes(&self) -> Result<usize> {
        let (labels, mut classes) = (self.labels.as_slice::<i64>()?, 0);
        for (name, mask) in MASKS.iter().zip(&self.masks) {
            for node in members(mask)? {
                let label =
                    labels.get(node as usize).and_then(|&label| usize::try_from(label).ok());
                classes = classes.max(
                    1 + label
                        .ok_or_else(|| format!("node {node} is in {name}, but has no label"))?,
                );
            }
            if members(mask)?.is_empty() {
                return Err(format!("{name} holds no node").into());
            }
        }
        Ok(classes)
    }
}

/// The nodes in a mask.
pub(crate) fn members(mask: &Tensor) -> Result<Vec<i64>> {
    Ok((0..).zip(mask.as_bytes()?).filter(|(_, set)| **set != 0).map(|(node, _)| node).collect())
}
