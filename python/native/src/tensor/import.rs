//! Python's tensors as arguments. `name` is what an error calls the argument.

use std::{fmt::Display, ops::Range};

use pyo3::{
    exceptions::{PyException, PyTypeError},
    intern,
    prelude::*,
    types::PyDict,
};
use tensorduct::{Result, Tensor, TensorMut, cuda::Device};

use super::{
    borrowed::{Borrowed, Writable, is_host},
    on_gpu::{self, CUDA},
};
use crate::error::{OrRaise, invalid};

/// An object's tensor, wherever it lies.
enum Imported {
    Host(Borrowed),
    Gpu(TensorMut),
}

/// A tensor to read. It shares the object's memory if that is contiguous.
pub fn input(object: &Bound<'_, PyAny>, name: &dyn Display) -> PyResult<Tensor> {
    let borrowed = match import(object, name, false)? {
        Imported::Host(borrowed) => borrowed,
        Imported::Gpu(tensor) => return Ok(tensor.freeze()),
    };
    let spec = borrowed.spec().clone();
    match borrowed.into_contiguous() {
        Ok(memory) => Tensor::from_owner(spec.dtype(), spec.shape(), memory).or_raise(),
        Err(strided) => object.py().detach(|| strided.copy()).map(Tensor::from).or_raise(),
    }
}

/// Tensors that are written in place.
pub struct Outputs {
    pub tensors: Vec<TensorMut>,
    /// Those that are not contiguous, by their place in `tensors`, which has a copy of each.
    strided: Vec<(usize, Writable)>,
}

impl Outputs {
    pub fn new(objects: &[(String, Bound<'_, PyAny>)]) -> PyResult<Self> {
        let mut on_host = Vec::new();
        let mut tensors = Vec::new();
        for (place, (name, object)) in objects.iter().enumerate() {
            match import(object, name, true)? {
                Imported::Host(it) => {
                    on_host.push((place, it.into_writable().map_err(|why| refuse(name, why))?))
                }
                Imported::Gpu(tensor) => tensors.push((place, tensor)),
            }
        }
        if let Some((first, second)) = overlap(&on_host).or_else(|| overlap_on_gpus(&tensors)) {
            let why = format!("it shares memory with {}", objects[first].0);
            return Err(refuse(&objects[second].0, why));
        }
        let mut strided = Vec::new();
        for (place, writable) in on_host {
            let spec = writable.spec().clone();
            let tensor = match writable.into_contiguous() {
                Ok(memory) => TensorMut::from_owner(spec.dtype(), spec.shape(), memory),
                Err(writable) => {
                    let copy = objects[place].1.py().detach(|| writable.copy());
                    strided.push((place, writable));
                    copy
                }
            };
            tensors.push((place, tensor.or_raise()?));
        }
        tensors.sort_by_key(|&(place, _)| place);
        Ok(Self { tensors: tensors.into_iter().map(|(_, tensor)| tensor).collect(), strided })
    }

    /// For a use in which nothing could be copied back.
    pub fn contiguous(objects: &[(String, Bound<'_, PyAny>)]) -> PyResult<Vec<TensorMut>> {
        let outputs = Self::new(objects)?;
        match outputs.strided.first() {
            Some(&(place, _)) => Err(refuse(&objects[place].0, "it is not contiguous")),
            None => Ok(outputs.tensors),
        }
    }

    /// Copies what was written into the tensors that are not contiguous.
    pub fn finish(mut self) -> Result<()> {
        let mut strided = self.strided.iter_mut();
        strided.try_for_each(|(place, tensor)| tensor.fill_from(&mut self.tensors[*place]))
    }
}

/// The places of two tensors that have a byte in common.
fn overlap(tensors: &[(usize, Writable)]) -> Option<(usize, usize)> {
    let tensors = tensors.iter().filter(|(_, tensor)| !tensor.spec().is_empty());
    find_overlap(tensors.clone().map(|(place, tensor)| (*place, tensor.extent())))?;
    // They may only be interleaved, as two columns of one matrix are.
    find_overlap(tensors.flat_map(|(place, tensor)| tensor.addresses().map(|run| (*place, run))))
}

/// The same. All of a process's GPUs share one range of addresses.
fn overlap_on_gpus(tensors: &[(usize, TensorMut)]) -> Option<(usize, usize)> {
    let tensors = tensors.iter().filter(|(_, tensor)| !tensor.spec().is_empty());
    find_overlap(tensors.filter_map(|(place, tensor)| {
        let start = tensor.device_address()? as usize;
        Some((*place, start..start + tensor.spec().byte_len()))
    }))
}

fn find_overlap(ranges: impl Iterator<Item = (usize, Range<usize>)>) -> Option<(usize, usize)> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|(_, range)| range.start);
    let pair = ranges.windows(2).find(|pair| pair[1].1.start < pair[0].1.end)?;
    Some((pair[0].0, pair[1].0))
}

fn import(object: &Bound<'_, PyAny>, name: &dyn Display, writes: bool) -> PyResult<Imported> {
    let py = object.py();
    if !object.hasattr(intern!(py, "__dlpack__"))? {
        let kind = object.get_type().fully_qualified_name()?;
        return Err(refuse(name, format!("it is of type {kind}, and not a tensor with DLPack")));
    }
    let managed = |object: &Bound<'_, PyAny>, stream| {
        capsule(object, stream)
            .and_then(|capsule| dlpark::python::from_dlpack(capsule.as_borrowed(), None, None))
            .map_err(|error| explain(py, name, error))
    };
    let imported = match gpu_of(object).map_err(|error| explain(py, name, error))? {
        None => Borrowed::new(managed(object, None)?).map(Imported::Host),
        Some(number) => {
            // A stream of its own, so that it waits for no other tensor's kernels.
            let device = Device::open(number).or_raise()?;
            let stream = device.new_stream().or_raise()?;
            let managed =
                with_torch_device(object, number, |object| managed(object, Some(stream.handle())))?;
            on_gpu::borrow(managed, &device, &stream, writes).map(Imported::Gpu)
        }
    };
    imported.map_err(|why| refuse(name, why))
}

/// Calls `export` as PyTorch needs it, if that has been using a GPU.
fn with_torch_device<T>(
    object: &Bound<'_, PyAny>,
    number: usize,
    export: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<T> {
    let modules = object.py().import("sys")?.getattr("modules")?.cast_into::<PyDict>()?;
    let Some(torch) = modules.get_item("torch")? else { return export(object) };
    let cuda = torch.getattr("cuda")?;
    if !cuda.call_method0("is_initialized")?.is_truthy()? {
        return export(object);
    }
    // One of ours knows of no stream, but PyTorch's kernels may be writing to it.
    let object = match object.is_instance_of::<super::export::Tensor>() {
        true => torch.call_method1("from_dlpack", (object,))?,
        false => object.clone(),
    };
    // PyTorch exports only the tensors of the thread's current device.
    let current = cuda.call_method1("device", (number,))?;
    current.call_method0("__enter__")?;
    let exported = export(&object);
    let none = object.py().None();
    current.call_method1("__exit__", (&none, &none, &none))?;
    exported
}

/// The number of its CUDA device, or `None` in the CPU's memory.
fn gpu_of(object: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let (device_type, number): (u32, i64) =
        object.call_method0(intern!(object.py(), "__dlpack_device__"))?.extract()?;
    if is_host(device_type) {
        return Ok(None);
    }
    if let (CUDA, Ok(number)) = (device_type, usize::try_from(number)) {
        return Ok(Some(number));
    }
    let device = match object.getattr_opt("device")? {
        Some(device) => device.to_string(),
        None => format!("of DLPack type {device_type}"),
    };
    Err(invalid(format!("it is on the device {device}; move it to the CPU")).into())
}

/// On a GPU, its library makes `stream` wait for the work that uses the tensor.
fn capsule<'py>(object: &Bound<'py, PyAny>, stream: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    // PyTorch exports such a view's memory, whose signs are the opposite of its values'.
    if let Some(is_negated) = object.getattr_opt(intern!(py, "is_neg"))?
        && is_negated.call0()?.is_truthy()?
    {
        return Err(invalid("it is a negated view; call resolve_neg() on it").into());
    }
    // PyTorch does not export a parameter, but only a detached view of the same memory.
    let object = match object.getattr_opt(intern!(py, "requires_grad"))? {
        Some(flag) if flag.is_truthy()? => object.call_method0(intern!(py, "detach"))?,
        _ => object.clone(),
    };
    let keywords = PyDict::new(py);
    if let Some(stream) = stream {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    keywords.set_item(intern!(py, "max_version"), (1, 1))?;
    match object.call_method(intern!(py, "__dlpack__"), (), Some(&keywords)) {
        // The protocol has a library that predates this keyword asked again without it.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(intern!(py, "max_version"))?;
            object.call_method(intern!(py, "__dlpack__"), (), Some(&keywords))
        }
        result => result,
    }
}

pub(super) fn refuse(name: &dyn Display, why: impl Display) -> PyErr {
    invalid(format!("cannot use {name}: {why}")).into()
}

/// Names the argument in an ordinary exception, and lets a Ctrl-C through.
pub(super) fn explain(py: Python<'_>, name: &dyn Display, error: PyErr) -> PyErr {
    if error.is_instance_of::<PyException>(py) { refuse(name, error.value(py)) } else { error }
}
