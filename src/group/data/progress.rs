//! How far a member has got in sending to each of the others.
//!
//! An operation lasts as long as its slowest flow. Flows that share a link seldom get even shares of
//! it, and one that is left alone at the end takes many round trips to speed up. So a flow that is
//! ahead waits for the others, which keeps the link full to the end.

use super::plan::Plan;

pub(super) struct Progress(Vec<Flow>);

/// In elements, of parts and results together.
#[derive(Clone, Copy)]
struct Flow {
    total: usize,
    sent: usize,
    sent_before_last_chunk: usize,
}

impl Progress {
    pub(super) fn new(plan: &Plan) -> Self {
        let flow = |total| Flow { total, sent: 0, sent_before_last_chunk: 0 };
        let mut flows: Vec<_> = plan.sends.iter().map(|parts| flow(parts.len())).collect();
        for intake in &plan.intakes {
            intake.sinks.iter().for_each(|&sink| flows[sink].total += intake.elements.len());
        }
        Self(flows)
    }

    pub(super) fn note_chunk(&mut self, to: usize, elements: usize) {
        let flow = &mut self.0[to];
        flow.sent_before_last_chunk = flow.sent;
        flow.sent += elements;
    }

    /// Whether the flow to `to` has sent a greater share of its total than that to `other`, by more
    /// than a chunk.
    pub(super) fn is_ahead(&self, to: usize, other: usize) -> bool {
        let [ours, theirs] = [self.0[to], self.0[other]];
        ours.sent_before_last_chunk as u128 * theirs.total as u128
            > theirs.sent as u128 * ours.total as u128
    }
}
