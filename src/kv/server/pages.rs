//! Rows in memory that grows, and that never copies more than a little of itself to do so.

use crate::{Result, TensorMut, TensorSpec};

/// A page has at most this size, unless one row is larger. It is several of the system's huge pages.
const PAGE_BYTES: usize = 8 << 20;

/// Every page has the same number of rows, a power of two. The first doubles until it has them, so
/// that a small table is small.
#[derive(Debug)]
pub(super) struct Pages {
    /// With no rows.
    spec: TensorSpec,
    width: usize,
    /// A whole page has `1 << shift` rows.
    shift: u32,
    capacity: usize,
    pages: Vec<TensorMut>,
}

impl Pages {
    pub(super) fn new(spec: TensorSpec) -> Self {
        let width = spec.row_bytes();
        let shift = (PAGE_BYTES / width).max(1).ilog2();
        Self { spec, width, shift, capacity: 0, pages: Vec::new() }
    }

    pub(super) fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Makes room for `rows` in all. New rows hold zeros.
    pub(super) fn reserve(&mut self, rows: usize) -> Result<()> {
        let whole = 1 << self.shift;
        if self.capacity < rows.min(whole) {
            let capacity = rows.min(whole).next_power_of_two();
            let mut first = TensorMut::zeroed(self.spec.with_rows(capacity)?)?;
            if let Some(old) = self.pages.pop() {
                first.bytes_mut()[..old.bytes().len()].copy_from_slice(old.bytes());
            }
            self.pages.push(first);
            self.capacity = capacity;
        }
        while self.capacity < rows {
            self.pages.push(TensorMut::zeroed(self.spec.with_rows(whole)?)?);
            self.capacity += whole;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn row(&self, row: usize) -> &[u8] {
        &self.pages[row >> self.shift].bytes()[self.offset(row)..][..self.width]
    }

    #[inline]
    pub(super) fn row_mut(&mut self, row: usize) -> &mut [u8] {
        let offset = self.offset(row);
        &mut self.pages[row >> self.shift].bytes_mut()[offset..][..self.width]
    }

    pub(super) fn into_tensors(self) -> Vec<TensorMut> {
        self.pages
    }

    #[inline]
    fn offset(&self, row: usize) -> usize {
        (row & ((1 << self.shift) - 1)) * self.width
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn rows_keep_their_bytes_while_the_first_page_doubles_and_others_are_added() {
        for width in [PAGE_BYTES / 5, PAGE_BYTES + 1] {
            let mut pages = Pages::new(TensorSpec::new(DType::U8, &[0, width]).unwrap());
            for row in 0..9 {
                pages.reserve(row + 1).unwrap();
                assert_eq!(pages.row(row)[width - 1], 0);
                pages.row_mut(row)[width - 1] = row as u8 + 1;
            }
            assert!((0..9).all(|row| pages.row(row)[width - 1] == row as u8 + 1));
        }
    }
}
