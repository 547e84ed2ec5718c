//! Tensors in memory that several processes share. They need no network, so a forked child may use them.

use pyo3::{prelude::*, types::PyTuple};

use crate::{
    error::OrRaise,
    mailbox::free_discarded,
    tensor::{self, Received, dtype_name},
};

/// A tensor that other processes on this host read and write too.
///
/// Each element is read, written or added atomically, but a row is not. To see another process's
/// writes whole, wait for a barrier that follows them.
#[pyclass(frozen, module = "tensorduct")]
pub struct SharedTensor(pub tensorduct::SharedTensor);

type Change = fn(&tensorduct::SharedTensor, &[i64], &tensorduct::Tensor) -> tensorduct::Result<()>;

impl SharedTensor {
    fn change(&self, ids: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>, how: Change) -> PyResult<()> {
        let py = ids.py();
        let ids = tensor::ids(ids, "ids")?;
        let rows = tensor::input(rows, &"rows")?;
        let result = py.detach(move || how(&self.0, &ids, &rows));
        free_discarded(py);
        result.or_raise()
    }
}

#[pymethods]
impl SharedTensor {
    /// The size of each dimension. The first counts the rows.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The type of its elements.
    #[getter]
    fn dtype(&self) -> &'static str {
        dtype_name(self.0.dtype())
    }

    /// Copies the rows `ids` in that order, or all rows.
    #[pyo3(signature = (ids=None))]
    fn read(&self, py: Python<'_>, ids: Option<&Bound<'_, PyAny>>) -> PyResult<Received> {
        let ids = ids.map(|ids| tensor::ids(ids, "ids")).transpose()?;
        let rows = py.detach(|| match &ids {
            Some(ids) => self.0.read_rows(ids),
            None => self.0.to_tensor(),
        });
        rows.map(Received).or_raise()
    }

    /// Replaces the rows `ids`. If an id repeats, its last row wins.
    fn write(&self, ids: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        self.change(ids, rows, tensorduct::SharedTensor::write_rows)
    }

    /// Adds `rows` to the rows `ids`. No add is lost, whoever else adds at the same time.
    fn add(&self, ids: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        self.change(ids, rows, tensorduct::SharedTensor::add_rows)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("SharedTensor(dtype={}, shape={})", self.dtype(), self.shape(py)?))
    }
}
