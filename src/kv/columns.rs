//! The arrays that a shard keeps: its values, and the state of its rule.

use std::ops::Range;

use super::{
    number::{Number, with_number},
    spec::{Definition, Rule},
};
use crate::{DType, Element, Error, Result, TensorSpec};

/// In a table of half precision, how many times each row has been updated, modulo 2^16. It decides
/// which way the next update is rounded.
pub(super) const ROUNDING: &str = "rounding";

impl Definition {
    /// The name and spec of each column of the shard that holds `rows`, after checking that there
    /// can be one. The values come first, and an optimizer's state has PyTorch's names.
    pub(crate) fn columns(&self, rows: &Range<usize>) -> Result<Vec<(&'static str, TensorSpec)>> {
        let whole = self.check()?;
        if rows.start > rows.end || rows.end > whole.shape()[0] {
            return Err(Error::invalid(format!("rows {rows:?} are not in a table of {whole}")));
        }
        let values = whole.with_rows(rows.len())?;
        let state_dtype = with_number!(self.dtype, T => <T as Number>::State::DTYPE);
        let for_each_element = || TensorSpec::new(state_dtype, values.shape());
        let for_each_row = |dtype| TensorSpec::new(dtype, &[rows.len()]);

        let mut columns = vec![("values", values.clone())];
        match self.rule {
            Rule::Adagrad { .. } => columns.push(("sum", for_each_element()?)),
            Rule::Adam { .. } => columns.extend([
                ("exp_avg", for_each_element()?),
                ("exp_avg_sq", for_each_element()?),
                ("step", for_each_row(DType::I64)?),
            ]),
            _ => {}
        }
        let accumulates = self.rule == Rule::Add || self.rule.is_optimizer();
        if accumulates && matches!(self.dtype, DType::F16 | DType::BF16) {
            columns.push((ROUNDING, for_each_row(DType::U16)?));
        }
        Ok(columns)
    }
}
