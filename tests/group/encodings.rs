//! Lossy encodings and error feedback.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tensorduct::half::bf16;

use super::*;

/// Close to standard normal.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| (0..3).map(|_| rng.random_range(-1.0..1.0)).sum()).collect()
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let squares = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2));
    (squares.sum::<f32>() / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// The error of the sum of `rounds` means, as the member of rank 0 sees it.
async fn error_of_summed_means(groups: &[Group], len: usize, rounds: u64) -> f32 {
    let (mut found, mut expected) = (vec![0.0; len], vec![0.0; len]);
    for round in 0..rounds {
        let own = |rank: u32| noise(round * 100 + u64::from(rank), len);
        let means = on_all(groups, async |group, rank| {
            let mut mean = tensor(own(rank));
            group.all_reduce(&mut mean, ReduceOp::Mean).await.unwrap();
            values::<f32>(&mut mean)
        });
        let means = means.await;
        assert!(means.iter().all(|mean| *mean == means[0]), "the members' bits differ");
        found.iter_mut().zip(&means[0]).for_each(|(sum, mean)| *sum += mean);
        for rank in groups[0].ranks() {
            let share = own(rank).into_iter().map(|value| value / groups.len() as f32);
            expected.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
        }
    }
    relative_error(&found, &expected)
}

fn lossy(groups: &[Group], encoding: Encoding) -> Vec<Group> {
    groups.iter().map(|group| group.with_encoding(encoding)).collect()
}

#[tokio::test(start_paused = true)]
async fn each_encoding_sends_fewer_bytes_within_its_error() {
    let cluster = cluster();
    let groups = fixed(&cluster, 4).await;
    let mut exact_packets = 0;
    for (encoding, most_error, most_packets) in [
        (Encoding::Exact, 1e-6, 1.0),
        (Encoding::F16, 0.0005, 0.6),
        (Encoding::BF16, 0.004, 0.6),
        (Encoding::Int8, 0.012, 0.35),
    ] {
        let before = cluster.network().counts().offered;
        assert!(error_of_summed_means(&lossy(&groups, encoding), 4 * LARGE, 1).await < most_error);
        let packets = cluster.network().counts().offered - before;
        exact_packets = exact_packets.max(packets);
        assert!(packets as f32 <= exact_packets as f32 * most_packets, "{encoding}: {packets}");
    }
}

#[tokio::test(start_paused = true)]
async fn feedback_cuts_the_error_of_a_hundred_rounds_to_under_a_fifth() {
    for (groups, len) in [(fixed(&cluster(), 4).await, 25_000), (elastic(&cluster(), 3).await, 999)]
    {
        let without = lossy(&groups, Encoding::Int8);
        let with =
            Vec::from_iter(without.iter().map(|group| group.with_feedback(&Feedback::new())));
        let errors = [
            error_of_summed_means(&with, len, 100).await,
            error_of_summed_means(&without, len, 100).await,
        ];
        assert!(errors[0] * 5.0 < errors[1], "{errors:?}");
    }
}

/// Each sum of 0.3 beside 127 is rounded to a whole number, so the residuals show in the results.
#[tokio::test(start_paused = true)]
async fn residuals_change_only_when_an_operation_counts() {
    let cluster = cluster();
    let groups = lossy(&elastic(&cluster, 3).await, Encoding::Int8);
    let totals = on_all(&groups[..2], async |group, rank| {
        let group = group.with_feedback(&Feedback::new());
        let mut totals = Vec::new();
        // The first is tried twice, as rank 2 dies. The second fails, since the calls differ.
        for op in [ReduceOp::Sum, [ReduceOp::Sum, ReduceOp::Mean][rank as usize], ReduceOp::Sum] {
            let mut own = tensor(if rank == 0 { [127.0, 0.3_f32] } else { [0.0; 2] });
            let call = group.all_reduce(&mut own, op);
            sleep(ms(100)).await;
            kill(&cluster, 2);
            let counted = call.await.is_ok();
            totals.push(counted.then(|| values::<f32>(&mut own)[1]));
        }
        let other = group.all_reduce(&mut tensor([0.0_f32]), ReduceOp::Sum).await;
        fails(other, ErrorKind::InvalidInput, &["feedback of other tensors"]);
        totals
    });
    assert_eq!(totals.await, [[Some(0.0), None, Some(1.0)]; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_nan_does_not_spoil_later_sums_with_feedback() {
    on_all(&lossy(&fixed(&cluster(), 3).await, Encoding::F16), async |group, _| {
        let group = group.with_feedback(&Feedback::new());
        let mut first =
            tensor((0..LARGE).map(|index| [f32::NAN, 60_000.0, f32::INFINITY][index % 3]));
        let mut second = tensor(vec![1.0_f32; LARGE]);
        let calls = [&mut first, &mut second].map(|own| group.all_reduce(own, ReduceOp::Sum));
        assert!(join_all(calls).await.iter().all(Result::is_ok));
        assert!(values::<f32>(&mut first).iter().all(|value| !value.is_finite()));
        assert!(values::<f32>(&mut second) == vec![3.0; LARGE]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_other_operations_round_alike_on_all_members() {
    let groups = lossy(&fixed(&cluster(), 3).await, Encoding::Int8);
    for len in [300, LARGE] {
        let own = |rank: u32| noise(rank.into(), len);
        let results = on_all(&groups, async |group, rank| {
            let mut copy = tensor(own(rank).into_iter().map(bf16::from_f32));
            group.broadcast(&mut copy, 1).await.unwrap();
            let copy = Vec::from_iter(values(&mut copy).into_iter().map(bf16::to_f32));
            let gathered = received::<f32>(group.all_gather(Tensor::from(own(rank))).await);
            assert!(
                relative_error(&copy, &own(1)) < 0.01
                    && relative_error(&gathered[2], &own(2)) < 0.01
            );

            let parts = (0..3).map(|to| Tensor::from(own(to)));
            let mean = received::<f32>(group.reduce_scatter(parts, ReduceOp::Mean).await);
            let mut greatest = tensor(own(0));
            group.reduce(&mut greatest, ReduceOp::Max, 2).await.unwrap();
            assert!(relative_error(&mean[0], &own(rank)) < 0.01);
            assert!(relative_error(&values(&mut greatest), &own(0)) < 0.01);
            (copy, gathered)
        });
        let results = results.await;
        assert!(results.iter().all(|result| *result == results[0]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_call_that_fails_does_not_bind_the_feedback_to_its_shape() {
    on_all(&lossy(&fixed(&cluster(), 2).await, Encoding::Int8), async |group, rank| {
        let group = group.with_feedback(&Feedback::new());
        let unlike =
            group.all_reduce(&mut tensor(input(rank, 3 + rank as usize)), ReduceOp::Sum).await;
        fails(unlike, ErrorKind::InvalidInput, &["differ"]);
        group.all_reduce(&mut tensor(input(rank, 3)), ReduceOp::Sum).await.unwrap();
    })
    .await;
}
