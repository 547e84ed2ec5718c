//! Errors, which become the exceptions of `tensorduct._errors`.

use std::fmt::Display;

use pyo3::prelude::*;
use tensorduct::{
    Error, ErrorKind,
    kv::{Outcome, PushError},
};

/// An error that needs no GIL to be made, kept or dropped.
#[derive(Clone)]
pub struct Failure {
    error: Error,
    /// For a remote call: whether its handler may have run.
    may_have_run: Option<bool>,
    /// For a push: what each server did.
    shards: Option<Vec<(u32, &'static str)>>,
}

impl Failure {
    pub fn of_call(error: Error, may_have_run: bool) -> Self {
        Self { may_have_run: Some(may_have_run), ..error.into() }
    }
}

pub fn invalid(text: impl Display) -> Failure {
    Error::new(ErrorKind::InvalidInput, text).into()
}

pub fn closed(text: impl Display) -> Failure {
    Error::new(ErrorKind::Closed, text).into()
}

/// Lets `?` raise the library's errors.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorduct::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| Failure::from(error).into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, may_have_run: None, shards: None }
    }
}

impl From<PushError> for Failure {
    fn from(error: PushError) -> Self {
        let name = |outcome: &Outcome| match outcome {
            Outcome::Applied => "applied",
            Outcome::NotApplied(_) => "not_applied",
            _ => "unknown",
        };
        let shards = error.shards().iter().map(|(id, outcome)| (*id, name(outcome))).collect();
        Self { shards: Some(shards), ..Error::from(error).into() }
    }
}

/// Only for a Python thread.
impl From<Failure> for PyErr {
    fn from(Failure { error, may_have_run, shards }: Failure) -> Self {
        let kind = format!("{:?}", error.kind());
        let role = error.role().map(|role| format!("{role:?}").to_lowercase());
        let fields =
            (kind, error.to_string(), error.peer(), error.rank(), role, may_have_run, shards);
        Python::attach(|py| {
            let module = py.import("tensorduct._errors");
            match module.and_then(|module| module.call_method1("make", fields)) {
                Ok(exception) => Self::from_value(exception),
                Err(other) => other,
            }
        })
    }
}
