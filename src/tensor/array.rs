//! Conversions to and from ndarray.

use ndarray::{Array, ArrayBase, ArrayView, ArrayViewMut, Data, Dimension, ShapeError};

use super::{
    Element, Tensor, TensorMut, TensorSpec,
    buffer::{Buffer, try_to_vec},
};
use crate::{Error, Result};

impl Tensor {
    /// Borrows the elements as an array. Use `IxDyn` as `D` for any rank.
    ///
    /// Fails if `D` has another rank, and as [`as_slice`](Self::as_slice) does.
    pub fn view<T: Element, D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
        ArrayView::from_shape(dimension::<D>(self.spec())?, self.as_slice()?).map_err(bad_shape)
    }

    /// Copies the elements into an array. Fails as [`view`](Self::view) does.
    pub fn to_array<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        let dimension = dimension::<D>(self.spec())?;
        Array::from_shape_vec(dimension, try_to_vec(self.as_slice()?)?).map_err(bad_shape)
    }
}

impl TensorMut {
    /// Borrows the elements as a writable array. Fails as [`Tensor::view`] does.
    pub fn view_mut<T: Element, D: Dimension>(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
        let dimension = dimension::<D>(self.spec())?;
        ArrayViewMut::from_shape(dimension, self.as_mut_slice()?).map_err(bad_shape)
    }
}

impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    /// Takes over the memory of an array that is contiguous and row-major. Copies any other, and
    /// one that was sliced in place to under half of its elements, so as to free the rest.
    fn try_from(array: Array<T, D>) -> Result<Self> {
        if !array.is_standard_layout() {
            return Self::try_from(&array);
        }
        let spec = TensorSpec::new(T::DTYPE, array.shape())?;
        let (elements, first) = array.into_raw_vec_and_offset();
        let first = first.unwrap_or(0);
        if spec.len() * 2 < elements.len() {
            return Self::from_vec(spec.shape(), try_to_vec(&elements[first..][..spec.len()])?);
        }
        Ok(TensorMut::from_parts(spec, Buffer::from_vec(elements), first * size_of::<T>()).freeze())
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> TryFrom<&ArrayBase<S, D>> for Tensor {
    type Error = Error;

    /// Copies the elements into row-major order, whatever their strides.
    fn try_from(array: &ArrayBase<S, D>) -> Result<Self> {
        let mut copy = TensorMut::zeros(T::DTYPE, array.shape())?;
        copy.view_mut::<T, D>()?.assign(array);
        Ok(copy.freeze())
    }
}

impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor {
    type Error = Error;

    /// Copies the elements into row-major order, whatever their strides.
    fn try_from(view: ArrayView<'_, T, D>) -> Result<Self> {
        Self::try_from(&view)
    }
}

fn dimension<D: Dimension>(spec: &TensorSpec) -> Result<D> {
    let rank = spec.shape().len();
    if let Some(asked) = D::NDIM.filter(|&asked| asked != rank) {
        return Err(Error::invalid(format!(
            "{spec} has {rank} dimensions, not {asked}; reshape it, or view it with IxDyn"
        )));
    }
    let mut dimension = D::zeros(rank);
    for (axis, &size) in spec.shape().iter().enumerate() {
        dimension[axis] = size;
    }
    Ok(dimension)
}

fn bad_shape(error: ShapeError) -> Error {
    Error::invalid(format!("ndarray refused the tensor's shape: {error}")).with_source(error)
}
