//! What a table is: its shape, first values, rule and placement.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result, Tensor, TensorSpec};

/// A table to create. By default it holds zeros, adds what is pushed, and is split evenly.
///
/// ```
/// use tensorduct::DType;
/// use tensorduct::kv::{Init, Rule, TableSpec};
///
/// let spec = TableSpec::new("embed", DType::F32, &[1_000_000, 128])
///     .init(Init::Normal { mean: 0.0, std: 0.01, seed: 7 })
///     .rule(Rule::adagrad(0.1));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct TableSpec {
    pub(super) definition: Definition,
    pub(super) init: Init,
    pub(super) placement: Placement,
}

/// What all shards of a table agree on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) rule: Rule,
    pub(crate) shared: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) refuse_non_finite: bool,
}

/// A table's first values. Seeded ones are the same for any number of shards.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// One value everywhere.
    Constant(f64),
    /// Uniform between two values. Integers are rounded down.
    Uniform {
        /// The least value.
        low: f64,
        /// The bound above.
        high: f64,
        /// Decides the values.
        seed: u64,
    },
    /// Normally distributed. Integers are rounded down.
    Normal {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
        /// Decides the values.
        seed: u64,
    },
    /// The contents of a tensor of the table's dtype and shape.
    Tensor(Tensor),
}

/// What a push does to the rows that it names.
///
/// The optimizers take gradients and need a floating dtype. They sum the gradients of repeated
/// ids, and then step each row once, as PyTorch would with an optimizer for each row.
///
/// In a table of `f16` or `bf16`, the optimizers and `Add` round up or down in proportion, so that
/// many small updates add up. The same pushes always give the same values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rule {
    /// Adds. Repeated ids accumulate, and integers wrap.
    Add,
    /// Replaces. Of repeated ids, the last wins.
    Assign,
    /// Plain gradient descent.
    Sgd {
        /// The learning rate.
        rate: f64,
    },
    /// Adagrad, which keeps one more value for each element.
    Adagrad {
        /// The learning rate.
        rate: f64,
        /// Added to the denominator.
        epsilon: f64,
    },
    /// Adam, which keeps two more values for each element and a step count for each row.
    Adam {
        /// The learning rate.
        rate: f64,
        /// The decay of the gradient's mean.
        beta1: f64,
        /// The decay of the mean of its square.
        beta2: f64,
        /// Added to the denominator.
        epsilon: f64,
    },
    /// The function of this name from [`ServerConfig::function`](super::ServerConfig::function).
    Function(String),
}

/// Which servers hold a table's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Ranges of equal size, to within a row, in the servers' order.
    Even,
    /// Ranges with these numbers of rows, one for each server.
    Split(Vec<usize>),
    /// All on the server with this id.
    Server(u32),
}

impl TableSpec {
    /// A table called `name`, whose rows are the first dimension of `shape`.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        let definition = Definition {
            name: name.into(),
            dtype,
            shape: shape.to_vec(),
            rule: Rule::Add,
            shared: false,
            refuse_non_finite: false,
        };
        Self { definition, init: Init::Zeros, placement: Placement::Even }
    }

    /// A table that starts as `tensor`.
    pub fn from_tensor(name: impl Into<String>, tensor: Tensor) -> Self {
        Self::new(name, tensor.dtype(), tensor.shape()).init(Init::Tensor(tensor))
    }

    /// Sets the first values.
    pub fn init(mut self, init: Init) -> Self {
        self.init = init;
        self
    }

    /// Sets what a push does.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.definition.rule = rule;
        self
    }

    /// Sets where the rows live.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.placement = placement;
        self
    }

    /// Keeps the rows in shared memory, for [`Table::attach`](super::Table::attach).
    pub fn shared(mut self, shared: bool) -> Self {
        self.definition.shared = shared;
        self
    }

    /// Makes a server refuse its part of a push that holds a NaN or an infinity, with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput). By default such a push is applied, and if
    /// the rule is an optimizer it is logged and [counted](super::Table::non_finite_pushes).
    pub fn refuse_non_finite(mut self, refuse: bool) -> Self {
        self.definition.refuse_non_finite = refuse;
        self
    }

    /// Each server's rows and their first values.
    pub(super) fn shards(&self, servers: usize) -> Result<Vec<(Range<usize>, Init)>> {
        let spec = self.definition.check()?;
        self.init.check(&spec)?;
        let ranges = self.placement.ranges(spec.shape()[0], servers)?;
        let shard = |rows: Range<usize>| match &self.init {
            Init::Tensor(whole) => Ok((rows.clone(), Init::Tensor(whole.rows(rows)?))),
            init => Ok((rows, init.clone())),
        };
        ranges.into_iter().map(shard).collect()
    }
}

impl Definition {
    /// The rules for clients and servers alike. Returns the whole table's spec.
    pub(super) fn check(&self) -> Result<TensorSpec> {
        let Self { name, dtype, shape, rule, .. } = self;
        if !(1..=255).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "a table's name has {} bytes, not 1 to 255",
                name.len()
            )));
        }
        let bad = |why: String| Err(Error::invalid(format!("table {name:?}: {why}")));
        if matches!(dtype, DType::Bool | DType::F8E4M3 | DType::F8E5M2) || dtype.is_only_carried() {
            return bad(format!("{dtype} is not a numeric dtype"));
        }
        if shape.is_empty() || shape[1..].contains(&0) {
            return bad(format!("the shape {shape:?} must have rows, each of one element or more"));
        }
        let (rate, betas, epsilon) = match *rule {
            Rule::Add | Rule::Assign | Rule::Function(_) => return TensorSpec::new(*dtype, shape),
            Rule::Sgd { rate } => (rate, [0.0; 2], 1.0),
            Rule::Adagrad { rate, epsilon } => (rate, [0.0; 2], epsilon),
            Rule::Adam { rate, beta1, beta2, epsilon } => (rate, [beta1, beta2], epsilon),
        };
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
            return bad(format!("an optimizer needs a floating dtype, not {dtype}"));
        }
        let betas_decay = betas.iter().all(|beta| (0.0..1.0).contains(beta));
        if !(rate.is_finite() && rate >= 0.0 && betas_decay && epsilon.is_finite() && epsilon > 0.0)
        {
            return bad(format!(
                "{rule:?} needs a rate of 0 or more, betas in [0, 1) and an epsilon above 0"
            ));
        }
        TensorSpec::new(*dtype, shape)
    }

    /// Checks that `shards`, in order, hold each of the table's rows once.
    pub(super) fn check_tiling<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a Range<usize>>,
    ) -> Result<()> {
        let total = self.shape[0];
        let mut next = 0;
        for rows in shards.into_iter().cloned().chain(std::iter::once(total..total)) {
            if rows.start != next || rows.end < rows.start {
                let row = next.min(rows.start);
                return Err(Error::invalid(format!(
                    "the shards of table {:?} do not hold row {row} exactly once",
                    self.name
                )));
            }
            next = rows.end;
        }
        Ok(())
    }
}

impl Init {
    /// `spec` is that of the rows to be filled.
    pub(super) fn check(&self, spec: &TensorSpec) -> Result<()> {
        let good = match *self {
            Self::Zeros => true,
            Self::Constant(value) => super::number::holds(spec.dtype(), value),
            Self::Uniform { low, high, .. } => low <= high && (high - low).is_finite(),
            Self::Normal { mean, std, .. } => mean.is_finite() && std.is_finite() && std >= 0.0,
            Self::Tensor(ref tensor) => tensor.spec() == spec,
        };
        if good {
            Ok(())
        } else {
            Err(Error::invalid(format!("{self:?} cannot fill a table of {spec}")))
        }
    }
}

impl Rule {
    /// Gradient descent at `rate`.
    pub fn sgd(rate: f64) -> Self {
        Self::Sgd { rate }
    }

    /// Adagrad at `rate`, with PyTorch's default epsilon of 1e-10.
    pub fn adagrad(rate: f64) -> Self {
        Self::Adagrad { rate, epsilon: 1e-10 }
    }

    /// Adam at `rate`, with PyTorch's defaults: betas of 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn adam(rate: f64) -> Self {
        Self::Adam { rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8 }
    }

    pub(super) fn is_optimizer(&self) -> bool {
        matches!(self, Self::Sgd { .. } | Self::Adagrad { .. } | Self::Adam { .. })
    }
}

impl Placement {
    pub(super) fn ranges(&self, rows: usize, servers: usize) -> Result<Vec<Range<usize>>> {
        let counts: Vec<usize> = match self {
            Self::Even => {
                (0..servers).map(|id| rows / servers + usize::from(id < rows % servers)).collect()
            }
            Self::Split(counts) => counts.clone(),
            Self::Server(holder) => {
                (0..servers).map(|id| if id == *holder as usize { rows } else { 0 }).collect()
            }
        };
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        if counts.len() != servers || total != Some(rows) {
            return Err(Error::invalid(format!(
                "{self:?} does not place {rows} rows on {servers} servers"
            )));
        }
        Ok(counts
            .into_iter()
            .scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end))
            .collect())
    }
}
