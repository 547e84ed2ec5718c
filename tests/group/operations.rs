//! What each operation computes.

use tensorduct::{
    F8E4M3, F8E5M2,
    half::{bf16, f16},
};

use super::*;

/// Runs `program` in fixed and in elastic groups of several sizes.
async fn in_each_group(program: impl AsyncFn(&Group, u32, u32)) {
    for size in [1, 2, 3, 5] {
        for is_elastic in [false, true] {
            let cluster = Cluster::simulated(size.into(), 0.005);
            let groups = found(&cluster, size, GroupConfig::new(size).elastic(is_elastic)).await;
            on_all(&groups, async |group, rank| program(group, rank, size).await).await;
        }
    }
}

/// What three members that pass one of `inputs` each get, as one element and as many.
async fn reduced<T: Element>(groups: &[Group], op: ReduceOp, inputs: [T; 3]) -> T {
    let results = on_all(groups, async |group, rank| {
        let mut one = tensor([inputs[rank as usize]]);
        let mut many = tensor(vec![inputs[rank as usize]; 140_000 / size_of::<T>()]);
        group.all_reduce(&mut one, op).await.unwrap();
        group.all_reduce(&mut many, op).await.unwrap();
        let bits = one.as_bytes_mut().unwrap().to_vec();
        assert!(many.as_bytes_mut().unwrap().chunks(bits.len()).all(|element| element == bits));
        one.freeze()
    });
    let results = results.await;
    assert!(results.iter().all(|result| *result == results[0]));
    results[0].as_slice().unwrap()[0]
}

#[tokio::test(start_paused = true)]
async fn sums_have_the_bits_of_rank_order_at_any_length() {
    in_each_group(async |group, _, size| {
        for len in [0, 1, 2, 4, 1000, LARGE] {
            assert_eq!(checked_sum(group, len).await.unwrap(), Vec::from_iter(0..size));
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn every_reduction_is_right_for_integers_and_bools() {
    use ReduceOp::*;
    let groups = fixed(&cluster(), 3).await;
    let expected = [(Sum, 25), (Mean, 8), (Product, 504), (Min, 6), (Max, 12)];
    let bitwise = [(BitAnd, 4), (BitOr, 15), (BitXor, 13)];
    for (op, result) in expected.into_iter().chain(bitwise) {
        assert_eq!(reduced(&groups, op, [12_i32, 6, 7]).await, result, "{op}");
    }
    assert_eq!(reduced(&groups, Sum, [200_u8, 100, 1]).await, 45);
    assert_eq!(reduced(&groups, Product, [-128_i8, -1, 1]).await, -128);
    assert_eq!(reduced(&groups, Max, [1_u16, 65_535, 2]).await, 65_535);
    assert_eq!(reduced(&groups, Mean, [-1_i16, -1, -2]).await, -1);
    assert_eq!(reduced(&groups, Min, [u32::MAX, 3, 4]).await, 3);
    assert_eq!(reduced(&groups, Mean, [u64::MAX; 3]).await, u64::MAX);
    assert_eq!(reduced(&groups, Sum, [i64::MAX, 1, 0]).await, i64::MIN);
    for (op, result) in [(Sum, true), (Max, true), (Product, false), (Min, false), (BitXor, false)]
    {
        assert_eq!(reduced(&groups, op, [true, false, true]).await, result, "{op}");
    }
}

#[tokio::test(start_paused = true)]
async fn floats_keep_nan_and_narrow_ones_accumulate_in_f32() {
    use ReduceOp::*;
    let groups = elastic(&cluster(), 3).await;
    for (op, result) in [(Sum, 4.5), (Mean, 1.5), (Product, -7.5), (Min, -1.0), (Max, 3.0)] {
        assert_eq!(reduced(&groups, op, [2.5_f64, -1.0, 3.0]).await, result, "{op}");
        let odd_nan = f32::from_bits(0xffc0_1234);
        for inputs in [[odd_nan, 1.0, 2.0], [1.0, 2.0, odd_nan]] {
            assert_eq!(reduced(&groups, op, inputs).await.to_bits(), f32::NAN.to_bits(), "{op}");
        }
    }
    // Rounding after each addition would give 2048, 256 and infinity.
    assert_eq!(reduced(&groups, Sum, [2048.0, 1.0, 1.0].map(f16::from_f32)).await.to_f32(), 2050.0);
    assert_eq!(reduced(&groups, Sum, [256.0, 1.0, 1.0].map(bf16::from_f32)).await.to_f32(), 258.0);
    assert_eq!(reduced(&groups, Mean, [f16::MAX; 3]).await, f16::MAX);
    // 1 + 1 + 2 = 4 in each.
    assert_eq!(
        reduced(&groups, Sum, [0x38, 0x38, 0x40].map(F8E4M3::from_bits)).await.to_bits(),
        0x48
    );
    assert_eq!(
        reduced(&groups, Sum, [0x3c, 0x3c, 0x40].map(F8E5M2::from_bits)).await.to_bits(),
        0x44
    );
}

#[tokio::test(start_paused = true)]
async fn one_call_takes_tensors_of_many_dtypes_and_shapes() {
    in_each_group(async |group, rank, size| {
        let mut all = vec![
            tensor(input(rank, 70_000)),
            TensorMut::zeros(DType::I8, &[3, 0]).unwrap(),
            tensor(input(rank, 9)),
            TensorMut::from_vec(&[], vec![i64::from(rank)]).unwrap(),
            tensor(vec![1_u16; 50_000]),
        ];
        group.all_reduce(&mut all, ReduceOp::Sum).await.unwrap();
        let ranks = Vec::from_iter(0..size);
        assert!(values::<f32>(&mut all[0]) == sum(&ranks, 70_000));
        assert_eq!(all[1].spec().shape(), [3, 0]);
        assert_eq!(values::<f32>(&mut all[2]), sum(&ranks, 9));
        assert_eq!(values::<i64>(&mut all[3]), [i64::from(size * (size - 1) / 2)]);
        assert!(values::<u16>(&mut all[4]) == vec![size as u16; 50_000]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reduce_changes_only_the_root_and_broadcast_all_but_it() {
    in_each_group(async |group, rank, size| {
        let root = size / 2;
        for len in [0, 3, LARGE] {
            let mut total = tensor(input(rank, len));
            group.reduce(&mut total, ReduceOp::Sum, root).await.unwrap();
            let expected = if rank == root { sum(&group.ranks(), len) } else { input(rank, len) };
            assert!(values::<f32>(&mut total) == expected);

            let mut copy = tensor(input(rank, len));
            group.broadcast(&mut copy, root).await.unwrap();
            assert!(values::<f32>(&mut copy) == input(root, len));
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn gathers_give_each_members_tensors_in_rank_order() {
    in_each_group(async |group, rank, size| {
        let own = |rank| [input(rank, 70_000), input(rank + 1, 2)];
        let all = Vec::from_iter((0..size).flat_map(own));
        assert!(received::<f32>(group.all_gather(own(rank).map(Tensor::from)).await) == all);
        let at_root = received::<f32>(group.gather(own(rank).map(Tensor::from), size - 1).await);
        assert!(at_root == if rank == size - 1 { all } else { Vec::new() });
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn uneven_parts_reach_their_members() {
    in_each_group(async |group, rank, size| {
        let part = |from: u32, to: u32| input(from + 7 * to, (from * to * 9000) as usize);
        let parts = |from| Vec::from_iter((0..size).map(|to| Tensor::from(part(from, to))));
        let expected = Vec::from_iter((0..size).map(|from| part(from, rank)));
        assert!(received::<f32>(group.all_to_all(parts(rank)).await) == expected);

        let root = size - 1;
        let scattered = group.scatter(if rank == root { parts(root) } else { Vec::new() }, root);
        assert!(received::<f32>(scattered.await) == [part(root, rank)]);

        let lens = |to: u32| [to as usize * 30_000, 1];
        let two_each = (0..size).flat_map(lens).map(|len| Tensor::from(input(rank, len)));
        let sums = received::<f32>(group.reduce_scatter(two_each, ReduceOp::Sum).await);
        assert!(sums == lens(rank).map(|len| sum(&group.ranks(), len)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_barrier_waits_for_the_last_member() {
    in_each_group(async |group, rank, size| {
        let start = Instant::now();
        sleep(ms(1000) * rank).await;
        group.barrier().await.unwrap();
        assert!(start.elapsed() >= ms(1000) * (size - 1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn many_operations_in_flight_do_not_mix_while_others_call_one_at_a_time() {
    in_each_group(async |group, rank, _| {
        let lens = (0..300).map(|index| if index % 100 == 7 { LARGE } else { index });
        let mut all = Vec::from_iter(lens.clone().map(|len| tensor(input(rank, len))));
        let calls = all.iter_mut().map(|total| group.all_reduce(total, ReduceOp::Sum));
        if rank == 1 {
            for call in calls {
                call.await.unwrap();
            }
        } else {
            // They are awaited in reverse, which changes nothing.
            for call in Vec::from_iter(calls).into_iter().rev() {
                call.await.unwrap();
            }
        }
        for (total, len) in all.iter_mut().zip(lens) {
            assert!(values::<f32>(total) == sum(&group.ranks(), len));
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_small_operation_passes_a_large_one_in_a_fixed_group() {
    let groups = fixed(&cluster(), 3).await;
    on_all(&groups, async |group, _| {
        let mut large = TensorMut::zeros(DType::F32, &[6_000_000]).unwrap();
        let mut slow = group.all_reduce(&mut large, ReduceOp::Sum);
        tokio::select! {
            biased;
            _ = &mut slow => panic!("the large one has ended first"),
            small = checked_sum(group, 10) => drop(small.unwrap()),
        }
        slow.await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn subgroups_run_apart_from_their_parent_on_its_connections() {
    let cluster = cluster();
    let groups = elastic(&cluster, 4).await;
    let sockets = cluster.network().sockets().len();
    on_all(&groups, async |group, rank| {
        sleep(ms(300) * rank).await;
        let ranks = if rank == 1 { &[1][..] } else { &[3, 0, 2] };
        let first = group.subgroup(ranks).await.unwrap();
        let second = group.subgroup(ranks).await.unwrap();
        assert_eq!(ranks[first.rank().unwrap() as usize], rank);
        let (small, large, whole) = tokio::join!(
            checked_sum(&first, 5),
            checked_sum(&second, LARGE),
            checked_sum(group, 9)
        );
        assert_eq!(
            [small, large, whole].map(|sum| sum.unwrap().len()),
            [ranks.len(), ranks.len(), 4]
        );
        fails(group.subgroup(&[(rank + 1) % 4]).await, ErrorKind::InvalidInput, &["include this"]);
    })
    .await;
    assert!(cluster.network().sockets().len() <= sockets + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_groups_share_endpoints_on_real_sockets_and_one_does_not_wait_for_the_other() {
    let cluster = Cluster::loopback();
    let endpoints = [1, 2, 3].map(|host| cluster.endpoint(host));
    let port = endpoints[0].listen(cluster.any_port(1)).await.unwrap();
    let member = async |rank: u32| {
        let listen = if rank == 0 { port.local_addr().to_string() } else { cluster.any_port(1) };
        let join = |name| {
            let config = GroupConfig::new(3).rank(rank).name(name).elastic(name == "b");
            Group::join(&endpoints[rank as usize], &listen, [port.local_addr()], config)
        };
        let (a, b) = tokio::try_join!(join("a"), join("b")).unwrap();
        // Rank 0 calls on `b` only once `a` is done, and the others on both at once.
        let on_b = checked_sum(&b, 2_000_000);
        let (on_a, on_b) = match rank {
            0 => (checked_sum(&a, 3_000_000).await, on_b.await),
            _ => tokio::join!(checked_sum(&a, 3_000_000), on_b),
        };
        assert_eq!([on_a.unwrap(), on_b.unwrap()], [[0, 1, 2]; 2]);
        tokio::join!(a.leave(), b.leave());
    };
    join_all([0, 1, 2].map(member)).await;
}
