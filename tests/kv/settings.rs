//! Optimizer settings that change. The Python tests hold longer schedules against PyTorch.

use tensorduct::kv::WeightDecay;

use super::{snapshots::saving_to, *};

#[tokio::test(start_paused = true)]
async fn a_change_falls_between_the_pushes_around_it_even_across_a_reconnect() {
    let rig = Rig::with(&Cluster::simulated(2, 0.02), 2, |_| ServerConfig::new(1)).await;
    let kv = rig.client(0).await;
    let table = kv.create(column("t", 2).rule(Rule::sgd(0.0))).await.unwrap();
    for step in 1..=100_u8 {
        rig.cluster.set_dark(CLIENT, step > 50);
        table.set_rate(step.into()).await.unwrap();
        table.push(&[0, 1], &floats(&[-1.0, f32::from(step)])).await.unwrap();
        sleep(ms(1)).await;
    }
    sleep(ms(BREAK)).await;
    rig.cluster.set_dark(CLIENT, false);
    kv.flush().await.unwrap();
    // The sums of the numbers to 100, and of their squares.
    assert_eq!(all(&table).await, [5050.0, -338_350.0]);
}

#[tokio::test(start_paused = true)]
async fn weight_decay_and_row_wise_adagrad_follow_their_formulas_on_the_pushed_rows_alone() {
    let rig = Rig::new(1, 1).await;
    let kv = rig.client(0).await;
    // A row of [2, 4] gets the gradient [1, 7], and then the same again.
    let cases = [
        (Rule::sgd(0.5), WeightDecay::L2(0.5), [0.25, -3.875]),
        (Rule::adam(0.5), WeightDecay::Decoupled(0.5), [0.25, 1.375]),
        (Rule::row_adagrad(5.0), WeightDecay::None, [0.292_893, -7.949_747]),
    ];
    for (case, (rule, decay, expected)) in cases.into_iter().enumerate() {
        let first = Tensor::from_vec(&[2, 2], vec![2.0_f32, 4.0, 2.0, 4.0]).unwrap();
        let spec = TableSpec::from_tensor(case.to_string(), first).rule(rule).weight_decay(decay);
        let table = kv.create(spec).await.unwrap();
        let gradient = Tensor::from_vec(&[1, 2], vec![1.0_f32, 7.0]).unwrap();
        for _ in 0..2 {
            table.push(&[0], &gradient).await.unwrap();
        }
        let found = all(&table).await;
        let expected = expected.into_iter().chain([2.0, 4.0]);
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{case}: {found:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_keeps_the_settings_and_the_first_spec_still_opens_the_table() {
    let directory = tempfile::tempdir().unwrap();
    let spec = column("t", 6).rule(Rule::sgd(1.0)).init(Init::Constant(8.0));
    let rig = Rig::with(&Cluster::simulated(1, 0.0), 2, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    let table = kv.create(spec.clone()).await.unwrap();
    table.set_rule(Rule::sgd(0.5)).await.unwrap();
    table.set_weight_decay(WeightDecay::L2(0.25)).await.unwrap();
    kv.save("s").await.unwrap();

    let rig = Rig::with(&Cluster::simulated(1, 0.0), 3, |_| saving_to(&directory)).await;
    let kv = rig.client(0).await;
    kv.restore("s").await.unwrap();
    let table = kv.create(spec).await.unwrap();
    let settings = table.optimizer_settings().await.unwrap();
    assert_eq!((settings.rule, settings.weight_decay), (Rule::sgd(0.5), WeightDecay::L2(0.25)));
    assert_eq!((table.rule(), table.weight_decay()), (&Rule::sgd(1.0), WeightDecay::None));
    apply(&table, &[0, 1, 2, 3, 4, 5], &[2.0; 6]).await.unwrap();
    assert_eq!(all(&table).await, [6.0; 6]);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_setting_is_named_and_changes_nothing() {
    let rig = Rig::new(1, 1).await;
    let (kv, invalid) = (rig.client(0).await, ErrorKind::InvalidInput);
    let table = kv.create(column("t", 1).rule(Rule::sgd(1.0))).await.unwrap();
    fails(table.set_rate(f64::NAN).await, invalid, &["\"t\"", "rate"]);
    fails(table.set_rule(Rule::adam(1.0)).await, invalid, &["cannot become Adam"]);
    fails(table.set_weight_decay(WeightDecay::L2(-1.0)).await, invalid, &["-1"]);
    assert_eq!(table.optimizer_settings().await.unwrap().rule, Rule::sgd(1.0));

    let plain = kv.create(column("plain", 1)).await.unwrap();
    fails(plain.set_rate(0.1).await, invalid, &["Add", "no settings"]);
    let decaying = column("u", 1).weight_decay(WeightDecay::L2(0.1));
    fails(kv.create(decaying).await, invalid, &["needs an optimizer"]);
}
