//! A tensor as a table: rows along its first dimension, addressed by id.

use smallvec::SmallVec;

use super::{Tensor, TensorSpec};
use crate::{Error, Result};

impl TensorSpec {
    /// The size of one row. A scalar counts as its one element.
    pub(crate) fn row_bytes(&self) -> usize {
        self.shape().iter().skip(1).product::<usize>() * self.dtype().size()
    }

    /// The spec of `count` rows of this table.
    pub(crate) fn with_rows(&self, count: usize) -> Result<TensorSpec> {
        self.row_count()?;
        let mut shape = SmallVec::<[usize; 4]>::from_slice(self.shape());
        shape[0] = count;
        Self::new(self.dtype(), &shape)
    }

    /// Checks that every id names a row, after which `id as usize` is exact.
    pub(crate) fn check_ids(&self, ids: &[i64]) -> Result<()> {
        let count = self.row_count()?;
        match ids.iter().position(|&id| !usize::try_from(id).is_ok_and(|row| row < count)) {
            None => Ok(()),
            Some(place) => Err(Error::invalid(format!(
                "id {} at position {place} is not a row of {self}; use ids in 0..{count}",
                ids[place]
            ))),
        }
    }

    /// Checks that `rows` holds exactly `count` rows of this table.
    pub(crate) fn check_rows(&self, count: usize, rows: &Tensor) -> Result<()> {
        let (needed, given) = (self.with_rows(count)?, rows.spec());
        if *given == needed {
            return Ok(());
        }
        let wrong = if given.dtype() == needed.dtype() { "shape" } else { "dtype" };
        Err(Error::invalid(format!(
            "the rows {given} have the wrong {wrong}; for {count} ids of {self}, pass {needed}"
        )))
    }

    fn row_count(&self) -> Result<usize> {
        self.shape().first().copied().ok_or_else(|| {
            Error::invalid(format!("the scalar {self} has no rows; give it a dimension"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, ErrorKind};

    fn spec(shape: &[usize]) -> TensorSpec {
        TensorSpec::new(DType::F32, shape).unwrap()
    }

    #[test]
    fn rows_run_along_the_first_dimension() {
        assert_eq!(spec(&[0, 2, 3]).row_bytes(), 24);
        assert_eq!(spec(&[5]).row_bytes(), 4);
        assert_eq!(spec(&[5, 3]).with_rows(0).unwrap(), spec(&[0, 3]));
        assert_eq!(spec(&[5]).with_rows(usize::MAX).unwrap_err().kind(), ErrorKind::TooLarge);
        assert!(spec(&[]).with_rows(1).is_err());
        assert!(spec(&[]).check_ids(&[]).is_err());
    }

    #[test]
    fn a_bad_id_is_named() {
        spec(&[5]).check_ids(&[0, 4, 4]).unwrap();
        for id in [-1, 5, i64::MAX, i64::MIN] {
            let error = spec(&[5]).check_ids(&[0, id]).unwrap_err().to_string();
            assert!(error.contains(&format!("id {id} at position 1")), "{error}");
        }
    }

    #[test]
    fn a_bad_dtype_or_shape_is_named() {
        let check = |dtype, shape: &[usize]| {
            spec(&[5, 3]).check_rows(2, &Tensor::zeros(dtype, shape).unwrap())
        };
        check(DType::F32, &[2, 3]).unwrap();
        for (dtype, shape, text) in [
            (DType::I32, [2, 3], "i32[2, 3] have the wrong dtype"),
            (DType::F32, [3, 2], "f32[3, 2] have the wrong shape"),
        ] {
            assert!(check(dtype, &shape).unwrap_err().to_string().contains(text));
        }
    }
}
