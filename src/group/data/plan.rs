//! Which elements go where in each kind of operation, as one member sees it.
//!
//! Members are numbered from 0 here, in rank order.

use std::ops::Range;

use super::{flattened::Flattened, shares};
use crate::TensorSpec;

/// If a member would send at most this many bytes by sending its whole input to every other, it does
/// that and saves a step. They take 5 ms at 400 Mbit/s, which is less than a step between sites.
const DIRECT_BYTES: usize = 256 << 10;

pub(in crate::group) struct Plan {
    /// The elements of the input that go to each member as parts, this member included.
    pub(super) sends: Vec<Range<usize>>,
    pub(super) intakes: Vec<Intake>,
    /// The elements of the output whose results come from each member.
    pub(super) results: Vec<Range<usize>>,
    pub(super) output: Output,
}

/// Elements that this member owns.
pub(super) struct Intake {
    pub(super) elements: Range<usize>,
    /// Who sends parts of them.
    pub(super) sources: Vec<usize>,
    /// The other members that want the result.
    pub(super) sinks: Vec<usize>,
}

pub(super) enum Output {
    None,
    /// The input's own tensors.
    InPlace,
    New(Vec<TensorSpec>),
    /// The tensors that each member's call announces, one member after another.
    Announced,
}

/// Who takes part in an operation that has owners.
struct Roles {
    me: usize,
    count: usize,
    sources: Vec<usize>,
    sinks: Vec<usize>,
}

impl Plan {
    /// Whether owners divide `input` among them. If not, it goes straight to all who want it.
    pub(in crate::group) fn has_shares(count: usize, input: &Flattened) -> bool {
        count > 2 && input.byte_len() > DIRECT_BYTES / (count - 1)
    }

    /// `rates` has one for each member. They matter only if the input [has shares](Self::has_shares).
    pub(in crate::group) fn all_reduce(me: usize, rates: &[u64], input: &Flattened) -> Self {
        let count = rates.len();
        let roles = Roles { me, count, sources: (0..count).collect(), sinks: (0..count).collect() };
        roles.plan(input, || shares::weights(rates))
    }

    pub(in crate::group) fn reduce(
        me: usize,
        count: usize,
        root: usize,
        input: &Flattened,
    ) -> Self {
        let roles = Roles { me, count, sources: (0..count).collect(), sinks: vec![root] };
        roles.plan(input, || all_but(root, count))
    }

    /// If it `rounds`, the root takes the result too, so that it ends with the same bits.
    pub(in crate::group) fn broadcast(
        me: usize,
        count: usize,
        root: usize,
        rounds: bool,
        input: &Flattened,
    ) -> Self {
        let sinks = (0..count).filter(|&member| rounds || member != root).collect();
        Roles { me, count, sources: vec![root], sinks }.plan(input, || all_but(root, count))
    }

    /// Each member is sent some of the input's `tensors`, and combines them with the others'.
    pub(in crate::group) fn reduce_scatter(
        me: usize,
        tensors: &[Range<usize>],
        input: &Flattened,
    ) -> Self {
        let specs = input.specs()[tensors[me].clone()].to_vec();
        let elements = 0..input.elements_of(tensors[me].clone()).len();
        let intake = Intake { elements, sources: (0..tensors.len()).collect(), sinks: Vec::new() };
        Self { intakes: vec![intake], output: Output::New(specs), ..Self::deliver(tensors, input) }
    }

    /// Each member is sent some of the input's `tensors`, and keeps all that it is sent.
    pub(in crate::group) fn deliver(tensors: &[Range<usize>], input: &Flattened) -> Self {
        let sends = tensors.iter().map(|tensors| input.elements_of(tensors.clone())).collect();
        Self { sends, output: Output::Announced, ..Self::nothing(tensors.len()) }
    }

    /// Each of `holders` sends an even slice of the input to each of `newcomers`.
    pub(in crate::group) fn copy_state(
        me: usize,
        count: usize,
        holders: &[usize],
        newcomers: &[usize],
        input: &Flattened,
    ) -> Self {
        let mut plan = Self::nothing(count);
        let slices = shares::split(input.all().len(), &vec![1.0; holders.len()]);
        for (&holder, slice) in holders.iter().zip(slices) {
            if holder == me {
                newcomers.iter().for_each(|&newcomer| plan.sends[newcomer] = slice.clone());
            } else if newcomers.contains(&me) {
                plan.intakes.push(Intake::from_one(holder, slice));
                plan.output = Output::InPlace;
            }
        }
        plan
    }

    pub(in crate::group) fn nothing(count: usize) -> Self {
        let none = vec![0..0; count];
        Self { sends: none.clone(), intakes: Vec::new(), results: none, output: Output::None }
    }
}

impl Intake {
    pub(super) fn from_one(source: usize, elements: Range<usize>) -> Self {
        Self { elements, sources: vec![source], sinks: Vec::new() }
    }
}

impl Roles {
    fn plan(self, input: &Flattened, weights: impl FnOnce() -> Vec<f64>) -> Plan {
        let Self { me, count, sources, mut sinks } = self;
        let mut plan = Plan::nothing(count);
        let is_sink = sinks.contains(&me);
        let mut owned = vec![0..0; count];
        if Plan::has_shares(count, input) {
            owned = shares::split(input.all().len(), &weights());
            sinks.retain(|&sink| sink != me);
            if is_sink {
                plan.results = owned.clone();
                plan.results[me] = 0..0;
            }
        } else {
            // Each sink owns everything, and works the result out for itself.
            sinks.drain(..).for_each(|sink| owned[sink] = input.all());
        }
        if is_sink {
            plan.output = Output::InPlace;
        }
        let elements = owned[me].clone();
        if sources.contains(&me) {
            plan.sends = owned;
        }
        plan.intakes.push(Intake { elements, sources, sinks });
        plan
    }
}

/// The root's link carries the whole tensor once in any case, so it owns nothing.
fn all_but(root: usize, count: usize) -> Vec<f64> {
    (0..count).map(|member| if member == root { 0.0 } else { 1.0 }).collect()
}
