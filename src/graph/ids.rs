//! Arrays of ids and offsets, and the rules that graphs and subgraphs share.

use std::ops::{Deref, Range};

use crate::{DType, Error, Result, Tensor, TensorMut, TensorSpec};

/// A one-dimensional `i64` tensor in host memory, with the name that errors give it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Ids {
    name: &'static str,
    tensor: Tensor,
}

impl Ids {
    pub(super) fn new(name: &'static str, tensor: Tensor) -> Result<Self> {
        if tensor.dtype() != DType::I64 || tensor.shape().len() != 1 {
            let spec = tensor.spec();
            return Err(Error::invalid(format!("{name} must be i64 of one dimension, not {spec}")));
        }
        tensor.as_bytes()?;
        Ok(Self { name, tensor })
    }

    /// `len` ids, all of which `fill` must write.
    pub(super) fn build(
        name: &'static str,
        len: usize,
        fill: impl FnOnce(&mut [i64]),
    ) -> Result<Self> {
        let mut tensor = TensorMut::to_overwrite(TensorSpec::new(DType::I64, &[len])?)?;
        fill(tensor.as_mut_slice()?);
        Ok(Self { name, tensor: tensor.freeze() })
    }

    pub(super) fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The span from offset `at` to the next, once `check_offsets` has passed.
    pub(super) fn span(&self, at: usize) -> Range<usize> {
        self[at] as usize..self[at + 1] as usize
    }

    pub(super) fn check_len(&self, len: usize, each: &str) -> Result<()> {
        let (name, found) = (self.name, self.len());
        if found != len {
            return Err(Error::invalid(format!(
                "{name} must have {len} entries, {each}, not {found}"
            )));
        }
        Ok(())
    }

    /// Checks that the entries rise from 0 to `total`, the number of `what`.
    pub(super) fn check_offsets(&self, total: usize, what: &str) -> Result<()> {
        let (name, offsets) = (self.name, &**self);
        if offsets.first() != Some(&0) {
            return Err(Error::invalid(format!("{name} must start with 0")));
        }
        if !offsets.is_sorted() {
            let at = offsets.windows(2).take_while(|pair| pair[0] <= pair[1]).count();
            let (from, to) = (offsets[at], offsets[at + 1]);
            return Err(Error::invalid(format!(
                "{name} must never fall, but goes from {from} to {to} at position {}",
                at + 1
            )));
        }
        match offsets[offsets.len() - 1] {
            last if last as u64 == total as u64 => Ok(()),
            last => Err(Error::invalid(format!(
                "{name} must end with the number of {what}, {total}, not {last}"
            ))),
        }
    }

    /// Checks that the entries at `places` are in `allowed`, which is `what`.
    pub(super) fn check_within(
        &self,
        places: Range<usize>,
        allowed: Range<i64>,
        what: &str,
    ) -> Result<()> {
        check_within(self.name, &self[..places.end], places.start, allowed, what)
    }

    /// Checks that the entries at `places` are those same numbers, each once, in any order.
    pub(super) fn check_permutation(&self, places: Range<usize>, what: &str) -> Result<()> {
        let (part, first) = (&self[places.clone()], places.start as i64);
        if part.iter().zip(first..).fold(0, |differ, (id, place)| differ | (id ^ place)) == 0 {
            return Ok(());
        }
        self.check_within(places.clone(), first..places.end as i64, what)?;
        let mut seen = vec![0_u64; part.len().div_ceil(64)];
        for (&id, place) in part.iter().zip(places) {
            let (word, bit) = (&mut seen[(id - first) as usize / 64], 1 << ((id - first) % 64));
            if *word & bit != 0 {
                let name = self.name;
                return Err(Error::invalid(format!(
                    "{name} must not repeat, but {name}[{place}] is {id} again"
                )));
            }
            *word |= bit;
        }
        Ok(())
    }
}

impl Deref for Ids {
    type Target = [i64];

    #[inline]
    fn deref(&self) -> &[i64] {
        self.tensor.as_slice().expect("the dtype and the memory were checked")
    }
}

/// Checks that `ids`, from position `start` on, are in `allowed`, which is `what`.
pub(super) fn check_within(
    name: &str,
    ids: &[i64],
    start: usize,
    allowed: Range<i64>,
    what: &str,
) -> Result<()> {
    // Sign bits and no early exit, so that it vectorises even without 64-bit comparisons.
    let (low, high) = (allowed.start, allowed.end - 1);
    let signs = |id: &i64| id.wrapping_sub(low) | high.wrapping_sub(*id);
    if ids[start..].iter().map(signs).fold(0, |all, signs| all | signs) >= 0 {
        return Ok(());
    }
    match (start..ids.len()).find(|&place| !allowed.contains(&ids[place])) {
        None => Ok(()),
        Some(place) => Err(Error::invalid(format!(
            "{name}[{place}] is {}, but must be {what}, in {allowed:?}",
            ids[place]
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_range_check_agrees_with_the_plain_one_at_the_extremes() {
        let values = [i64::MIN, i64::MIN + 1, -2, -1, 0, 4, 5, i64::MAX - 1, i64::MAX];
        for allowed in [0..0, 0..5, -1..0, -1..5, 4..5, 0..i64::MAX, -1..i64::MAX] {
            for id in values {
                let passed = check_within("ids", &[id], 0, allowed.clone(), "").is_ok();
                assert_eq!(passed, allowed.contains(&id), "{id} in {allowed:?}");
            }
        }
    }
}
