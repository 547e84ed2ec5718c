//! Small values as Python programs pass them.

use std::time::Duration;

use pyo3::{prelude::*, types::PyDict};
use tensorduct::Encoding;

use crate::error::{OrRaise, invalid};

/// Longer than any wait, and short enough to add to a clock.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A length of time, which Python gives as a number of seconds.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl<'py> FromPyObject<'_, 'py> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>() {
            Ok(seconds) if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(CENTURY).min(CENTURY)))
            }
            _ => {
                let text = format!("a time must be 0 or more seconds, not {}", object.repr()?);
                Err(invalid(text).into())
            }
        }
    }
}

/// `None` stands for the exact encoding.
pub fn encoding(name: Option<&str>) -> PyResult<Encoding> {
    name.map_or(Ok(Encoding::Exact), str::parse).or_raise()
}

/// Applies a Python function's keyword arguments to a builder.
pub struct Settings<'a, 'py, T> {
    pub keywords: &'a Bound<'py, PyDict>,
    pub builder: T,
}

impl<'py, T> Settings<'_, 'py, T> {
    /// Calls `setter` with the keyword `name`, unless that is `None`.
    pub fn set<V>(mut self, name: &str, setter: impl FnOnce(T, V) -> T) -> PyResult<Self>
    where
        V: FromPyObjectOwned<'py>,
    {
        let Some(value) = self.keywords.get_item(name)?.filter(|value| !value.is_none()) else {
            return Ok(self);
        };
        let value = value.extract::<V>().map_err(|error| {
            let cause = error.into().value(value.py()).to_string();
            invalid(format!("cannot use the setting {name}: {cause}"))
        })?;
        self.builder = setter(self.builder, value);
        Ok(self)
    }

    pub fn set_time(self, name: &str, setter: impl FnOnce(T, Duration) -> T) -> PyResult<Self> {
        self.set(name, |builder, Seconds(time)| setter(builder, time))
    }
}
