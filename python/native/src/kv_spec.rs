//! What describes a table. Python gives each choice as a kind and its numbers.

use pyo3::prelude::*;
use tensorduct::kv::{self, Init, Placement, Rule};

use crate::{
    error::invalid,
    tensor::{PythonDType, input},
};

#[pyclass(frozen)]
pub struct TableSpec(pub kv::TableSpec);

/// A rule's kind, its numbers, and the name of its function.
pub type RuleFields = (String, Vec<f64>, String);

#[derive(FromPyObject)]
enum PlacementField {
    Server(u32),
    Split(Vec<usize>),
}

#[pymethods]
impl TableSpec {
    /// `init` is a kind, its numbers and a seed.
    #[staticmethod]
    fn of_shape(
        name: String,
        dtype: PythonDType,
        shape: Vec<usize>,
        init: (String, Vec<f64>, u64),
    ) -> PyResult<Self> {
        let (kind, numbers, seed) = init;
        let init = match (kind.as_str(), &numbers[..]) {
            ("zeros", []) => Init::Zeros,
            ("constant", &[value]) => Init::Constant(value),
            ("uniform", &[low, high]) => Init::Uniform { low, high, seed },
            ("normal", &[mean, std]) => Init::Normal { mean, std, seed },
            _ => return Err(invalid(format!("{kind:?} is no way to fill a table")).into()),
        };
        Ok(Self(kv::TableSpec::new(name, dtype.0, &shape).init(init)))
    }

    #[staticmethod]
    fn of_values(name: String, values: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(kv::TableSpec::from_tensor(name, input(values, &"values")?)))
    }

    fn with_options(
        &self,
        rule: RuleFields,
        placement: Option<PlacementField>,
        shared: bool,
        refuse_non_finite: bool,
    ) -> PyResult<Self> {
        let (kind, numbers, function) = rule;
        let rule = match (kind.as_str(), &numbers[..]) {
            ("add", []) => Rule::Add,
            ("assign", []) => Rule::Assign,
            ("function", []) => Rule::Function(function),
            ("sgd", &[rate]) => Rule::Sgd { rate },
            ("adagrad", &[rate, epsilon]) => Rule::Adagrad { rate, epsilon },
            ("adam", &[rate, beta1, beta2, epsilon]) => Rule::Adam { rate, beta1, beta2, epsilon },
            _ => {
                let choices = r#"use "add", "assign", Sgd, Adagrad, Adam or Function"#;
                return Err(invalid(format!("{kind:?} is not a rule; {choices}")).into());
            }
        };
        let placement = match placement {
            None => Placement::Even,
            Some(PlacementField::Server(id)) => Placement::Server(id),
            Some(PlacementField::Split(rows)) => Placement::Split(rows),
        };
        let spec = self.0.clone().rule(rule).placement(placement);
        Ok(Self(spec.shared(shared).refuse_non_finite(refuse_non_finite)))
    }
}

pub fn rule_fields(rule: &Rule) -> RuleFields {
    let (kind, numbers) = match *rule {
        Rule::Add => ("add", vec![]),
        Rule::Assign => ("assign", vec![]),
        Rule::Sgd { rate } => ("sgd", vec![rate]),
        Rule::Adagrad { rate, epsilon } => ("adagrad", vec![rate, epsilon]),
        Rule::Adam { rate, beta1, beta2, epsilon } => ("adam", vec![rate, beta1, beta2, epsilon]),
        _ => ("function", vec![]),
    };
    let function = if let Rule::Function(name) = rule { name.clone() } else { String::new() };
    (kind.to_owned(), numbers, function)
}
