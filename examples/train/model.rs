//! Two layers of mean GraphSAGE with ReLU and dropout between them, and their gradients.
//!
//! A layer is one matrix, which multiplies `[a node's row, its neighbours' mean, 1]`.

use ndarray::{Array2, ArrayView2, NdFloat, s};
use tensorduct::graph::{Block, Subgraph};

pub(crate) type Weights<F> = [Array2<F>; 2];

/// A subgraph of two hops that was sampled with `keep_nodes`, and its data.
pub(crate) struct Batch<F> {
    subgraph: Subgraph,
    /// The first layer's input, which no weight affects.
    gathered: Array2<F>,
    labels: Vec<usize>,
}

impl<F: NdFloat> Batch<F> {
    pub(crate) fn new(subgraph: Subgraph, inputs: ArrayView2<F>, labels: Vec<usize>) -> Self {
        let gathered = gather(subgraph.blocks().next().expect("two hops"), inputs);
        Self { subgraph, gathered, labels }
    }

    pub(crate) fn hidden_shape(&self, weights: &Weights<F>) -> (usize, usize) {
        (self.gathered.nrows(), weights[0].ncols())
    }

    pub(crate) fn accuracy(&self, weights: &Weights<F>) -> f64 {
        let scores = gather(self.last_hop(), self.hidden(weights).view()).dot(&weights[1]);
        let rows = scores.outer_iter().zip(&self.labels);
        let right = rows.filter(|(row, label)| {
            row.iter().filter(|&&score| score < row[**label]).count() == row.len() - 1
        });
        right.count() as f64 / self.labels.len() as f64
    }

    /// The mean cross-entropy and its gradients. `dropout` scales each hidden value.
    pub(crate) fn gradients(&self, weights: &Weights<F>, dropout: &Array2<F>) -> (F, Weights<F>) {
        let hidden = self.hidden(weights) * dropout;
        let gathered = gather(self.last_hop(), hidden.view());
        let (mut slopes, mut loss) = (gathered.dot(&weights[1]), F::zero());
        let share = inverse::<F>(self.labels.len());
        for (mut row, &label) in slopes.outer_iter_mut().zip(&self.labels) {
            let top = row.fold(F::neg_infinity(), |top, &score| top.max(score));
            let log_sum = top + row.fold(F::zero(), |sum, &score| sum + (score - top).exp()).ln();
            loss += (log_sum - row[label]) * share;
            row.mapv_inplace(|score| (score - log_sum).exp() * share);
            row[label] -= share;
        }
        let mut inner = scatter(self.last_hop(), slopes.dot(&weights[1].t()).view()) * dropout;
        inner.zip_mut_with(&hidden, |slope, &value| {
            *slope = if value > F::zero() { *slope } else { F::zero() }
        });
        (loss, [self.gathered.t().dot(&inner), gathered.t().dot(&slopes)])
    }

    fn hidden(&self, weights: &Weights<F>) -> Array2<F> {
        self.gathered.dot(&weights[0]).mapv_into(|value| value.max(F::zero()))
    }

    fn last_hop(&self) -> Block<'_> {
        self.subgraph.blocks().next_back().expect("two hops")
    }
}

/// For each destination: its own row, the mean of its neighbours' rows, and 1.
fn gather<F: NdFloat>(block: Block, rows: ArrayView2<F>) -> Array2<F> {
    let width = rows.ncols();
    let mut out = Array2::zeros((block.destinations().len(), 2 * width + 1));
    for (node, neighbors) in block.neighbors().enumerate() {
        out.slice_mut(s![node, ..width]).assign(&rows.row(node));
        let (mut mean, share) =
            (out.slice_mut(s![node, width..2 * width]), inverse(neighbors.len()));
        neighbors.for_each(|neighbor| mean.scaled_add(share, &rows.row(neighbor)));
        out[(node, 2 * width)] = F::one();
    }
    out
}

/// Carries gradients back through `gather`.
fn scatter<F: NdFloat>(block: Block, slopes: ArrayView2<F>) -> Array2<F> {
    let width = slopes.ncols() / 2;
    let mut out = Array2::zeros((block.sources().len(), width));
    for (node, neighbors) in block.neighbors().enumerate() {
        out.row_mut(node).scaled_add(F::one(), &slopes.slice(s![node, ..width]));
        let (mean, share) = (slopes.slice(s![node, width..2 * width]), inverse(neighbors.len()));
        neighbors.for_each(|neighbor| out.row_mut(neighbor).scaled_add(share, &mean));
    }
    out
}

fn inverse<F: NdFloat>(count: usize) -> F {
    F::from(count).expect("a count fits a float").recip()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use tensorduct::graph::{Graph, Sampler};

    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        // Node 5 has no neighbours, node 1 a loop, and the edge 0 to 3 is there twice.
        let graph =
            Graph::from_edges(6, &[0, 0, 0, 2, 1, 4, 3, 0], &[1, 2, 3, 3, 1, 0, 4, 3]).unwrap();
        let subgraph = Sampler::new(&graph, &[Sampler::ALL; 2], 0)
            .keep_nodes(true)
            .sample(&[3, 5, 1, 3])
            .unwrap();
        let rng = &mut StdRng::seed_from_u64(1);
        let mut random =
            |shape| Array2::from_shape_simple_fn(shape, || rng.random_range(-1.0..1.0_f64));
        let inputs = random((subgraph.inputs().len(), 4));
        let batch = Batch::new(subgraph, inputs.view(), vec![0, 2, 1, 0]);
        let weights = [random((9, 5)), random((11, 3))];
        let dropout =
            random(batch.hidden_shape(&weights)).mapv(|draw| if draw < -0.5 { 0.0 } else { 2.0 });

        for (layer, gradient) in batch.gradients(&weights, &dropout).1.iter().enumerate() {
            assert!(gradient.iter().any(|slope| slope.abs() > 0.01));
            for (at, slope) in gradient.indexed_iter() {
                let loss = |step| {
                    let mut moved = weights.clone();
                    moved[layer][at] += step;
                    batch.gradients(&moved, &dropout).0
                };
                let numeric = (loss(1e-6) - loss(-1e-6)) / 2e-6;
                assert!(
                    (numeric - slope).abs() < 1e-7,
                    "layer {layer} at {at:?}: {slope}, not {numeric}"
                );
            }
        }
    }
}
