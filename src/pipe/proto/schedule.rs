//! The order in which pipes get to send.

use std::collections::VecDeque;

use super::{effects::Effects, outgoing::Stripe, pipe::PipeState};

/// The pipes that have something to send, by number.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    with_frames: Vec<u64>,
    /// These take turns, one stripe at a time.
    with_stripes: VecDeque<u64>,
    /// Stripes that a lane took and may not have delivered. They go before any other.
    pub(super) returned: VecDeque<Stripe>,
}

/// Which of the schedule's lists a pipe is in, so that it is in each at most once.
#[derive(Debug, Default)]
pub(super) struct Listed {
    pub(super) for_frames: bool,
    pub(super) for_stripes: bool,
}

impl Schedule {
    /// Lists pipe `id` for whatever it has to send, and asks for those who send it to be woken.
    pub(super) fn add(
        &mut self,
        id: u64,
        pipe: &PipeState,
        listed: &mut Listed,
        effects: &mut Effects,
    ) {
        if !listed.for_frames && pipe.has_frames() {
            listed.for_frames = true;
            self.with_frames.push(id);
            effects.wake_driver = true;
        }
        if !listed.for_stripes && pipe.has_stripes() {
            listed.for_stripes = true;
            self.with_stripes.push_back(id);
            effects.wake_driver = true;
            effects.wake_lanes = true;
        }
    }

    /// Moves the pipes that have frames to `ids`. Each stays listed until its frames are taken.
    pub(super) fn drain_with_frames(&mut self, ids: &mut Vec<u64>) {
        ids.append(&mut self.with_frames);
    }

    /// The pipe whose turn it is to send a stripe.
    pub(super) fn next_turn(&mut self) -> Option<u64> {
        self.with_stripes.pop_front()
    }

    /// Puts a pipe that has had its turn at the back of the line, if it has more stripes.
    ///
    /// Nobody is woken: every connection that had room was woken when the pipe joined the line.
    pub(super) fn end_turn(&mut self, id: u64, pipe: &PipeState, listed: &mut Listed) {
        listed.for_stripes = pipe.has_stripes();
        if listed.for_stripes {
            self.with_stripes.push_back(id);
        }
    }
}
