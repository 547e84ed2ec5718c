//! What a push does to a table, and how an optimizer's settings may change.

use std::mem::discriminant;

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result};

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
    /// Adagrad that keeps one more value for each row: the sum of its mean squared gradients.
    RowAdagrad {
        /// The learning rate.
        rate: f64,
        /// Added to the denominator.
        epsilon: f64,
    },
}

/// How an optimizer shrinks a row at each step. Only the rows that a push names take a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightDecay {
    /// It does not.
    #[default]
    None,
    /// This multiple of the row is added to its gradient, as by PyTorch's SGD, Adagrad and Adam.
    L2(f64),
    /// The row loses this multiple of itself times the learning rate, as by PyTorch's AdamW.
    Decoupled(f64),
}

/// What a table's pushes do at present.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OptimizerSettings {
    /// The table's rule, with its present numbers.
    pub rule: Rule,
    /// Its weight decay.
    pub weight_decay: WeightDecay,
}

/// A change to one of an optimizer's settings.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Setting {
    Rate(f64),
    Rule(Rule),
    WeightDecay(WeightDecay),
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

    /// Row-wise Adagrad at `rate`, with an epsilon of 1e-10.
    pub fn row_adagrad(rate: f64) -> Self {
        Self::RowAdagrad { rate, epsilon: 1e-10 }
    }

    /// Adam at `rate`, with PyTorch's defaults: betas of 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn adam(rate: f64) -> Self {
        Self::Adam { rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8 }
    }

    pub(super) fn is_optimizer(&self) -> bool {
        !matches!(self, Self::Add | Self::Assign | Self::Function(_))
    }
}

impl OptimizerSettings {
    /// Checks that a table of `dtype` can have them.
    pub(super) fn check(&self, dtype: DType) -> Result<()> {
        let Self { rule, weight_decay } = self;
        let (rate, betas, epsilon) = match *rule {
            Rule::Sgd { rate } => (rate, [0.0; 2], 1.0),
            Rule::Adagrad { rate, epsilon } | Rule::RowAdagrad { rate, epsilon } => {
                (rate, [0.0; 2], epsilon)
            }
            Rule::Adam { rate, beta1, beta2, epsilon } => (rate, [beta1, beta2], epsilon),
            _ if *weight_decay == WeightDecay::None => return Ok(()),
            _ => {
                let text = format!("weight decay needs an optimizer, and the rule is {rule:?}");
                return Err(Error::invalid(text));
            }
        };
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
            let text = format!("an optimizer needs a floating dtype, not {dtype}");
            return Err(Error::invalid(text));
        }
        let betas_decay = betas.iter().all(|beta| (0.0..1.0).contains(beta));
        if !(rate.is_finite() && rate >= 0.0 && betas_decay && epsilon.is_finite() && epsilon > 0.0)
        {
            return Err(Error::invalid(format!(
                "{rule:?} needs a rate of 0 or more, betas in [0, 1) and an epsilon above 0"
            )));
        }
        match *weight_decay {
            WeightDecay::L2(factor) | WeightDecay::Decoupled(factor)
                if !(factor.is_finite() && factor >= 0.0) =>
            {
                Err(Error::invalid(format!("weight decay must be 0 or more, not {factor}")))
            }
            _ => Ok(()),
        }
    }

    /// Checks that `next` may take their place, which needs an optimizer of the same kind.
    pub(super) fn check_next(&self, next: &Self, dtype: DType) -> Result<()> {
        let (old, new) = (&self.rule, &next.rule);
        if !old.is_optimizer() {
            return Err(Error::invalid(format!("its rule is {old:?}, which has no settings")));
        }
        if discriminant(old) != discriminant(new) {
            return Err(Error::invalid(format!(
                "its rule is {old:?}, whose numbers may change but which cannot become {new:?}"
            )));
        }
        next.check(dtype)
    }

    /// These settings after one change.
    pub(super) fn with(&self, setting: Setting, dtype: DType) -> Result<Self> {
        let mut next = self.clone();
        match (setting, &mut next.rule) {
            (
                Setting::Rate(new),
                Rule::Sgd { rate }
                | Rule::Adagrad { rate, .. }
                | Rule::RowAdagrad { rate, .. }
                | Rule::Adam { rate, .. },
            ) => *rate = new,
            (Setting::Rate(_), _) => {}
            (Setting::Rule(new), rule) => *rule = new,
            (Setting::WeightDecay(new), _) => next.weight_decay = new,
        }
        self.check_next(&next, dtype).map(|()| next)
    }
}
