//! The buffers that a reader has posted for its next messages.

use std::collections::VecDeque;

use crate::{Descriptor, Error, TensorMut};

/// Sets of buffers, one set for each of a pipe's next messages, in order.
///
/// A set is *matched* once its message has been announced and is seen to fit it. Matching stops at
/// the first message that does not fit, so that no later message takes that one's place.
#[derive(Debug, Default)]
pub(super) struct Posted {
    /// For the first messages in the pipe's queue. An entry is `None` once its message is landing
    /// in its buffers.
    matched: VecDeque<Option<Vec<TensorMut>>>,
    /// For the messages after those.
    waiting: VecDeque<Vec<TensorMut>>,
}

impl Posted {
    pub(super) fn push(&mut self, buffers: Vec<TensorMut>) {
        self.waiting.push_back(buffers);
    }

    /// Puts `buffers`, which fit the first message, in the place of any that it had. Returns those.
    pub(super) fn set_first(&mut self, buffers: Vec<TensorMut>) -> Option<Vec<TensorMut>> {
        match self.matched.front_mut() {
            Some(first) => first.replace(buffers),
            None => {
                self.waiting.push_front(buffers);
                None
            }
        }
    }

    /// How many sets there are, matched or not.
    pub(super) fn len(&self) -> usize {
        self.matched.len() + self.waiting.len()
    }

    /// The place in the pipe's queue of the message that the next set is for, if a set waits.
    pub(super) fn next_to_match(&self) -> Option<usize> {
        (!self.waiting.is_empty()).then_some(self.matched.len())
    }

    /// Matches the next set with its message, which has `descriptor`, if they fit.
    pub(super) fn try_match(&mut self, descriptor: &Descriptor) -> bool {
        let fits = self.waiting.front().is_some_and(|set| descriptor.check_buffers(set).is_ok());
        if fits {
            self.matched.push_back(self.waiting.pop_front());
        }
        fits
    }

    /// Why the first message, which has `descriptor`, cannot have the set that was posted for it.
    pub(super) fn first_misfit(&self, descriptor: &Descriptor) -> Option<Error> {
        let set = self.waiting.front().filter(|_| self.matched.is_empty())?;
        descriptor.check_buffers(set).err()
    }

    /// The buffers for the message at `index` in the pipe's queue to land in, if it has any.
    pub(super) fn take_for_landing(&mut self, index: usize) -> Option<Vec<TensorMut>> {
        self.matched.get_mut(index)?.take()
    }

    /// The buffers that the first message is to be copied into, if they are `wanted`.
    pub(super) fn take_first_if(
        &mut self,
        wanted: impl FnOnce(&[TensorMut]) -> bool,
    ) -> Option<Vec<TensorMut>> {
        self.matched.front_mut()?.take_if(|buffers| wanted(buffers))
    }

    /// The first message leaves the queue. Returns its buffers, unless it has landed in them.
    pub(super) fn pop(&mut self) -> Option<Vec<TensorMut>> {
        self.matched.pop_front().flatten()
    }

    /// The queued messages were dropped. The sets that none had begun to land in wait again.
    pub(super) fn unmatch(&mut self) {
        for set in std::mem::take(&mut self.matched).into_iter().rev().flatten() {
            self.waiting.push_front(set);
        }
    }

    /// Removes the sets that are not matched.
    pub(super) fn take_waiting(&mut self) -> VecDeque<Vec<TensorMut>> {
        std::mem::take(&mut self.waiting)
    }
}
