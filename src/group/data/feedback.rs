//! Error feedback: what rounding lost in one operation is added to the next one's input.
//!
//! A member keeps one *residual* for each element. What it loses as an owner, in rounding a sum,
//! goes into the same residual as what it loses as a sender. So nothing has to move or be reset
//! when shares or members change.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{flattened::Flattened, reduce::fold_in};
use crate::{DType, Error, Result, Tensor, TensorMut, TensorSpec, sync::lock};

/// *Error feedback* for one list of tensors: what a lossy encoding has rounded off their sums and
/// means, to be added to the next one. So errors do not pile up over the steps of training.
///
/// Make one before the first step, and pass it to [`Group::with_feedback`](crate::group::Group::with_feedback).
/// Its clones share it. It keeps 4 bytes for each element, and as many again during an operation.
#[derive(Clone, Default)]
pub struct Feedback(Arc<Mutex<Option<Kept>>>);

/// As the last operation that counted left them.
#[derive(Clone)]
struct Kept {
    tensors: Arc<Flattened>,
    residuals: Tensor,
}

/// The residuals before and after one attempt at an operation.
pub(in crate::group) struct Residuals {
    feedback: Feedback,
    tensors: Arc<Flattened>,
    before: Option<Tensor>,
    after: TensorMut,
}

impl Feedback {
    /// Feedback with nothing rounded off yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails if an operation on other tensors than `specs` has counted.
    pub(in crate::group) fn check(&self, specs: &[TensorSpec]) -> Result<()> {
        if lock(&self.0).as_ref().is_none_or(|kept| kept.tensors.specs() == specs) {
            return Ok(());
        }
        Err(Error::invalid(
            "this is the feedback of other tensors; make a Feedback for each list of tensors",
        ))
    }

    pub(in crate::group) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn begin(&self, tensors: &Arc<Flattened>) -> Result<Residuals> {
        // Two unlike calls both pass the check if neither has counted yet.
        let kept = lock(&self.0).clone().filter(|kept| kept.tensors.specs() == tensors.specs());
        Ok(Residuals {
            feedback: self.clone(),
            tensors: tensors.clone(),
            before: kept.map(|kept| kept.residuals),
            after: TensorMut::zeros(DType::F32, &[tensors.all().len()])?,
        })
    }
}

impl fmt::Debug for Feedback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feedback").finish_non_exhaustive()
    }
}

impl Residuals {
    /// Adds what earlier operations lost to `values`, which are those of `elements`.
    pub(super) fn correct(&self, elements: Range<usize>, values: &mut [f32]) -> Result<()> {
        if let Some(before) = &self.before {
            fold_in(values, &before.as_slice::<f32>()?[elements], |value, lost| value + lost);
        }
        Ok(())
    }

    /// Notes that this member's part of `elements` lost `lost`. It may be told more than once.
    pub(super) fn set(&mut self, elements: Range<usize>, lost: &[f32]) -> Result<()> {
        self.after.as_mut_slice::<f32>()?[elements].copy_from_slice(lost);
        Ok(())
    }

    /// Notes that the result for `elements` lost `lost`, which is `scale` times that in one part.
    pub(super) fn add(&mut self, elements: Range<usize>, lost: &[f32], scale: f32) -> Result<()> {
        let after = &mut self.after.as_mut_slice::<f32>()?[elements];
        fold_in(after, lost, |residual, lost| residual + lost * scale);
        Ok(())
    }

    /// The operation has counted.
    pub(in crate::group) fn keep(self) {
        let kept = Kept { tensors: self.tensors, residuals: self.after.freeze() };
        let _replaced = lock(&self.feedback.0).replace(kept);
    }
}
