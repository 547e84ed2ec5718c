//! The body of a call: what MessagePack holds, and tensors.

use std::fmt;

use pyo3::{
    IntoPyObjectExt, intern,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple},
};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, SeqAccess, Visitor, value::MapDeserializer},
};
use tensorduct::{Error, ErrorKind, Tensor, TensorMut};

use crate::{
    error::invalid,
    tensor::{Received, input},
};

/// In a body, a tensor is a map with just this key, as `docs/protocol.md` says.
const TENSOR_KEY: &str = "$tensor";

/// The deepest nesting that a peer reads.
const MAX_DEPTH: usize = 127;

pub enum Value {
    None,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Tensor(Tensor),
}

impl Value {
    pub fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::at_depth(object, 0)
    }

    fn at_depth(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Self> {
        let py = object.py();
        let refuse = |why: String| PyErr::from(invalid(format!("cannot encode the body: {why}")));
        let inner = |object: &Bound<'_, PyAny>| match depth < MAX_DEPTH - 1 {
            true => Self::at_depth(object, depth + 1),
            false => Err(refuse("it is nested too deeply, or holds itself".to_owned())),
        };
        if object.is_none() {
            Ok(Self::None)
        } else if let Ok(flag) = object.cast::<PyBool>() {
            Ok(Self::Bool(flag.is_true()))
        } else if object.is_instance_of::<PyInt>() {
            let number = object.extract().map(Self::Signed);
            let number = number.or_else(|_| object.extract().map(Self::Unsigned));
            number.map_err(|_| refuse("an integer does not fit in 64 bits".to_owned()))
        } else if let Ok(number) = object.cast::<PyFloat>() {
            Ok(Self::Float(number.value()))
        } else if object.is_instance_of::<PyString>() {
            object.extract().map(Self::Text)
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            object.try_iter()?.map(|item| inner(&item?)).collect::<PyResult<_>>().map(Self::List)
        } else if let Ok(map) = object.cast::<PyDict>() {
            if map.len() == 1 && map.contains(TENSOR_KEY)? {
                return Err(refuse(format!("a dict with only the key {TENSOR_KEY:?} is reserved")));
            }
            let entries = map
                .items()
                .into_iter()
                .map(|entry| Ok((inner(&entry.get_item(0)?)?, inner(&entry.get_item(1)?)?)));
            entries.collect::<PyResult<_>>().map(Self::Map)
        } else if let Ok(bytes) = object.extract::<PyBackedBytes>() {
            Ok(Self::Bytes(bytes.to_vec()))
        } else if object.hasattr(intern!(py, "__dlpack__"))? {
            input(object, &"a tensor of the body").map(Self::Tensor)
        } else if object.get_type().hasattr(intern!(py, "__dataclass_fields__"))? {
            let fields = py.import("dataclasses")?.call_method1("fields", (object,))?;
            let entries = fields.try_iter()?.map(|field| {
                let name: String = field?.getattr("name")?.extract()?;
                let value = inner(&object.getattr(&name)?)?;
                Ok((Self::Text(name), value))
            });
            entries.collect::<PyResult<_>>().map(Self::Map)
        } else if object.hasattr(intern!(py, "dtype"))? && object.hasattr(intern!(py, "item"))? {
            // One of NumPy's scalars.
            inner(&object.call_method0(intern!(py, "item"))?)
        } else {
            Err(refuse(format!(
                "it holds a value of type {}; use None, bool, int, float, str, bytes, list, tuple, \
                 dict, a dataclass or a tensor",
                object.get_type().name()?
            )))
        }
    }

    /// Replaces its tensors, in their order, by `buffers` that are filled from them.
    pub async fn copy_into(&mut self, buffers: Vec<TensorMut>) -> tensorduct::Result<()> {
        let mut tensors = Vec::new();
        self.find_tensors(&mut tensors);
        if tensors.len() != buffers.len() {
            let text = format!(
                "the reply has {} tensors, but `into` has {}",
                tensors.len(),
                buffers.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        for (tensor, buffer) in tensors.into_iter().zip(buffers) {
            *tensor = tensor.copy_into(buffer).await?.freeze();
        }
        Ok(())
    }

    fn find_tensors<'a>(&'a mut self, found: &mut Vec<&'a mut Tensor>) {
        match self {
            Self::Tensor(tensor) => found.push(tensor),
            Self::List(items) => items.iter_mut().for_each(|item| item.find_tensors(found)),
            Self::Map(entries) => {
                entries.iter_mut().for_each(|(_, value)| value.find_tensors(found))
            }
            _ => {}
        }
    }

    /// A key must be hashable, so a list becomes a tuple.
    fn into_key(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let Self::List(items) = self else { return self.into_pyobject(py) };
        let items =
            items.into_iter().map(|item| item.into_key(py)).collect::<PyResult<Vec<_>>>()?;
        PyTuple::new(py, items)?.into_bound_py_any(py)
    }
}

impl<'py> IntoPyObject<'py> for Value {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::None => Ok(py.None().into_bound(py)),
            Self::Bool(flag) => flag.into_bound_py_any(py),
            Self::Signed(number) => number.into_bound_py_any(py),
            Self::Unsigned(number) => number.into_bound_py_any(py),
            Self::Float(number) => number.into_bound_py_any(py),
            Self::Text(text) => text.into_bound_py_any(py),
            Self::Bytes(bytes) => bytes.into_bound_py_any(py),
            Self::List(items) => items.into_bound_py_any(py),
            Self::Tensor(tensor) => Received(tensor).into_bound_py_any(py),
            Self::Map(entries) => {
                let map = PyDict::new(py);
                for (key, value) in entries {
                    let key = key.into_key(py)?;
                    key.hash().map_err(|_| invalid("the body has a map whose key holds a map"))?;
                    map.set_item(key, value)?;
                }
                Ok(map.into_any())
            }
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::None => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Signed(number) => serializer.serialize_i64(*number),
            Self::Unsigned(number) => serializer.serialize_u64(*number),
            Self::Float(number) => serializer.serialize_f64(*number),
            Self::Text(text) => serializer.serialize_str(text),
            Self::Bytes(bytes) => serializer.serialize_bytes(bytes),
            Self::List(items) => serializer.collect_seq(items),
            Self::Map(entries) => {
                serializer.collect_map(entries.iter().map(|(key, value)| (key, value)))
            }
            Self::Tensor(tensor) => tensor.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a MessagePack value other than an extension")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Signed(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Unsigned(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(Value::Bytes(bytes.to_vec()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        let entries: Vec<_> = entries.collect::<Result<_, _>>()?;
        match &entries[..] {
            [(Value::Text(key), Value::Unsigned(index))] if key == TENSOR_KEY => {
                let reference = MapDeserializer::new([(TENSOR_KEY, *index)].into_iter());
                Tensor::deserialize(reference).map(Value::Tensor)
            }
            _ => Ok(Value::Map(entries)),
        }
    }
}
