//! Lets a call take one tensor or many.

/// The tensors that an operation reads: one [`Tensor`](crate::Tensor), or any list of them.
pub trait Tensors: sealed::Read {}

/// The tensors that an operation writes in place: one `&mut` [`TensorMut`](crate::TensorMut), or any
/// list of those, such as `[&mut a, &mut b]` or `&mut Vec<TensorMut>`.
pub trait TensorsMut<'a>: sealed::Write<'a> {}

impl<T: sealed::Read> Tensors for T {}
impl<'a, T: sealed::Write<'a>> TensorsMut<'a> for T {}

mod sealed {
    use crate::{Tensor, TensorMut};

    pub trait Read {
        fn into_vec(self) -> Vec<Tensor>;
    }

    pub trait Write<'a> {
        fn into_vec(self) -> Vec<&'a mut TensorMut>;
    }

    impl Read for Tensor {
        fn into_vec(self) -> Vec<Tensor> {
            vec![self]
        }
    }

    impl<I: IntoIterator<Item = Tensor>> Read for I {
        fn into_vec(self) -> Vec<Tensor> {
            self.into_iter().collect()
        }
    }

    impl<'a> Write<'a> for &'a mut TensorMut {
        fn into_vec(self) -> Vec<&'a mut TensorMut> {
            vec![self]
        }
    }

    impl<'a, I: IntoIterator<Item = &'a mut TensorMut>> Write<'a> for I {
        fn into_vec(self) -> Vec<&'a mut TensorMut> {
            self.into_iter().collect()
        }
    }
}
