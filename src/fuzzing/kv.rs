//! Properties of KV requests.

use std::collections::BTreeMap;

use arbitrary::{Result, Unstructured};

use crate::{
    DType, Message, Tensor,
    budget::Budget,
    kv::{
        Expiry, Init, Rule, ServerConfig, WeightDecay,
        protocol::{Addressed, Barrier, Create, Pull, Restore, Save, Selection, Session, Step},
        rule::Setting,
        server::shard::Shard,
        spec::Definition,
    },
    rpc::body::decode,
};

/// No bytes panic a request's decoder, and no request panics a shard. A push is refused exactly
/// when it is wrong, and then changes nothing.
pub(super) fn request(data: &[u8]) {
    let tensors = [Tensor::from(vec![0i64]), Tensor::from(vec![1.0f32])];
    let message = || {
        tensors
            .iter()
            .map(|tensor| ("", tensor.clone()))
            .collect::<Message>()
            .with_metadata(data.to_vec())
    };
    let _ = (decode::<Session>(message(), 0), decode::<Step>(message(), 0));
    let _ = (decode::<Addressed<Pull>>(message(), 0), decode::<Addressed<Barrier>>(message(), 0));
    let _ = (decode::<Addressed<Save>>(message(), 0), decode::<Addressed<Restore>>(message(), 0));
    if let Ok(create) = decode::<Create>(message(), 0) {
        let _ = create.definition.columns(&create.rows);
    }
    let _ = operate(&mut Unstructured::new(data));
    let _ = operate_keyed(&mut Unstructured::new(data));
}

fn operate(input: &mut Unstructured<'_>) -> Result<()> {
    let dtype = *input.choose(&DType::ALL)?;
    let (total, width) = (input.int_in_range(0..=12)?, input.int_in_range(0..=4)?);
    let rules = [
        Rule::Add,
        Rule::Assign,
        Rule::sgd(0.5),
        Rule::adagrad(0.5),
        Rule::adam(0.5),
        Rule::row_adagrad(0.5),
        Rule::sgd(f64::NAN),
    ];
    let definition = Definition {
        rule: input.choose(&rules)?.clone(),
        ..Definition::new("t".into(), dtype, &[total, width])
    };
    let rows = input.int_in_range(0..=12)?..input.int_in_range(0..=12)?;
    let inits = [Init::Zeros, Init::Constant(3.0), Init::Normal { mean: 0.0, std: 1e30, seed: 1 }];
    let (init, config) = (input.choose(&inits)?.clone(), ServerConfig::new(1));
    let Ok(mut shard) = Shard::new(&definition, rows.clone(), init, &config, &Budget::new(0))
    else {
        return Ok(());
    };
    let whole = |shard: &Shard| shard.peek(Selection::Range(rows.clone())).unwrap();
    let decay = WeightDecay::L2(input.arbitrary()?);
    let _ = shard.change(Setting::Rate(input.arbitrary()?));
    let _ = shard.change(Setting::WeightDecay(decay));

    for _ in 0..input.len().min(16) {
        let id = |input: &mut Unstructured<'_>| {
            if input.ratio(1, 16)? { input.arbitrary() } else { input.int_in_range(-1..=12i64) }
        };
        let ids = (0..input.int_in_range(0..=4)?).map(|_| id(input)).collect::<Result<Vec<_>>>()?;
        let shape =
            [ids.len() + usize::from(input.ratio(1, 8)?), width + usize::from(input.ratio(1, 8)?)];
        let given = if input.ratio(1, 8)? { *input.choose(&DType::ALL)? } else { dtype };
        let mut bytes = vec![0; shape[0] * shape[1] * given.size()];
        input.fill_buffer(&mut bytes)?;
        let pushed = Tensor::from_bytes(given, &shape, bytes.into()).unwrap();

        let is_here = |id| usize::try_from(id).is_ok_and(|id| rows.contains(&id));
        let foreign = ids.iter().copied().find(|&id| !is_here(id));
        let here = foreign.is_none();
        let (right, before) =
            (here && given == dtype && shape == [ids.len(), width], whole(&shard));
        let ids = Tensor::from(ids);
        let error = shard.push(&ids, &pushed).err();
        assert_eq!(error.is_none(), right);
        if let Some((id, error)) = foreign.zip(error) {
            assert!(error.to_string().contains(&format!("id {id} ")), "{error}");
        }
        assert!(right || whole(&shard) == before);
        assert_eq!(shard.peek(Selection::Ids(ids)).is_ok(), here);
    }
    Ok(())
}

/// A keyed table with an expiry and a limit holds what a plain map would.
fn operate_keyed(input: &mut Unstructured<'_>) -> Result<()> {
    let steps = input.int_in_range(1..=6)?;
    let most = input.int_in_range(1..=12)?;
    let definition = Definition {
        keyed: Some(Init::Constant(100.0)),
        expiry: Some(Expiry::Steps(steps)),
        max_rows_per_server: Some(most),
        ..Definition::new("t".into(), DType::I32, &[0])
    };
    let (config, memory) = (ServerConfig::new(1), Budget::new(u64::MAX));
    let mut shard = Shard::new(&definition, 0..1 << 16, Init::Zeros, &config, &memory).unwrap();
    let all = Vec::from_iter((-8..8).map(|id| id << 60));
    // Each row's value, and the step that last used it.
    let mut model = BTreeMap::<i64, (i32, u64)>::new();
    for step in 1..=input.len().min(64) as u64 {
        let count = input.int_in_range(0..=5)?;
        let ids = (0..count).map(|_| input.choose(&all).copied()).collect::<Result<Vec<_>>>()?;
        let mut next = model.clone();
        for &id in &ids {
            let (value, used) = next.entry(id).or_insert((100, 0));
            *value += 1;
            *used = step;
        }
        let fits = next.len() as u64 <= most;
        assert_eq!(shard.push(&ids.clone().into(), &vec![1_i32; count].into()).is_ok(), fits);
        if fits {
            model = next;
        }
        for id in &ids {
            model.entry(*id).and_modify(|(_, used)| *used = step);
        }
        model.retain(|_, (_, used)| step - *used < steps);
        let expected = all.iter().map(|id| model.get(id).map_or(100, |(value, _)| *value));
        let found = shard.peek(Selection::Ids(all.clone().into())).unwrap();
        assert_eq!(found, Tensor::from(Vec::from_iter(expected)));
    }
    Ok(())
}
