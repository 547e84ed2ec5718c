//! Exchanges that are joined to each other with no network between them.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use super::{Exchange, Part, Plan, ReduceOp, SharedTensors, Source, Treatment};
use crate::{Encoding, ErrorKind, Tensor, TensorMut, sync::lock};

const LEN: usize = 1_000_003;

/// The member `me` of `count`, whose elements are their own numbers times `me + 1`.
fn summing(me: usize, count: usize) -> (Exchange, SharedTensors) {
    let values = Vec::from_iter((0..LEN).map(|index| (index * (me + 1)) as u32));
    let tensors = Arc::new(Mutex::new(vec![TensorMut::from_vec(&[LEN], values).unwrap()]));
    let source = Source::lent(tensors.clone());
    let plan = Plan::all_reduce(me, &vec![0; count], &source.flattened);
    let treatment = Treatment {
        reduction: Some(ReduceOp::Sum),
        encoding: Encoding::Exact,
        feedback: None,
        keeps_input: false,
    };
    let mut exchange = Exchange::new(me, plan, source, treatment).unwrap();
    exchange.open(&[]).unwrap();
    (exchange, tensors)
}

fn no_parts(count: usize) -> Vec<VecDeque<Part>> {
    (0..count).map(|_| VecDeque::new()).collect()
}

#[test]
fn members_that_cut_parts_to_different_lengths_get_the_same_sum_and_all_their_credit() {
    for count in [2, 3] {
        let (mut members, tensors): (Vec<_>, Vec<_>) =
            (0..count).map(|me| summing(me, count)).unzip();
        let mut parts = Vec::from_iter((0..count).map(|_| no_parts(count)));
        let mut owed = 0;
        for turn in 0..1000 {
            let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
            for (from, to) in pairs.filter(|(from, to)| from != to) {
                let shares_memory = (turn + from) % 3 != 0;
                if let Some(payload) = members[from].next_part(to, shares_memory).unwrap() {
                    parts[to][from].push_back(Part { payload, cost: 1 });
                    owed += 1;
                }
                members[to].combine_one(&mut parts[to], |_, cost| owed -= cost).unwrap();
                if let Some(result) = members[from].next_result(to) {
                    members[to].take_result(from, result).unwrap();
                }
            }
        }
        assert!(members.iter().all(Exchange::is_done));
        assert_eq!(owed, 0);
        let sum = Vec::from_iter((0..LEN).map(|index| (index * count * (count + 1) / 2) as u32));
        for tensors in tensors {
            assert!(lock(&tensors)[0].as_mut_slice::<u32>().unwrap() == sum);
        }
    }
}

#[test]
fn a_part_that_is_empty_or_of_another_dtype_or_shape_is_refused() {
    let matrix = Tensor::from_vec(&[2, 4], vec![0u32; 8]).unwrap();
    for payload in [Tensor::from(vec![0u32; 0]), vec![0u8; 64].into(), vec![0u64; 3].into(), matrix]
    {
        let (mut owner, _) = summing(0, 3);
        let mut parts = no_parts(3);
        parts[1].push_back(Part { payload, cost: 1 });
        parts[2].push_back(Part { payload: vec![0u32; 4].into(), cost: 1 });
        let error = owner.combine_one(&mut parts, |_, _| {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}
