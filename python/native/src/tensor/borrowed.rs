//! The memory of a Python object's tensor.
//!
//! Python can reach that memory while we do, and no binding can stop it. The manual says when a
//! program may touch a tensor again. If it breaks that rule, values are garbled and nothing worse
//! happens, as these bytes are only ever copied or added up. Ids, which are checked and then
//! trusted, are copied first.

#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull};

use dlpark::{DlpackFlags, python::ImportedDlpack, tensor::TensorRef};
use tensorduct::{Result, TensorMut, TensorSpec};

use super::dtype::from_dlpack;
use crate::mailbox::discard;

/// A tensor in host memory, with any strides. It may be dropped on any thread.
pub struct Borrowed {
    /// Keeps the memory alive. It is `None` only while this is dropped.
    managed: Option<ImportedDlpack>,
    spec: TensorSpec,
    /// The element whose indices are all 0.
    first: NonNull<u8>,
    /// The size and the stride in bytes of each dimension that is longer than 1.
    dimensions: Vec<(usize, isize)>,
}

// SAFETY: DLPack's memory belongs to no thread, and its owner is freed by way of the mailbox.
unsafe impl Send for Borrowed {}
// SAFETY: A shared reference only reads.
unsafe impl Sync for Borrowed {}

/// A borrowed tensor whose elements lie side by side in row-major order, aligned.
pub struct Contiguous(Borrowed);

/// A borrowed tensor that may be written, and whose elements are all in different places.
pub struct Writable(Borrowed);

/// Both of those.
pub struct ContiguousWritable(Contiguous);

/// Whether the CPU can reach a device of this DLPack type: its own memory, or pinned memory.
pub fn is_host(device_type: u32) -> bool {
    matches!(device_type, 1 | 3 | 11)
}

/// The error says what is wrong with the tensor.
pub fn spec_of(tensor: &TensorRef<'_>) -> Result<TensorSpec, String> {
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as usize).collect();
    TensorSpec::new(from_dlpack(tensor.dtype())?, &shape).map_err(|error| error.to_string())
}

/// The error says what is wrong with the tensor.
pub fn check_writable(managed: &ImportedDlpack) -> Result<(), &'static str> {
    if managed.flags().contains(DlpackFlags::READ_ONLY) {
        return Err("it is read-only");
    }
    if managed.flags().contains(DlpackFlags::IS_COPIED) {
        return Err("its library gives only a copy of it");
    }
    Ok(())
}

impl Borrowed {
    /// The error says what is wrong with the tensor.
    pub fn new(managed: ImportedDlpack) -> Result<Self, String> {
        let tensor = managed.validate().map_err(|error| error.to_string())?;
        if !is_host(tensor.device().device_type.0) {
            return Err("it is not in the CPU's memory".to_owned());
        }
        let spec = spec_of(&tensor)?;
        let (dtype, shape) = (spec.dtype(), spec.shape());
        let strides = tensor.strides_or_compact().map_err(|error| error.to_string())?;
        let strides = strides.iter().map(|&stride| stride as isize * dtype.size() as isize);
        let long = shape.iter().copied().zip(strides).filter(|&(size, _)| size > 1);
        let (first, dimensions) = if spec.is_empty() {
            (NonNull::<u64>::dangling().cast(), Vec::new())
        } else {
            let data = NonNull::new(tensor.data_ptr().cast_mut().cast::<u8>());
            // SAFETY: DLPack promises that the offset is within the tensor's allocation.
            let first = unsafe { data.ok_or("it has no data")?.add(tensor.byte_offset() as usize) };
            (first, long.collect())
        };
        Ok(Self { managed: Some(managed), spec, first, dimensions })
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    pub fn into_contiguous(self) -> Result<Contiguous, Self> {
        let size = self.spec.dtype().size();
        let (outer, _) = self.runs();
        let is_contiguous = outer.is_empty() && self.first.addr().get().is_multiple_of(size);
        if is_contiguous { Ok(Contiguous(self)) } else { Err(self) }
    }

    /// The error says what is wrong with the tensor.
    pub fn into_writable(self) -> Result<Writable, &'static str> {
        check_writable(self.managed.as_ref().expect("it is not being dropped"))?;
        // No two elements meet if each stride steps over all that the shorter ones reach.
        let mut dimensions = self.dimensions.clone();
        dimensions.sort_by_key(|(_, stride)| stride.unsigned_abs());
        let mut reach = self.spec.dtype().size();
        for (size, stride) in dimensions {
            if stride.unsigned_abs() < reach {
                return Err("it is expanded, so its elements share memory");
            }
            reach += (size - 1) * stride.unsigned_abs();
        }
        Ok(Writable(self))
    }

    /// A contiguous copy.
    pub fn copy(&self) -> Result<TensorMut> {
        let mut copy = TensorMut::zeros(self.spec.dtype(), self.spec.shape())?;
        self.for_each_run(copy.as_bytes_mut()?, |run, bytes| {
            // SAFETY: The run is within the borrowed tensor, and the copy is new memory.
            unsafe { run.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
        });
        Ok(copy)
    }

    /// The dimensions over which it is not contiguous, and how many bytes lie together within those.
    fn runs(&self) -> (&[(usize, isize)], usize) {
        let mut outer = &self.dimensions[..];
        let mut run = self.spec.dtype().size();
        while let [rest @ .., (size, stride)] = outer
            && *stride == run as isize
        {
            run *= size;
            outer = rest;
        }
        (outer, run)
    }

    /// Where each run of its bytes starts, in row-major order.
    fn run_starts(&self) -> impl Iterator<Item = NonNull<u8>> {
        let (outer, run) = self.runs();
        let mut indices = vec![0; outer.len()];
        let mut offset = 0;
        (0..self.spec.byte_len() / run).map(move |_| {
            // SAFETY: Each index is below its dimension's size, so this is one of the elements.
            let start = unsafe { self.first.offset(offset) };
            for (index, &(size, stride)) in indices.iter_mut().zip(outer).rev() {
                if *index + 1 < size {
                    *index += 1;
                    offset += stride;
                    break;
                }
                offset -= *index as isize * stride;
                *index = 0;
            }
            start
        })
    }

    /// Pairs each run of this tensor's bytes with its place in `flat`, which is the tensor's size.
    fn for_each_run(&self, flat: &mut [u8], mut visit: impl FnMut(NonNull<u8>, &mut [u8])) {
        assert_eq!(flat.len(), self.spec.byte_len());
        let places = flat.chunks_exact_mut(self.runs().1);
        self.run_starts().zip(places).for_each(|(start, bytes)| visit(start, bytes));
    }
}

impl Writable {
    pub fn spec(&self) -> &TensorSpec {
        &self.0.spec
    }

    /// The addresses from its lowest byte to its highest.
    pub fn extent(&self) -> Range<usize> {
        let first = self.0.first.addr().get();
        let mut extent = first..first + self.0.spec.dtype().size();
        for &(size, stride) in &self.0.dimensions {
            let reach = (size - 1) * stride.unsigned_abs();
            if stride < 0 { extent.start -= reach } else { extent.end += reach }
        }
        extent
    }

    /// The addresses of each run of its bytes.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        let (_, len) = self.0.runs();
        self.0.run_starts().map(move |start| start.addr().get()..start.addr().get() + len)
    }

    pub fn into_contiguous(self) -> Result<ContiguousWritable, Self> {
        self.0.into_contiguous().map(ContiguousWritable).map_err(Self)
    }

    pub fn copy(&self) -> Result<TensorMut> {
        self.0.copy()
    }

    /// Fills it from a [`copy`](Self::copy) of it.
    pub fn fill_from(&mut self, copy: &mut TensorMut) -> Result<()> {
        self.0.for_each_run(copy.as_bytes_mut()?, |run, bytes| {
            // SAFETY: The run is within the borrowed tensor, which is writable and is not the copy.
            unsafe { run.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
        });
        Ok(())
    }
}

impl AsRef<[u8]> for Contiguous {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: These are the tensor's bytes, which `managed` keeps alive.
        unsafe { std::slice::from_raw_parts(self.0.first.as_ptr(), self.0.spec.byte_len()) }
    }
}

impl AsMut<[u8]> for ContiguousWritable {
    fn as_mut(&mut self) -> &mut [u8] {
        let Borrowed { first, spec, .. } = &self.0.0;
        // SAFETY: These are the tensor's bytes, which are writable and which `managed` keeps alive.
        unsafe { std::slice::from_raw_parts_mut(first.as_ptr(), spec.byte_len()) }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some(managed) = self.managed.take() {
            discard(managed);
        }
    }
}
