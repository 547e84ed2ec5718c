//! Small updates to tables of half precision, and pushes that are not finite.

use tensorduct::half::{bf16, f16};

use super::{snapshots::saving_to, *};

const ROWS: [i64; 6] = [0, 1, 2, 3, 4, 5];

fn filled(dtype: DType, value: f32) -> Tensor {
    match dtype {
        DType::F16 => vec![f16::from_f32(value); ROWS.len()].into(),
        DType::BF16 => vec![bf16::from_f32(value); ROWS.len()].into(),
        _ => vec![value; ROWS.len()].into(),
    }
}

async fn widened(table: &Table) -> Vec<f32> {
    let rows = table.pull_all().await.unwrap();
    match rows.dtype() {
        DType::F16 => rows.as_slice::<f16>().unwrap().iter().map(|x| x.to_f32()).collect(),
        DType::BF16 => rows.as_slice::<bf16>().unwrap().iter().map(|x| x.to_f32()).collect(),
        _ => values(&rows),
    }
}

fn ones(name: &str, dtype: DType, rule: Rule) -> TableSpec {
    TableSpec::new(name, dtype, &[ROWS.len()]).init(Init::Constant(1.0)).rule(rule)
}

async fn push_often(table: &Table, value: f32, count: usize) -> Vec<f32> {
    for _ in 0..count {
        table.push(&ROWS, &filled(table.dtype(), value)).await.unwrap();
    }
    widened(table).await
}

#[tokio::test(start_paused = true)]
async fn updates_too_small_for_the_dtype_add_up_as_in_f32_under_every_rule() {
    let rig = Rig::new(2, 1).await;
    let kv = rig.client(0).await;
    // Each step is under half the gap between 1.0 and its neighbour.
    for (dtype, rate) in [(DType::BF16, 0.001), (DType::F16, 0.0001)] {
        let cases = [
            (Rule::sgd(rate), 1.0),
            (Rule::adam(rate), 1.0),
            (Rule::adagrad(rate * 10.0), 1.0),
            (Rule::Add, -rate as f32),
        ];
        for ((rule, pushed), shared) in cases.iter().flat_map(|case| [(case, false), (case, true)])
        {
            let mut results = Vec::new();
            for dtype in [dtype, DType::F32] {
                let table = kv.create(ones("t", dtype, rule.clone()).shared(shared)).await.unwrap();
                results.push(push_often(&table, *pushed, 500).await);
                kv.delete("t").await.unwrap();
            }
            for (half, full) in results[0].iter().zip(&results[1]) {
                let share = (1.0 - half) / (1.0 - full);
                assert!((0.9..1.1).contains(&share), "{dtype} {rule:?} {shared}: {results:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rounding_repeats_on_any_number_of_servers_and_across_a_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 1, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    let table = kv.create(ones("t", DType::BF16, Rule::sgd(0.001))).await.unwrap();
    let half_way = push_often(&table, 1.0, 37).await;
    kv.save("s").await.unwrap();
    let end = push_often(&table, 1.0, 41).await;

    let rig = Rig::with(&Cluster::simulated(2, 0.0), 3, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    let afresh = kv.create(ones("u", DType::BF16, Rule::sgd(0.001))).await.unwrap();
    assert_eq!(push_often(&afresh, 1.0, 37).await, half_way);
    assert_eq!(push_often(&kv.restore("s").await.unwrap()[0], 1.0, 41).await, end);
}

#[tokio::test(start_paused = true)]
async fn a_push_that_is_not_finite_is_counted_and_can_be_refused() {
    let rig = Rig::new(1, 1).await;
    let kv = rig.client(0).await;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let spec = |name: &str| ones(&format!("{name} {dtype}"), dtype, Rule::sgd(0.5));
        let lax = kv.create(spec("lax")).await.unwrap();
        let strict = kv.create(spec("strict").refuse_non_finite(true)).await.unwrap();
        for value in [1.0, f32::NAN, f32::NEG_INFINITY] {
            lax.push(&ROWS, &filled(dtype, value)).await.unwrap().await.unwrap();
            let outcome = strict.push(&ROWS, &filled(dtype, value)).await.unwrap().await;
            if !value.is_finite() {
                fails(outcome.map_err(Error::from), ErrorKind::InvalidInput, &["strict", "NaN"]);
            }
        }
        assert!(widened(&lax).await[0].is_nan());
        assert_eq!(widened(&strict).await, [0.5; 6]);
        for table in [lax, strict] {
            assert_eq!(table.non_finite_pushes().await.unwrap(), 2);
        }
    }
}
