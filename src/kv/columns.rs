//! The arrays that a shard keeps: its values, and the state of its rule.

use std::ops::Range;

use super::{
    number::{Number, with_number},
    rule::Rule,
    spec::Definition,
};
use crate::{DType, Element, Error, Result, TensorSpec};

/// In a table of half precision, how many times each row has been updated, modulo 2^16. It decides
/// which way the next update is rounded.
pub(super) const ROUNDING: &str = "rounding";

/// In the file of a keyed table, each row's id, and how long ago it was used in the unit of the expiry.
pub(super) const IDS: &str = "ids";
pub(super) const IDLE: &str = "idle";

pub(super) type Columns = Vec<(&'static str, TensorSpec)>;

impl Definition {
    /// The name and spec of each column of the shard that holds `rows`, after checking that there
    /// can be one. The values come first, and an optimizer's state has PyTorch's names.
    /// A keyed table's have no rows.
    pub(crate) fn columns(&self, rows: &Range<usize>) -> Result<Columns> {
        let whole = self.check()?;
        if rows.start > rows.end || rows.end > self.span() {
            return Err(Error::invalid(format!("rows {rows:?} are not in a table of {whole}")));
        }
        self.columns_of(whole.with_rows(if self.is_keyed() { 0 } else { rows.len() })?)
    }

    /// The columns in the file of a shard that has `count` rows.
    pub(super) fn saved_columns(&self, count: usize) -> Result<Columns> {
        let mut columns = Vec::new();
        if self.is_keyed() {
            columns.push((IDS, TensorSpec::new(DType::I64, &[count])?));
        }
        if self.expiry.is_some() {
            columns.push((IDLE, TensorSpec::new(DType::I64, &[count])?));
        }
        columns.extend(self.columns_of(self.check()?.with_rows(count)?)?);
        Ok(columns)
    }

    fn columns_of(&self, values: TensorSpec) -> Result<Columns> {
        let state_dtype = with_number!(self.dtype, T => <T as Number>::State::DTYPE);
        let for_each_element = || TensorSpec::new(state_dtype, values.shape());
        let for_each_row = |dtype| TensorSpec::new(dtype, &values.shape()[..1]);

        let mut columns = vec![("values", values.clone())];
        match self.rule {
            Rule::Adagrad { .. } => columns.push(("sum", for_each_element()?)),
            Rule::RowAdagrad { .. } => columns.push(("row_sum", for_each_row(state_dtype)?)),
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
