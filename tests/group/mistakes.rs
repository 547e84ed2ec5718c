//! Calls that differ, are invalid, are late or are dropped.

use super::*;

async fn both_kinds(size: u32) -> [Vec<Group>; 2] {
    [fixed(&cluster(), size).await, elastic(&cluster(), size).await]
}

#[tokio::test(start_paused = true)]
async fn calls_that_differ_fail_for_all_showing_both_and_change_nothing() {
    for groups in both_kinds(3).await {
        for (case, words) in [
            ("shape", ["f32[150001]", "f32[150000]"]),
            ("op", ["all_reduce (sum)", "all_reduce (max)"]),
            ("kind", ["all_reduce (sum)", "broadcast (from rank 2)"]),
            ("encoding", ["encoding exact", "encoding int8"]),
            ("count", ["of f32[150001]", "of 2 tensors, of which number 1 is i32[1]"]),
        ] {
            on_all(&groups, async |group, rank| {
                let case = if rank == 2 { case } else { "" };
                let len = if case == "shape" { LARGE - 1 } else { LARGE };
                let (mut own, mut extra) = (tensor(input(rank, len)), tensor([1]));
                // The others' parts are all there long before the odd call is.
                sleep(ms(if rank == 2 { 500 } else { 0 })).await;
                let result = match case {
                    "op" => group.all_reduce(&mut own, ReduceOp::Max),
                    "kind" => group.broadcast(&mut own, 2),
                    "encoding" => {
                        group.with_encoding(Encoding::Int8).all_reduce(&mut own, ReduceOp::Sum)
                    }
                    "count" => group.all_reduce([&mut own, &mut extra], ReduceOp::Sum),
                    _ => group.all_reduce(&mut own, ReduceOp::Sum),
                };
                let error = fails(result.await, ErrorKind::InvalidInput, &words);
                assert!(error.to_string().contains("but rank 2 called"), "{error}");
                assert!(values::<f32>(&mut own) == input(rank, len));
            })
            .await;
        }
        goes_on(&groups, &[0, 1, 2]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalid_call_fails_at_once_and_still_takes_its_turn() {
    for groups in both_kinds(2).await {
        on_all(&groups, async |group, rank| {
            let invalid =
                |result, words: &[&str]| drop(fails(result, ErrorKind::InvalidInput, words));
            let (mut float, mut integer) = (tensor([1.0_f32]), tensor([1_i32]));
            let start = Instant::now();
            invalid(group.all_reduce(&mut float, ReduceOp::BitOr).await, &["no bitwise or of f32"]);
            invalid(group.all_reduce(&mut tensor([true]), ReduceOp::Mean).await, &["mean of bool"]);
            invalid(group.broadcast(&mut float, 2).await, &["no rank 2", "ranks 0 and 1"]);
            invalid(group.all_to_all(Tensor::from(vec![1])).await, &["each of the 2 members"]);
            invalid(group.sync([("a", &mut float), ("a", &mut integer)]).await, &["\"a\" twice"]);
            let marked = Tensor::from(vec![1.0_f32]).with_encoding(Encoding::F16).unwrap();
            invalid(group.all_gather(marked).await, &["Group::with_encoding"]);
            let many = vec![Tensor::from(vec![1_u8]); 100_000];
            fails(group.all_gather(many).await, ErrorKind::TooLarge, &["100000 tensors"]);
            assert_eq!((start.elapsed(), values::<f32>(&mut float)), (ms(0), vec![1.0]));

            // Only one member's call is invalid.
            let lossy = group.with_encoding(Encoding::Int8);
            let own = if rank == 0 { &mut float } else { &mut integer };
            invalid(lossy.all_reduce(own, ReduceOp::Sum).await, &["f32", "i32"]);
            let parts = vec![Tensor::from(vec![1]); 2];
            invalid(group.scatter(parts, 0).await, &["only rank 0 passes tensors"]);
        })
        .await;
        goes_on(&groups, &[0, 1]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_may_compute_for_ten_liveness_timeouts() {
    for groups in both_kinds(3).await {
        on_all(&groups, async |group, rank| {
            sleep(ms(if rank == 1 { 200_000 } else { 0 })).await;
            assert_eq!(checked_sum(group, LARGE).await.unwrap(), [0, 1, 2]);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_names_who_has_not_called_and_only_an_elastic_group_goes_on() {
    let [fixed, elastic] = both_kinds(4).await;
    for groups in [&fixed, &elastic] {
        on_all(groups, async |group, rank| {
            sleep(ms(if rank % 2 == 1 { 60_000 } else { 0 })).await;
            let hasty = if rank == 0 { group.with_timeout(ms(5000)) } else { group.clone() };
            let (mut own, start) = (tensor(input(rank, LARGE)), Instant::now());
            let result = hasty.all_reduce(&mut own, ReduceOp::Sum).await;
            fails(result, ErrorKind::TimedOut, &["waited 5s", "ranks 1 and 3 did not call"]);
            assert!(start.elapsed() < ms(6000) && values::<f32>(&mut own) == input(rank, LARGE));
        })
        .await;
    }
    fails(fixed[2].barrier().await, ErrorKind::TimedOut, &["did not call"]);
    assert!(!fixed[2].is_open() && elastic[2].is_open());
    goes_on(&elastic, &[0, 1, 2, 3]).await;
}

#[tokio::test(start_paused = true)]
async fn the_timeout_does_not_limit_a_transfer() {
    let groups = fixed(&Cluster::over(1, Link::new(1.0, ms(20))), 2).await;
    let start = Instant::now();
    goes_on(&Vec::from_iter(groups.iter().map(|group| group.with_timeout(ms(500)))), &[0, 1]).await;
    assert!(start.elapsed() > ms(4000));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_gives_its_tensor_back_and_still_contributes() {
    for (is_elastic, groups) in [false, true].into_iter().zip(both_kinds(3).await) {
        for millis in [0, 5, 15, 25, 35, 45, 60] {
            on_all(&groups, async |group, rank| {
                if rank != 1 {
                    return assert_eq!(checked_sum(group, 4 * LARGE).await.unwrap(), [0, 1, 2]);
                }
                let mut own = tensor(input(rank, 4 * LARGE));
                let place = own.as_bytes_mut().unwrap().as_ptr();
                let cut_short =
                    timeout(ms(millis), group.all_reduce(&mut own, ReduceOp::Sum)).await;
                assert!(cut_short.is_err() && own.as_bytes_mut().unwrap().as_ptr() == place);
                assert!(!is_elastic || values::<f32>(&mut own) == input(rank, 4 * LARGE));
                own.as_mut_slice::<f32>().unwrap().fill(f32::NAN);
            })
            .await;
        }
        goes_on(&groups, &[0, 1, 2]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_passes_during_a_change_of_view_names_only_who_is_late() {
    let groups = elastic(&cluster(), 3).await;
    on_all(&groups[..2], async |group, _| {
        let calls = [5000, 5001].map(|millis| group.with_timeout(ms(millis)).barrier());
        for result in join_all(calls).await {
            fails(result, ErrorKind::TimedOut, &[": rank 2 did not call"]);
        }
    })
    .await;
}
