//! What describes a table. Python gives each choice as a kind and its numbers.

use pyo3::prelude::*;
use tensorduct::kv::{self, Expiry, Init, Placement, Rule, WeightDecay};

use crate::{
    arguments::Seconds,
    error::invalid,
    tensor::{PythonDType, input},
};

#[pyclass(frozen)]
pub struct TableSpec(pub kv::TableSpec);

/// A rule's kind, its numbers, and the name of its function.
pub type RuleFields = (String, Vec<f64>, String);

/// The factor of a weight decay, and whether it is decoupled.
pub type DecayFields = (f64, bool);

#[derive(FromPyObject)]
enum PlacementField {
    Server(u32),
    Split(Vec<usize>),
}

#[pymethods]
impl TableSpec {
    /// `init` is a kind, its numbers and a seed. A keyed table's `shape` is that of a row.
    #[staticmethod]
    fn of_shape(
        name: String,
        dtype: PythonDType,
        shape: Vec<usize>,
        init: (String, Vec<f64>, u64),
        keyed: bool,
    ) -> PyResult<Self> {
        let (kind, numbers, seed) = init;
        let init = match (kind.as_str(), &numbers[..]) {
            ("zeros", []) => Init::Zeros,
            ("constant", &[value]) => Init::Constant(value),
            ("uniform", &[low, high]) => Init::Uniform { low, high, seed },
            ("normal", &[mean, std]) => Init::Normal { mean, std, seed },
            _ => return Err(invalid(format!("{kind:?} is no way to fill a table")).into()),
        };
        let new = if keyed { kv::TableSpec::keyed } else { kv::TableSpec::new };
        Ok(Self(new(name, dtype.0, &shape).init(init)))
    }

    #[staticmethod]
    fn of_values(name: String, values: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(kv::TableSpec::from_tensor(name, input(values, &"values")?)))
    }

    fn with_options(
        &self,
        rule: RuleFields,
        decay: DecayFields,
        placement: Option<PlacementField>,
        shared: bool,
        refuse_non_finite: bool,
    ) -> PyResult<Self> {
        let placement = match placement {
            None => Placement::Even,
            Some(PlacementField::Server(id)) => Placement::Server(id),
            Some(PlacementField::Split(rows)) => Placement::Split(rows),
        };
        let spec = self.0.clone().rule(rule_of(rule)?).weight_decay(decay_of(decay));
        Ok(Self(spec.placement(placement).shared(shared).refuse_non_finite(refuse_non_finite)))
    }

    fn with_limits(
        &self,
        max_rows_per_server: Option<u64>,
        seconds: Option<Seconds>,
        steps: Option<u64>,
    ) -> Self {
        let mut spec = self.0.clone();
        if let Some(rows) = max_rows_per_server {
            spec = spec.max_rows_per_server(rows);
        }
        match seconds.map(|Seconds(time)| Expiry::Time(time)).or(steps.map(Expiry::Steps)) {
            Some(expiry) => Self(spec.expiry(expiry)),
            None => Self(spec),
        }
    }
}

pub fn rule_of(rule: RuleFields) -> PyResult<Rule> {
    let (kind, numbers, function) = rule;
    Ok(match (kind.as_str(), &numbers[..]) {
        ("add", []) => Rule::Add,
        ("assign", []) => Rule::Assign,
        ("function", []) => Rule::Function(function),
        ("sgd", &[rate]) => Rule::Sgd { rate },
        ("adagrad", &[rate, epsilon]) => Rule::Adagrad { rate, epsilon },
        ("rowadagrad", &[rate, epsilon]) => Rule::RowAdagrad { rate, epsilon },
        ("adam", &[rate, beta1, beta2, epsilon]) => Rule::Adam { rate, beta1, beta2, epsilon },
        _ => {
            let choices = r#"use "add", "assign", Sgd, Adagrad, RowAdagrad, Adam or Function"#;
            return Err(invalid(format!("{kind:?} is not a rule; {choices}")).into());
        }
    })
}

pub fn decay_of((factor, is_decoupled): DecayFields) -> WeightDecay {
    match is_decoupled {
        true => WeightDecay::Decoupled(factor),
        false if factor == 0.0 => WeightDecay::None,
        false => WeightDecay::L2(factor),
    }
}

pub fn decay_fields(decay: WeightDecay) -> DecayFields {
    match decay {
        WeightDecay::L2(factor) => (factor, false),
        WeightDecay::Decoupled(factor) => (factor, true),
        _ => (0.0, false),
    }
}

pub fn rule_fields(rule: &Rule) -> RuleFields {
    let (kind, numbers) = match *rule {
        Rule::Add => ("add", vec![]),
        Rule::Assign => ("assign", vec![]),
        Rule::Sgd { rate } => ("sgd", vec![rate]),
        Rule::Adagrad { rate, epsilon } => ("adagrad", vec![rate, epsilon]),
        Rule::RowAdagrad { rate, epsilon } => ("rowadagrad", vec![rate, epsilon]),
        Rule::Adam { rate, beta1, beta2, epsilon } => ("adam", vec![rate, beta1, beta2, epsilon]),
        _ => ("function", vec![]),
    };
    let function = if let Rule::Function(name) = rule { name.clone() } else { String::new() };
    (kind.to_owned(), numbers, function)
}
