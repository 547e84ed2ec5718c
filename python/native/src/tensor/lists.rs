//! Lists of numbers, copied out of a tensor or a sequence.

use pyo3::{intern, prelude::*};
use tensorduct::{DType, Element, Tensor};

use super::{
    dtype_name,
    import::{explain, input, refuse},
};
use crate::mailbox::free_discarded;

/// The ids of rows or of nodes.
pub fn ids(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<i64>> {
    list(object, name, "int64 or int32", |tensor| match tensor.dtype() {
        DType::I32 => convert::<i32, _>(tensor, i64::from),
        _ => convert(tensor, |id: i64| id),
    })
}

/// The ids of a keyed table, which may be signed or not. Only their 64 bits count.
pub fn keys(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<i64>> {
    let keys = list(object, name, "integers of 64 or 32 bits", |tensor| match tensor.dtype() {
        DType::I32 => convert(tensor, |id: i32| Key(id.into())),
        DType::U32 => convert(tensor, |id: u32| Key(id.into())),
        DType::U64 => convert(tensor, |id: u64| Key(id as i64)),
        _ => convert(tensor, Key),
    })?;
    Ok(keys.into_iter().map(|Key(key)| key).collect())
}

/// The weights of edges.
pub fn weights(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<f32>> {
    list(object, name, "float32, float64, int32 or int64", |tensor| match tensor.dtype() {
        DType::F64 => convert(tensor, |weight: f64| weight as f32),
        DType::I32 => convert(tensor, |weight: i32| weight as f32),
        DType::I64 => convert(tensor, |weight: i64| weight as f32),
        _ => convert(tensor, |weight: f32| weight),
    })
}

struct Key(i64);

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.extract::<u64>().map(|key| key as i64).or_else(|_| object.extract()).map(Self)
    }
}

/// `read` gives `None` for a tensor that is not of the `wanted` dtypes.
fn list<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
    name: &str,
    wanted: &str,
    read: impl FnOnce(&Tensor) -> Option<Vec<T>>,
) -> PyResult<Vec<T>> {
    let py = object.py();
    if !object.hasattr(intern!(py, "__dlpack__"))? {
        return object.extract().map_err(|error| explain(py, &name, error));
    }
    let tensor = input(object, &name)?;
    if tensor.device().is_some() {
        return Err(refuse(&name, "it is on a CUDA device; move it to the CPU"));
    }
    let numbers = if tensor.shape().len() == 1 { read(&tensor) } else { None };
    let found = || format!("{} of shape {:?}", dtype_name(tensor.dtype()), tensor.shape());
    let numbers = numbers
        .ok_or_else(|| refuse(&name, format!("it is {}, not {wanted} of one dimension", found())));
    drop(tensor);
    free_discarded(py);
    numbers
}

fn convert<E: Element + Copy, T>(tensor: &Tensor, convert: impl Fn(E) -> T) -> Option<Vec<T>> {
    Some(tensor.as_slice::<E>().ok()?.iter().copied().map(convert).collect())
}
